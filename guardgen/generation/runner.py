"""`Runner`: a guard, attached to the model whose hidden states it reads."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from guardgen.bundle.binding import adapter_state, check_binding
from guardgen.guard.core import Guard
from guardgen.guard.session import Session, Source, feed
from guardgen.hf.blocks import Blocks
from guardgen.hf.gathering import Gatherer
from guardgen.hf.prefill import read_batches
from guardgen.hf.tap import Taps
from guardgen.runtime.progress import progress_bar
from guardgen.verdict import Verdict


class Runner:
    """The server, training and evaluation work with this, and not with `GuardedModel`."""

    def __init__(self, model: Any, blocks: Blocks, guard: Guard) -> None:
        self.model = model
        self.blocks = blocks
        self.guard = guard
        self.chat_format = guard.chat_format
        self.taps = Taps()
        self._checked_adapter = adapter_state(model)  # finding the bundle checked this one

    def for_replies(self) -> "Runner":
        """One that scores finished replies."""
        runner = copy.copy(self)
        runner.guard = self.guard.replies or self.guard.for_replies()
        return runner

    def check_binding(self) -> None:
        adapter = adapter_state(self.model)
        if adapter != self._checked_adapter:
            check_binding(self.guard.bundle, self.model, self.blocks, self.guard.chat_format)
            self._checked_adapter = adapter

    def read(
        self, sessions: Sequence[Session], advance: Callable[[int], object] = lambda tokens: None
    ) -> None:
        """One pass over each session's prompt, only as deep as the detector reads."""
        self.check_binding()
        for detector in dict.fromkeys(session.detector for session in sessions):
            self._read([s for s in sessions if s.detector is detector], advance)

    def _read(self, sessions: Sequence[Session], advance: Callable[[int], object]) -> None:
        detector, prompts = sessions[0].detector, [session.prompt for session in sessions]

        def begin(rows: list[int]) -> Gatherer:
            return Gatherer(
                detector.layers, [sessions[row].positions for row in rows], taken_at_once=True
            )

        for rows, gatherer in read_batches(self.model, self.blocks, prompts, begin):
            feed([sessions[row] for row in rows], *gatherer.take())
            advance(sum(len(prompts[row]) for row in rows))

    def score(
        self, sources: Sequence[Source], progress: bool = False, *, report: bool = True
    ) -> list[Verdict]:
        """Unless they are to be reported, nothing is escalated, logged or called back either."""
        guard = self.guard if report else self.guard.for_scores()
        sessions = [guard.scoring(source, index) for index, source in enumerate(sources)]
        total = sum(len(prompt) for session in sessions for prompt in session.unread)
        with progress_bar("Scoring", total, show=progress) as advance:
            self.read_ahead(sessions, advance)
        return [decided.verdict for decided in guard.report(sessions)]

    def read_ahead(
        self, sessions: Sequence[Session], advance: Callable[[int], object] = lambda tokens: None
    ) -> None:
        """Until each session has its verdict, or waits only for the prefill of its reply."""
        while sessions := [s for s in sessions if not (s.decided or s.in_prefill)]:
            self.read(sessions, advance)
