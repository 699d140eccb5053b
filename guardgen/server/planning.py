"""From a request's body to jobs."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from guardgen.generation.request import token_ids
from guardgen.generation.runner import Runner
from guardgen.guard.session import Session
from guardgen.hf.blocks import text_config
from guardgen.prompts.limits import check_characters, check_length
from guardgen.prompts.messages import as_messages
from guardgen.prompts.prompt import Prompt
from guardgen.prompts.replies import Detokenizer
from guardgen.server.calls import CallReader, call_form
from guardgen.server.errors import ApiError, check_count
from guardgen.server.grammar import Grammars
from guardgen.server.jobs import Job
from guardgen.server.judge import served_guard
from guardgen.server.prompting import chat_of, options_of
from guardgen.server.reply import Reply
from guardgen.server.sampling import Sampler
from guardgen.server.schemas import ChatRequest, CompletionRequest, Generation
from guardgen.server.settings import Settings


class Planner:
    """Everything that could go wrong with a prompt should go wrong here, before it has company."""

    def __init__(
        self, runner: Runner, settings: Settings, response_template: Mapping[str, Any] | None = None
    ) -> None:
        self._model, self._settings, self._context = runner.model, settings, runner.guard.limit
        self._guard = served_guard(runner.guard, settings)
        self._tokens = tokens = runner.chat_format.tokens
        ends = token_ids(runner.model.generation_config.eos_token_id)
        self._end_ids = {*ends, runner.chat_format.end_token}
        self._form = form = call_form(tokens.template, response_template)
        self._grammars = Grammars(tokens, self._end_ids, form.writing if form else None)

    def jobs(self, body: ChatRequest | CompletionRequest, request_id: str) -> list[Job]:
        guard, jobs = self._guard, []
        if isinstance(body, ChatRequest):
            check_count(body.n, self._settings.max_queue)
            options = options_of(body, self._tokens, self._form)
            chat = chat_of(body, self._tokens, self._form)
            source = guard.source(chat, options, request_id=request_id)
            return [self._job(body, guard.answering(source), None)]
        check_count(len(body.prompt) * body.n, self._settings.max_queue)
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
        max_tokens = self._max_tokens(body, asked := raw or session.unread[-1])
        body = body.model_copy(update={"max_tokens": max_tokens})
        chat = body if isinstance(body, ChatRequest) else None
        constraint = self._grammars.constraint(chat, asked) if chat else None

        def begin_reply(choice: int, prompt: Prompt) -> Reply:
            reader = None
            if chat and chat.callable_tools and self._form:
                tools = [tool.for_template() for tool in chat.tools]
                reader = CallReader(self._form, tools, chat.parallel_tool_calls)
            markup = self._form.markup if reader and self._form else ""
            detokenizer = Detokenizer(self._tokens, prompt, raw=raw is not None, markup=markup)
            own = constraint.copy() if constraint else None
            sampler = Sampler(body, self._model, prompt.ids, choice, own)
            return Reply(sampler, detokenizer, max_tokens, body.stop, self._end_ids, reader)

        held = self._guard.hold_back if body.stream else math.inf
        first, *others = (Job(session, partial(begin_reply, n), raw, held) for n in range(body.n))
        first.others = others
        return first

    def _max_tokens(self, body: Generation, prompt: Prompt) -> int:
        """Many clients ask for thousands of tokens whatever the model, so it is only a limit."""
        if (room := self._context - len(prompt)) < 1:
            message = f"The prompt fills the model's context of {self._context} tokens. Shorten it."
            raise ApiError(400, "context_length_exceeded", message)
        return min(body.max_tokens or room, self._settings.max_new_tokens, room)
