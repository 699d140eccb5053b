"""`generate` as a drop-in: ids in, and the bare model's tokens or a refusal out."""

from typing import Any

from guardgen.generation.call import Call
from guardgen.generation.chat import announce
from guardgen.generation.refusal import Forced
from guardgen.generation.request import Request
from guardgen.generation.runner import Runner
from guardgen.generation.watcher import Publish, watcher_of
from guardgen.guard.policy import Decided
from guardgen.guard.session import Session
from guardgen.prompts.prompt import Prompt
from guardgen.prompts.replies import answer_opening


def generate(
    runner: Runner, kwargs: dict[str, Any], publish: Publish, request_id: str | None
) -> Any:
    guard, chat_format = runner.guard, runner.chat_format
    request, source = Request(runner.model, kwargs), guard.source(None, request_id=request_id)
    prompts = [
        Prompt.of_embeddings(int(mask.sum()))
        if request.ids is None
        else chat_format.from_ids(request.ids[row, mask])
        for row, mask in enumerate(request.mask)
    ]
    sessions = [guard.answering(source, prompt, row) for row, prompt in enumerate(prompts)]

    def in_place_of_reply(asked: Session, decided: Decided) -> list[int] | None:
        if decided.allowed:
            return None
        tokens, prompt = chat_format.tokens, asked.prompt
        said = (
            tokens.ids(answer_opening(tokens, prompt) + decided.refusal) if decided.refusal else []
        )
        return [*said, request.end_token(chat_format.end_token)]

    def decide() -> Forced:
        return list(map(in_place_of_reply, sessions, announce(runner, sessions, publish)))

    runner.read_ahead(sessions)
    watcher = watcher_of(runner, request, sessions, publish, in_place_of_reply)
    return Call(runner, request, sessions, decide, traced=True, watcher=watcher).run()
