"""From a request's body to jobs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from guardgen.generation.request import token_ids
from guardgen.generation.runner import Runner
from guardgen.guard.session import Session
from guardgen.hf.blocks import text_config
from guardgen.prompts.limits import check_characters, check_length
from guardgen.prompts.messages import Message, as_messages
from guardgen.prompts.prompt import Prompt
from guardgen.prompts.replies import Detokenizer
from guardgen.server.errors import ApiError
from guardgen.server.jobs import Job, Reply
from guardgen.server.sampling import Sampler
from guardgen.server.schemas import ChatRequest, CompletionRequest, Generation, as_chat
from guardgen.server.settings import Settings


class Planner:
    """Everything that could go wrong with a prompt should go wrong here, before it has company."""

    def __init__(self, runner: Runner, settings: Settings) -> None:
        self._model, self._settings, self._context = runner.model, settings, runner.guard.limit
        limit = min(settings.max_prompt_tokens, self._context)
        self._guard = replace(runner.guard, limit=limit, trust_system=settings.trust_system)
        ends = token_ids(runner.model.generation_config.eos_token_id)
        self._end_ids = {*ends, runner.chat_format.end_token}

    def verdicts(self, chats: Sequence[list[Message]], request_id: str) -> list[Job]:
        self._check_count(len(chats))
        sources = (self._guard.source(chat, request_id=request_id) for chat in chats)
        return [Job(self._guard.scoring(source, index)) for index, source in enumerate(sources)]

    def chat(self, body: ChatRequest, request_id: str) -> list[Job]:
        self._check_count(body.n)
        source = self._guard.source(as_chat(body.messages), request_id=request_id)
        return [self._job(body, self._guard.answering(source), None)]

    def completion(self, body: CompletionRequest, request_id: str) -> list[Job]:
        self._check_count(len(body.prompt) * body.n)
        guard, jobs = self._guard, []
        for index, text in enumerate(body.prompt):
            check_characters(guard.limit, chat := as_messages(text), index)
            check_length(guard.limit, raw := guard.chat_format.from_text(text), index)
            session = guard.scoring(guard.source(chat, request_id=request_id), index)
            jobs.append(self._job(body, session, raw))
        return jobs

    def _job(self, body: Generation, session: Session, raw: Prompt | None) -> Job:
        vocabulary = text_config(self._model).vocab_size
        if not all(0 <= token < vocabulary for token in body.logit_bias):
            message = f"Token ids run from 0 to {vocabulary - 1}."
            raise ApiError(400, "invalid_value", message, "logit_bias")
        max_tokens = self._max_tokens(body, raw or session.unread[-1])
        body = body.model_copy(update={"max_tokens": max_tokens})

        def begin_reply(choice: int, prompt: Prompt) -> Reply:
            sampler = Sampler(body, self._model, prompt.ids, choice)
            detokenizer = Detokenizer(self._guard.chat_format.tokens, prompt, raw=raw is not None)
            return Reply(sampler, detokenizer, max_tokens, body.stop, self._end_ids)

        first, *others = (Job(session, partial(begin_reply, n), raw) for n in range(body.n))
        first.others = others
        return first

    def _max_tokens(self, body: Generation, prompt: Prompt) -> int:
        limit, room = self._settings.max_new_tokens, self._context - len(prompt)
        if (body.max_tokens or 0) > limit:
            message = f"This server writes at most {limit} tokens a reply. Ask for fewer."
            raise ApiError(400, "invalid_value", message, "max_tokens")
        if (body.max_tokens or 1) > room:
            message = (
                f"The model's context holds {self._context} tokens, and the prompt leaves {room} "
                "for the reply. Shorten the prompt, or lower max_tokens."
            )
            raise ApiError(400, "context_length_exceeded", message, "max_tokens")
        return body.max_tokens or min(limit, room)

    def _check_count(self, count: int) -> None:
        if count > (limit := self._settings.max_queue):
            message = f"One request may hold {limit} prompts, but this has {count}. Split it."
            raise ApiError(400, "too_many_prompts", message)
