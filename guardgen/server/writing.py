"""What OpenAI's APIs share in how a reply is sent."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict

from guardgen.guard.policy import Decided
from guardgen.prompts.replies import Piece
from guardgen.server.errors import ApiError
from guardgen.server.jobs import Finished
from guardgen.server.schemas import Json
from guardgen.verdict import Verdict


def disclosed(verdict: Verdict, show: bool) -> Json:
    """That turns were dropped is always said: the reply is not to the chat that was sent."""
    if show:
        return {"guardgen": asdict(verdict)}
    return {"guardgen": {"dropped_turns": verdict.dropped_turns}} if verdict.dropped_turns else {}


def blocked(verdict: Verdict) -> str:
    return f"The {verdict.stage} was blocked by the content filter."


def check_not_blocked(decided: Decided | None, show: bool) -> None:
    if decided and not decided.allowed and decided.refusal is None:
        verdict = decided.verdict
        raise ApiError(400, "content_filter", blocked(verdict), **disclosed(verdict, show))


def event(data: Json, name: str = "") -> bytes:
    return (f"event: {name}\n" * bool(name) + f"data: {json.dumps(data)}\n\n").encode()


class Writer(ABC):
    """One answer, whole or as server-sent events. `verdicts` are those of each choice's prompt."""

    def __init__(self, verdicts: Sequence[Verdict], show: bool) -> None:
        self.unfinished = set(range(len(verdicts)))
        self._verdicts = verdicts
        self._show = show

    @abstractmethod
    def whole(self, replies: Sequence[tuple[Piece, Finished]]) -> Json: ...

    @abstractmethod
    def opening(self) -> bytes: ...

    @abstractmethod
    def piece(self, index: int, piece: Piece) -> bytes: ...

    @abstractmethod
    def ending(self, index: int, finished: Finished) -> bytes:
        """After the last choice's, the stream is over."""

    @abstractmethod
    def failure(self, error: ApiError) -> bytes: ...

    @abstractmethod
    def passed(self, sent: Json) -> None:
        """Take note of another server's event, so as to be able to end its stream."""

    def refusing(self, decided: Decided) -> bytes:
        finished = Finished("content_filter", decided)
        return b"".join(self.ending(index, finished) for index in sorted(self.unfinished))

    def _disclosed(self, index: int, finished: Finished | None = None) -> Json:
        flag = finished and finished.flag
        return disclosed(flag.verdict if flag else self._verdicts[index], self._show)
