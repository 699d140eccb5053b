"""One prompt's way through the engine, and what it reports back."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from guardgen.guard.policy import Decided
from guardgen.guard.session import Session
from guardgen.prompts.prompt import Ints, Prompt
from guardgen.prompts.replies import Detokenizer, Piece, joined
from guardgen.prompts.tokens import Tokens
from guardgen.server.sampling import Sampler

FinishReason = Literal["stop", "length", "content_filter"]


@dataclass(frozen=True)
class Finished:
    reason: FinishReason
    prompt_tokens: int
    completion_tokens: int


# In order: the decision, pieces of text, and `Finished`. An exception ends it at any point.
Event = Decided | Piece | Finished | Exception


class Reply:
    """Turns tokens into text, holding back what may be the start of a stop string."""

    def __init__(
        self,
        sampler: Sampler,
        detokenizer: Detokenizer,
        max_tokens: int,
        stops: Sequence[str],
        end_ids: Collection[int],
    ) -> None:
        self.sampler = sampler
        self.ids: list[int] = []
        self.reason: FinishReason | None = None
        self._detokenizer = detokenizer
        self._max_tokens = max_tokens
        self._stops = stops
        self._end_ids = end_ids
        self._held = ""

    def write(self, token: int) -> Piece:
        self.ids.append(token)
        self.sampler.append(token)
        ended = token in self._end_ids
        pieces = [Piece(self._held), Piece() if ended else self._detokenizer.step(token)]
        if ended or len(self.ids) >= self._max_tokens:
            self.reason = "stop" if ended else "length"
            pieces.append(self._detokenizer.finish())
        text, reasoning = joined(pieces)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.reason = "stop"
            return Piece(text[: min(found)], reasoning)
        begun = (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops))
        cut = len(text) if self.reason else next(begun, len(text))
        self._held = text[cut:]
        return Piece(text[:cut], reasoning)


@dataclass(eq=False)
class Job:
    """Further choices of one prompt share its `session`, and wait in `others` for its verdict."""

    session: Session
    # Given the prompt that was allowed. None if only the verdict is wanted.
    begin_reply: Callable[[Prompt], Reply] | None = None
    # Raw text to continue. It is judged as a chat message, which is what the detectors know.
    raw: Prompt | None = None
    others: Sequence["Job"] = ()
    emit: Callable[[Event], None] = field(default=lambda event: None, repr=False)
    decided: Decided | None = None  # once it has been reported
    reply: Reply | None = None  # once it has been allowed
    done: bool = False  # finished, failed, or given up by its client
    alone: bool = False  # it was in a batch that failed

    @property
    def judged_apart(self) -> bool:
        """Whether its next pass is for the verdict only."""
        return self.decided is None and not self.session.in_prefill

    @property
    def ids(self) -> Ints:
        """What its next pass reads."""
        if self.reply is None:
            return self.session.prompt.ids
        return np.concatenate([self._prompt.ids, np.array(self.reply.ids, dtype=np.int64)])

    def accept(self, decided: Decided, tokens: Tokens) -> None:
        self.decided = decided
        self.emit(decided)
        if self.begin_reply is None:
            self.end(Finished("stop", len(self._prompt), 0))
        elif decided.allowed:
            self.reply = self.begin_reply(self._prompt)
        else:
            refusal = decided.refusal or ""
            self.emit(Piece(refusal))
            self.end(Finished("content_filter", len(self._prompt), len(tokens.ids(refusal))))

    def advance(self, token: int) -> None:
        assert self.reply is not None
        if any(piece := self.reply.write(token)):
            self.emit(piece)
        if reason := self.reply.reason:
            self.end(Finished(reason, len(self._prompt), len(self.reply.ids)))

    def end(self, event: Finished | Exception) -> None:
        if not self.done:
            self.done = True
            self.emit(event)

    @property
    def _prompt(self) -> Prompt:
        return self.raw or self.session.prompt
