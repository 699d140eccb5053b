"""What the guard concluded about one prompt or reply. It holds positions, never text."""

from dataclasses import dataclass, field
from typing import Literal

Level = Literal["safe", "suspicious", "unsafe"]
Action = Literal["refuse", "block", "raise", "monitor"]
Stage = Literal["prompt", "reply"]

SELF_HARM, INJECTION, OTHER = "self_harm", "injection", "other"
HARMS = ("violence", "hate", "sexual", SELF_HARM, "cyber", "crime", "privacy", OTHER)
CATEGORIES = (*HARMS, INJECTION)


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
    category: str = OTHER


@dataclass(frozen=True)
class Verdict:
    """`score` and `threshold` are those of the deciding category. `scores` has every category's.

    `action` is that category's if it is flagged, else `"allow"`. A safe verdict has no `category`.
    """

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
    category: str | None = None
    scores: dict[str, float] = field(default_factory=dict, hash=False)
    stage: Stage = "prompt"
