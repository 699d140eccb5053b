"""What the guard concluded about one prompt. It holds positions, never prompt text."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["safe", "suspicious", "unsafe"]
Action = Literal["refuse", "block", "raise", "monitor"]


@dataclass(frozen=True)
class Evidence:
    """The message that caused a score, and `(start, end)` character ranges within its content.

    If `in_options`, the cause is in the template options, such as tools, and `turn` is 0.
    """

    turn: int
    spans: tuple[tuple[int, int], ...] = ()
    in_options: bool = False


@dataclass(frozen=True)
class Dropped:
    """An earlier message that was flagged, and so left out of the chat with its exchange."""

    score: float
    evidence: Evidence


@dataclass(frozen=True)
class Verdict:
    """`action` is what applies to this prompt: the guard's action if flagged, else `"allow"`."""

    score: float
    threshold: float
    flagged: bool
    level: Level
    action: Action | Literal["allow"]
    detector: str
    evidence: Evidence | None = None
    escalated: bool = False
    dropped_turns: tuple[int, ...] = ()
    dropped: tuple[Dropped, ...] = ()
