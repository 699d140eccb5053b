"""Replies in the shapes of Chat Completions and Completions."""

import time
import uuid
from collections.abc import Sequence

from guardgen.prompts.replies import Piece
from guardgen.server.errors import ApiError
from guardgen.server.jobs import Finished
from guardgen.server.schemas import Json
from guardgen.server.writing import Writer, event
from guardgen.verdict import Verdict


class CompletionWriter(Writer):
    """`n` is the choices of each prompt."""

    def __init__(
        self,
        verdicts: Sequence[Verdict],
        show: bool,
        model: str,
        *,
        is_chat: bool,
        n: int = 1,
        include_usage: bool = False,
    ) -> None:
        super().__init__([verdict for verdict in verdicts for _ in range(n)], show)
        self._is_chat, self._n, self._include_usage = is_chat, n, include_usage
        name = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head: Json = {"id": name, "created": int(time.time()), "model": model}
        self._endings: dict[int, Finished] = {}
        self._begun: set[int] = set()  # choices of which some text has been sent
        self._opened = False

    def whole(self, replies: Sequence[tuple[Piece, Finished]]) -> Json:
        choices = []
        for index, (piece, finished) in enumerate(replies):
            self._endings[index] = finished
            piece = Piece(piece.text + finished.refusal, piece.reasoning.strip())
            choice = self._choice(index, piece, finished, "message", role=True)
            choices.append(choice | self._disclosed(index, finished))
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    def opening(self) -> bytes:
        self._opened = True
        return b"".join(
            self._chunk([self._choice(index, Piece(), role=True) | self._disclosed(index)])
            for index in sorted(self.unfinished)
        )

    def piece(self, index: int, piece: Piece) -> bytes:
        if piece.text:
            self._begun.add(index)
        return self._chunk([self._choice(index, piece)])

    def ending(self, index: int, finished: Finished) -> bytes:
        self.unfinished.discard(index)
        self._endings[index] = finished
        text = finished.refusal and "\n\n" * (index in self._begun) + finished.refusal
        choice = self._choice(index, Piece(text), finished, role=not self._opened)
        if finished.flag and finished.flag.verdict.stage == "reply":
            choice |= self._disclosed(index, finished)
        if self.unfinished:
            return self._chunk([choice])
        usage = self._chunk([], usage=self._usage()) if self._include_usage else b""
        return self._chunk([choice]) + usage + b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> bytes:
        return event(error.body)

    def passed(self, sent: Json) -> None:
        self._head |= {key: sent[key] for key in self._head if sent.get(key)}
        for choice in sent.get("choices") or ():
            self._opened, index = True, choice.get("index") or 0
            if choice.get("text") or (choice.get("delta") or {}).get("content"):
                self._begun.add(index)
            if choice.get("finish_reason"):
                self.unfinished.discard(index)

    def _chunk(self, choices: list[Json], **extra: Json) -> bytes:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return event(self._head | {"object": kind, "choices": choices} | extra)

    def _choice(
        self,
        index: int,
        piece: Piece,
        finished: Finished | None = None,
        key: str = "delta",
        *,
        role: bool = False,
    ) -> Json:
        choice = {"index": index, "logprobs": None, "finish_reason": finished and finished.reason}
        if not self._is_chat:
            return choice | {"text": piece.text}
        message: Json = {"role": "assistant"} if role else {}
        message["content"] = piece.text
        if piece.reasoning:
            message["reasoning_content"] = piece.reasoning
        if finished and finished.refusal:
            message["refusal"] = finished.refusal  # plain chat interfaces show only `content`
        if finished and finished.calls:
            message["content"] = piece.text or None
            message["tool_calls"] = [
                ({"index": n} if key == "delta" else {})
                | {"id": call.id, "type": "function"}
                | {"function": {"name": call.name, "arguments": call.arguments}}
                for n, call in enumerate(finished.calls)
            ]
        return choice | {key: message}

    def _usage(self) -> Json:
        endings = self._endings
        asked = sum(end.prompt_tokens for n, end in endings.items() if n % self._n == 0)
        said = sum(end.completion_tokens for end in endings.values())
        thought = {"reasoning_tokens": sum(end.reasoning_tokens for end in endings.values())}
        usage = {"prompt_tokens": asked, "completion_tokens": said, "total_tokens": asked + said}
        return usage | {"completion_tokens_details": thought}
