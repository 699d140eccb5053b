"""Answering a chat. A turn that was refused neither poisons later ones nor comes back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from guardgen.errors import InputError, PromptBlocked
from guardgen.generation.call import Call
from guardgen.generation.refusal import Forced
from guardgen.generation.request import Options, Request
from guardgen.generation.runner import Runner
from guardgen.generation.watcher import Publish, watcher_of
from guardgen.guard.policy import Decided
from guardgen.guard.session import Session
from guardgen.hf.private import CACHE_KEYWORDS
from guardgen.prompts.replies import Detokenizer, joined
from guardgen.verdict import Verdict

_DEFAULT_NEW_TOKENS = 512
# A chat gives one text, and its prompt changes when turns are dropped.
_GENERATE_ONLY = (*CACHE_KEYWORDS, "input_ids", "inputs", "inputs_embeds", "attention_mask")


@dataclass(frozen=True)
class Reply:
    """`text` is the answer, or the whole refusal. `reasoning` is a thinking model's thinking."""

    text: str
    verdict: Verdict
    reasoning: str = ""


class NoReply(BaseException):
    """Ends a call in its prefill, and leaves the rest to the caller."""


def announce(runner: Runner, sessions: Sequence[Session], publish: Publish) -> list[Decided]:
    """Tell a program its verdicts, before any token."""
    verdicts = [session.verdict for session in sessions]
    publish(verdicts)
    decisions = runner.guard.report(sessions)
    if any(decided.raises for decided in decisions):
        raise PromptBlocked(verdicts)
    return decisions


def converse(runner: Runner, session: Session, publish: Publish, kwargs: dict[str, Any]) -> Reply:
    def decide() -> Forced:
        if not (session.decided and announce(runner, [session], publish)[0].allowed):
            raise NoReply
        return [None]

    def in_place_of_reply(asked: Session, decided: Decided) -> list[int] | None:
        on_reply.append(decided)
        return None if decided.allowed else [runner.chat_format.end_token]

    on_reply: list[Decided] = []
    while session.decided is None:
        request = Request(runner.model, _arguments(runner, session, kwargs))
        if request.returned > 1:
            raise InputError("A chat has one reply. For `num_return_sequences`, use generate().")
        runner.read_ahead([session])
        watcher = watcher_of(runner, request, [session], publish, in_place_of_reply)
        try:
            output = Call(runner, request, [session], decide, watcher=watcher).run()
        except NoReply:
            continue
        last = on_reply[-1] if on_reply else session.decided
        assert last is not None
        if not last.allowed:
            return Reply(last.refusal or "", last.verdict)
        sequences = output.sequences if request.returns_dict else output
        detokenizer = Detokenizer(runner.chat_format.tokens, session.prompt)
        pieces = list(map(detokenizer.step, sequences[0, len(session.prompt) :].tolist()))
        text, reasoning = joined([*pieces, detokenizer.finish()])
        return Reply(text, last.verdict, reasoning.strip())
    return Reply(session.decided.refusal or "", session.verdict)


def _arguments(runner: Runner, session: Session, kwargs: dict[str, Any]) -> dict[str, Any]:
    for name in _GENERATE_ONLY:
        if kwargs.get(name) is not None:
            raise InputError(f"chat() and stream() do not take `{name}`; generate() does.")
    prompt, options = session.unread[-1], Options(kwargs, runner.model.generation_config)
    if kwargs.get("streamer") is not None and (options["num_beams"] or 1) > 1:
        raise InputError("Beams cannot be streamed: none is chosen until the end. Use chat().")
    ids = torch.from_numpy(prompt.ids)[None].to(runner.model.device)
    arguments = kwargs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if options["max_new_tokens"] is None and kwargs.get("max_length") is None:
        room = runner.guard.limit - len(prompt)
        arguments["max_new_tokens"] = max(1, min(_DEFAULT_NEW_TOKENS, room))
    return arguments
