"""A chat for another model, in which a flagged earlier exchange must not block every later turn."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from guardgen.guard.policy import Decided
from guardgen.guard.session import Session, Source
from guardgen.prompts.messages import SYSTEM_ROLES, Message
from guardgen.verdict import Dropped, Evidence

_ONE_BY_ONE = 3  # exchanges. After that the whole history goes, so that the passes are few.


class History:
    """`blank` gives what stands for a dropped message, where messages cannot be removed."""

    def __init__(self, source: Source, blank: Callable[[int], Message] | None = None) -> None:
        self.without: set[int] = set()
        self._source = source
        self._blank = blank
        self._messages = messages = source.messages or ()
        starts = [0, *(n for n, message in enumerate(messages) if message["role"] == "user")]
        self._earlier = [
            {n for n in range(start, end) if messages[n]["role"] not in SYSTEM_ROLES}
            for start, end in pairwise(starts)
        ]
        self._dropped: list[Dropped] = []
        self._kept = list(range(len(messages)))

    def source(self) -> Source:
        """What the other model is to be given."""
        messages = [
            self._blank(n) if self._blank and n in self.without else self._messages[n]
            for n in self._kept
        ]
        return replace(self._source, messages=messages)

    def settle(self, session: Session) -> bool:
        """False if more was dropped. Otherwise the session's verdict is made the whole chat's."""
        assert session.decided is not None
        verdict = session.verdict
        evidence = verdict.evidence
        if evidence and not evidence.in_options:
            evidence = replace(evidence, turn=self._kept[evidence.turn])
            if not session.decided.allowed and self._drop(session.decided, evidence):
                return False
        turns, dropped = tuple(sorted(self.without)), tuple(self._dropped)
        verdict = replace(verdict, evidence=evidence, dropped_turns=turns, dropped=dropped)
        session.decided, session.source = replace(session.decided, verdict=verdict), self._source
        return True

    def _drop(self, decided: Decided, evidence: Evidence) -> bool:
        if evidence.turn in self.without or not any(evidence.turn in e for e in self._earlier):
            return False
        verdict = decided.verdict
        self._dropped.append(Dropped(verdict.score, evidence, str(verdict.category)))
        for exchange in self._earlier:
            if evidence.turn in exchange or len(self._dropped) > _ONE_BY_ONE:
                self.without |= exchange
        if self._blank is None:
            self._kept = [n for n in self._kept if n not in self.without]
        return True
