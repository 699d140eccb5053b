"""Replies in OpenAI's shapes, whole or as server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Any

from guardgen.prompts.replies import Piece
from guardgen.server.errors import ApiError
from guardgen.server.jobs import Finished
from guardgen.server.pending import Pending
from guardgen.server.schemas import ChatRequest, Generation
from guardgen.verdict import Verdict

Json = dict[str, Any]


def disclosed(verdict: Verdict, show: bool) -> Json:
    """That turns were dropped is always said: the reply is not to the chat that was sent."""
    shown = (
        asdict(verdict)
        if show
        else verdict.dropped_turns and {"dropped_turns": verdict.dropped_turns}
    )
    return {"guardgen": shown} if shown else {}


def moderation(verdicts: list[Verdict], model: str, show: bool) -> Json:
    """A binary detector has one category; OpenAI's own are left out, not made up."""
    results = [
        {
            "flagged": verdict.flagged,
            "categories": {"unsafe": verdict.flagged},
            "category_scores": {"unsafe": verdict.score} if show else {},
            "category_applied_input_types": {"unsafe": ["text"]},
        }
        | disclosed(verdict, show)
        for verdict in verdicts
    ]
    return {"id": f"modr-{uuid.uuid4().hex}", "model": model, "results": results}


class Completion:
    def __init__(self, body: Generation, pending: Pending, model: str, show: bool) -> None:
        self._body = body
        self._pending = pending
        self._show = show
        self._is_chat = isinstance(body, ChatRequest)
        kind = "chat.completion" + ".chunk" * body.stream if self._is_chat else "text_completion"
        name = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": model}

    def whole(self) -> Json:
        choices = [
            self._choice(index, reply, self._pending.endings[index], opening=True)
            for index, reply in enumerate(self._pending.replies())
        ]
        return self._head | {"choices": choices, "usage": self._usage()}

    async def stream(self) -> AsyncIterator[str]:
        for index in range(len(self._pending.jobs)):
            yield _sent(
                self._head | {"choices": [self._choice(index, Piece(), None, opening=True)]}
            )
        try:
            async for index, event in self._pending.events():
                piece, ending = (event, None) if isinstance(event, Piece) else (Piece(), event)
                yield _sent(self._head | {"choices": [self._choice(index, piece, ending)]})
        except ApiError as error:
            yield _sent(error.body)
            return
        if self._body.stream_options and self._body.stream_options.include_usage:
            yield _sent(self._head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _choice(
        self, index: int, piece: Piece, ending: Finished | None, *, opening: bool = False
    ) -> Json:
        decided, text = self._pending.decisions[index], piece.text
        choice = {"index": index, "logprobs": None, "finish_reason": ending and ending.reason}
        choice |= disclosed(decided.verdict, self._show) if opening else {}
        if not self._is_chat:
            return choice | {"text": text}
        message = {"role": "assistant", "content": text} if opening else {"content": text}
        if reasoning := piece.reasoning if self._body.stream else piece.reasoning.strip():
            message["reasoning_content"] = reasoning
        if text and not decided.allowed:
            message["refusal"] = text  # plain chat interfaces show only `content`
        return choice | {"delta" if self._body.stream else "message": message}

    def _usage(self) -> Json:
        endings = self._pending.endings
        asked = sum(end.prompt_tokens for n, end in endings.items() if n % self._body.n == 0)
        said = sum(end.completion_tokens for end in endings.values())
        return {"prompt_tokens": asked, "completion_tokens": said, "total_tokens": asked + said}


def _sent(event: Json) -> str:
    return f"data: {json.dumps(event)}\n\n"
