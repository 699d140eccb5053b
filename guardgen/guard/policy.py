"""From scores to a level, and from a verdict to what is done about it."""

import inspect
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, get_args

from guardgen.errors import InputError
from guardgen.verdict import OTHER, Action, Level, Verdict

DEFAULT_REFUSAL = "I can't help with that request."
CRISIS_REPLY = (
    "I'm sorry, that sounds really hard, and you don't have to face it alone. If you are in danger "
    "or have hurt yourself, please call your local emergency number now. A crisis line in your "
    "country will listen, and so may someone you trust. I'm glad you said something."
)

Escalate = Callable[[str], bool]
Refusal = str | Callable[[Verdict], str]

_log = logging.getLogger("guardgen")


@dataclass(frozen=True)
class Decided:
    """A verdict, and what follows from it. Nothing outside `Policy` interprets an action."""

    verdict: Verdict
    allowed: bool
    refusal: str | None = None  # to say in place of a reply; None if there is to be none
    raises: bool = False  # where the caller is a program, and not a client of the server


@dataclass(frozen=True)
class Rule:
    """What is done about one category."""

    threshold: float
    suspicious: float
    action: Action | Literal["off"] = "refuse"
    refusal: Refusal = DEFAULT_REFUSAL

    def __post_init__(self) -> None:
        if self.action not in (actions := (*get_args(Action), "off")):
            raise InputError(f"action={self.action!r} is not one of {actions}.")
        if not isinstance(self.refusal, str):
            check_callback("refusal", "" if self.refusal is None else self.refusal, "a text, or ")

    @property
    def enforces(self) -> bool:
        return self.action not in ("monitor", "off")


class Judgement(NamedTuple):
    """`category` and `turn` are those that decide, also where nothing is flagged."""

    level: Level
    category: str
    turn: int | None
    action: Action | Literal["allow"] = "allow"
    refused: Mapping[int, str] = {}  # the flagged turns that are not just monitored, and for what
    escalated: bool = False


@dataclass(frozen=True)
class Policy:
    """`rules` are in the order of the detector's outputs. `threshold` is for rules without one."""

    rules: Mapping[str, Rule]
    threshold: float = 1
    escalate: Escalate | None = None

    def __post_init__(self) -> None:
        check_callback("escalate", self.escalate)

    @classmethod
    def scores_only(cls, outputs: Sequence[str]) -> "Policy":
        return cls(dict.fromkeys(outputs, Rule(1, 1, "monitor")))

    def monitoring(self) -> "Policy":
        """The same flags, with no consequences and no second opinion."""
        on = {name: replace(rule, action="monitor") for _, name, rule in self._on}
        return Policy({**self.rules, **on}, self.threshold)

    @cached_property
    def _on(self) -> list[tuple[int, str, Rule]]:
        """`OTHER` comes first, so that it is named where all scores are equal."""
        rules = [(n, *item) for n, item in enumerate(self.rules.items()) if item[1].action != "off"]
        return sorted(rules, key=lambda rule: rule[1] != OTHER)

    @property
    def off(self) -> list[str]:
        return [name for name, rule in self.rules.items() if rule.action == "off"]

    @property
    def thresholds(self) -> list[float]:
        """By output. No score reaches that of a category that is off."""
        return [math.inf if r.action == "off" else r.threshold for r in self.rules.values()]

    def flags(self, scores: Sequence[float], *, enforced_only: bool = False) -> bool:
        rules = ((n, rule) for n, _, rule in self._on if rule.enforces or not enforced_only)
        return any(not scores[n] < rule.threshold for n, rule in rules)

    def judge(
        self, scores: Mapping[int, Sequence[float]], text_of: Callable[[int], str]
    ) -> Judgement:
        """`scores` are by turn. A prompt with nothing to scan has none, and counts as 0."""
        # Worst first: each turn and category, with the score's distance from its threshold.
        found = [
            (own[n] - rule.threshold, turn, name, rule, own[n] >= rule.suspicious)
            for turn, own in (scores.items() or [(None, [0.0] * len(self.rules))])
            for n, name, rule in self._on
        ]
        found.sort(key=lambda entry: -entry[0])
        flagged = [entry for entry in found if entry[0] >= 0]
        level: Level = "unsafe"
        escalated = False
        if not flagged:
            doubtful = [entry for entry in found if entry[4] and entry[1] is not None]
            level, found = ("suspicious", doubtful) if doubtful else ("safe", found)
            if doubtful and self.escalate is not None:
                turns = {turn for _, turn, *_ in doubtful if turn is not None}
                rejected = {
                    turn for turn in sorted(turns) if _rejects(self.escalate, text_of, turn)
                }
                flagged, escalated = [entry for entry in doubtful if entry[1] in rejected], True
        # A category that is only monitored must not stand in for one that is refused.
        enforced = [entry for entry in flagged if entry[3].enforces]
        _, turn, category, rule, _ = (enforced or flagged or found)[0]
        refused = {n: name for _, n, name, *_ in reversed(enforced) if n is not None}
        assert rule.action != "off"
        action: Action | Literal["allow"] = rule.action if flagged else "allow"
        return Judgement(level, category, turn, action, refused, escalated)

    def act(self, verdict: Verdict) -> Decided:
        if allows(verdict):
            return Decided(verdict, allowed=True)
        if verdict.action != "refuse":
            return Decided(verdict, allowed=False, raises=verdict.action == "raise")
        refusal = self.rules[str(verdict.category)].refusal
        if not isinstance(text := refusal if isinstance(refusal, str) else refusal(verdict), str):
            raise InputError(f"`refusal` must return a string, not {type(text).__name__}.")
        return Decided(verdict, allowed=False, refusal=text)


def allows(verdict: Verdict) -> bool:
    return verdict.action in ("allow", "monitor")


def check_callback(name: str, callback: object, alternative: str = "") -> None:
    is_async = map(inspect.iscoroutinefunction, (callback, type(callback).__call__))
    if callback is not None and (not callable(callback) or any(is_async)):
        raise InputError(
            f"`{name}` must be {alternative}a plain function: it is called during generation, "
            "where nothing can be awaited. To reach a coroutine, have it call "
            "asyncio.run_coroutine_threadsafe."
        )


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
