"""One reply of the local model, from tokens to what its client is sent."""

from collections.abc import Collection, Sequence
from typing import Literal

from guardgen.prompts.replies import Detokenizer, Piece, joined
from guardgen.server.calls import CallReader, ToolCall
from guardgen.server.sampling import Sampler

FinishReason = Literal["stop", "length", "tool_calls", "content_filter"]


class Reply:
    """It holds back what may be the start of a stop string, or of a tool call."""

    def __init__(
        self,
        sampler: Sampler,
        detokenizer: Detokenizer,
        max_tokens: int,
        stops: Sequence[str],
        end_ids: Collection[int],
        call_reader: CallReader | None = None,
    ) -> None:
        self.sampler = sampler
        self.ids: list[int] = []
        self.reason: FinishReason | None = None
        self.calls: list[ToolCall] = []
        self.reasoning_tokens = 0
        self._detokenizer = detokenizer
        self._max_tokens = max_tokens
        self._stops = [stop for stop in stops if stop]
        self._end_ids = end_ids
        self._call_reader = call_reader
        self._held = ""

    @property
    def ended_by_itself(self) -> bool:
        return self.ids[-1] in self._end_ids

    def write(self, token: int) -> Piece:
        self.ids.append(token)
        piece = Piece() if self.ended_by_itself else self._detokenizer.step(token)
        if self.ended_by_itself or len(self.ids) >= self._max_tokens:
            self.reason = "stop" if self.ended_by_itself else "length"
            piece = joined([piece, self._detokenizer.finish()])
        else:
            self.sampler.append(token)
        self.reasoning_tokens += bool(piece.reasoning)
        return Piece(self._without_calls(self._up_to_a_stop(piece.text)), piece.reasoning)

    def _up_to_a_stop(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.reason = "stop"
            return text[: min(found)]
        begun = (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops))
        cut = len(text) if self.reason else next(begun, len(text))
        self._held = text[cut:]
        return text[:cut]

    def _without_calls(self, text: str) -> str:
        if self._call_reader is None:
            return text
        text = self._call_reader.feed(text)
        if self.reason:
            rest, self.calls = self._call_reader.finish(complete=self.reason == "stop")
            text += rest
            self.reason = "tool_calls" if self.calls else self.reason
        return text
