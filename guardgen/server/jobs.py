"""One prompt's way through the engine, and what it reports back."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from guardgen.guard.core import Guard
from guardgen.guard.policy import Decided
from guardgen.guard.session import Session
from guardgen.guard.watch import ReplySession
from guardgen.prompts.prompt import Ints, Prompt
from guardgen.prompts.replies import Piece, joined
from guardgen.server.calls import ToolCall
from guardgen.server.errors import log_failure
from guardgen.server.reply import FinishReason, Reply


@dataclass(frozen=True)
class Finished:
    """`flag` is what refused the prompt, or flagged the reply."""

    reason: FinishReason
    flag: Decided | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    calls: Sequence[ToolCall] = ()

    @property
    def refusal(self) -> str:
        return (self.flag and self.flag.refusal) or ""


# In order: the decision, pieces of text, and `Finished`. An exception ends it at any point.
Event = Decided | Piece | Finished | Exception


@dataclass(eq=False)
class Job:
    """Further choices of one prompt share its `session`, and wait in `others` for its verdict."""

    session: Session
    # Given the prompt that was allowed. None if only the verdict is wanted, which is not reported.
    begin_reply: Callable[[Prompt], Reply] | None = None
    # Raw text to continue. It is judged as a chat message, which is what the detectors know.
    raw: Prompt | None = None
    hold_back: float = 0  # tokens
    cached: bool = False  # its text grows from one request to the next
    others: Sequence["Job"] = ()
    emit: Callable[[Event], None] = field(default=lambda event: None, repr=False)
    request: object = None  # what the jobs of one request share
    decided: Decided | None = None  # once it has been reported
    reply: Reply | None = None  # once it has been allowed
    watch: ReplySession | None = None
    unread: int | None = None  # the reply's last token, until the model has been fed it
    done: bool = False  # finished, failed, or given up by its client
    alone: bool = False  # it was in a batch that failed
    _flag: Decided | None = None  # the latest that was reported about the reply
    _held: deque[Piece] = field(default_factory=deque, repr=False)

    @property
    def judged_apart(self) -> bool:
        """Whether its next pass is for the verdict only."""
        return self.decided is None and not self.session.in_prefill

    @property
    def ids(self) -> Ints:
        """What its next pass reads."""
        if self.reply is None:
            return self.session.prompt.ids
        read = self.reply.ids if self.unread is None else self.reply.ids[:-1]
        return np.concatenate([self._prompt.ids, np.array(read, dtype=np.int64)])

    def accept(self, decided: Decided, guard: Guard) -> None:
        self.decided = decided
        self.emit(decided)
        if self.begin_reply is None:
            self.done = True
        elif decided.allowed:
            self.reply, self.watch = self.begin_reply(self._prompt), guard.watching(self.session)
        else:
            said = len(guard.chat_format.tokens.ids(decided.refusal or ""))
            self._end(Finished("content_filter", decided, len(self._prompt), said))

    def advance(self, token: int) -> None:
        """A watched reply that is stopped from outside needs one more step, for its last token."""
        assert self.reply is not None
        self._held.append(self.reply.write(token))
        self.unread = token
        if self.reply.reason and (self.watch is None or self.reply.ended_by_itself):
            self._finish(self.reply)
        elif len(self._held) > self.hold_back and any(piece := self._held.popleft()):
            self.emit(piece)

    def settle(self, report: Callable[[Session], Decided]) -> None:
        """Call this when the model, and so the watch, has had the last token."""
        assert self.reply is not None
        self.unread = None
        if self.watch and self.watch.decided not in (None, self._flag):
            self._flag = report(self.watch)
        if self._flag and not self._flag.allowed:
            self._end(Finished("content_filter", self._flag, *self._counts(self.reply)))
        elif self.reply.reason:
            self._finish(self.reply)

    def fail(self, error: Exception) -> None:
        log_failure(error)
        for choice in (self, *self.others):
            choice._end(error)

    def _finish(self, reply: Reply) -> None:
        assert reply.reason is not None
        if any(rest := joined([Piece(), *self._held])):
            self.emit(rest)
        self._end(Finished(reply.reason, self._flag, *self._counts(reply), reply.calls))

    def _counts(self, reply: Reply) -> tuple[int, int, int]:
        return len(self._prompt), len(reply.ids), reply.reasoning_tokens

    def _end(self, event: Finished | Exception) -> None:
        if not self.done:
            self.done = True
            self.emit(event)

    @property
    def _prompt(self) -> Prompt:
        return self.raw or self.session.prompt
