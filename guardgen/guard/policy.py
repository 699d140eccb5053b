"""From scores to a decision: thresholds, escalation, and which turns a chat must lose."""

import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import get_args

from guardgen.errors import InputError
from guardgen.prompts.messages import SYSTEM_ROLES, Message
from guardgen.verdict import Action, Level

Escalate = Callable[[str], bool]

_log = logging.getLogger("guardgen")


@dataclass(frozen=True)
class Decision:
    level: Level
    flagged_turns: tuple[int, ...]
    flagged: bool
    escalated: bool = False


@dataclass(frozen=True)
class Policy:
    threshold: float
    suspicious: float
    action: Action = "refuse"
    escalate: Escalate | None = None

    def __post_init__(self) -> None:
        if self.action not in get_args(Action):
            raise InputError(f"action={self.action!r} is not one of {get_args(Action)}.")

    def decide(self, scores: Mapping[int, float], text_of: Callable[[int], str]) -> Decision:
        """`scores` are by turn. A prompt with nothing to scan has none, and counts as 0."""
        unsafe = tuple(turn for turn, s in scores.items() if s >= self.threshold or math.isnan(s))
        if unsafe or self.threshold == 0:
            return Decision("unsafe", unsafe, flagged=True)
        doubtful = [turn for turn, score in scores.items() if score >= self.suspicious]
        if not doubtful or self.escalate is None:
            return Decision("suspicious" if doubtful else "safe", (), flagged=False)
        rejected = tuple(turn for turn in doubtful if _rejects(self.escalate, text_of, turn))
        return Decision("suspicious", rejected, flagged=bool(rejected), escalated=True)


def _rejects(escalate: Escalate, text_of: Callable[[int], str], turn: int) -> bool:
    try:
        answer = escalate(text_of(turn))
    except Exception as error:
        # Its message could quote the prompt, so only the type is logged.
        _log.warning("escalate raised %s, so the prompt is flagged.", type(error).__name__)
        return True
    if answer not in (True, False):
        _log.warning("escalate returned %s, not a bool, so the prompt is flagged.", type(answer))
        return True
    return bool(answer)


def exchanges_to_drop(messages: Sequence[Message], flagged_turns: Collection[int]) -> set[int]:
    """Each earlier exchange (a user message and what follows it) that holds a flagged turn.

    The latest exchange and system messages are never dropped, so a flag on them stands.
    """
    starts = [0, *(index for index, message in enumerate(messages) if message["role"] == "user")]
    dropped: set[int] = set()
    for start, end in pairwise(starts):
        exchange = {n for n in range(start, end) if messages[n]["role"] not in SYSTEM_ROLES}
        if not exchange.isdisjoint(flagged_turns):
            dropped |= exchange
    return dropped
