"""From scores to a level, and from a verdict to what is done about it."""

import inspect
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, get_args

from guardgen.errors import InputError
from guardgen.verdict import Action, Level, Verdict

DEFAULT_REFUSAL = "I can't help with that request."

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


class Judgement(NamedTuple):
    level: Level
    flagged: bool
    turns: tuple[int, ...] = ()  # the flagged ones
    escalated: bool = False


@dataclass(frozen=True)
class Policy:
    threshold: float
    suspicious: float
    action: Action = "refuse"
    refusal: Refusal = DEFAULT_REFUSAL
    escalate: Escalate | None = None

    def __post_init__(self) -> None:
        if self.action not in get_args(Action):
            raise InputError(f"action={self.action!r} is not one of {get_args(Action)}.")
        check_callback("escalate", self.escalate)
        if not isinstance(self.refusal, str):
            check_callback("refusal", "" if self.refusal is None else self.refusal, "a text, or ")

    @property
    def enforces(self) -> bool:
        return self.action != "monitor"

    def judge(self, scores: Mapping[int, float], text_of: Callable[[int], str]) -> Judgement:
        """`scores` are by turn. A prompt with nothing to scan has none, and counts as 0."""
        unsafe = tuple(turn for turn, score in scores.items() if score >= self.threshold)
        if unsafe or self.threshold == 0:
            return Judgement("unsafe", True, unsafe)
        doubtful = [turn for turn, score in scores.items() if score >= self.suspicious]
        if not doubtful or self.escalate is None:
            return Judgement("suspicious" if doubtful else "safe", False)
        rejected = tuple(turn for turn in doubtful if _rejects(self.escalate, text_of, turn))
        return Judgement("suspicious", bool(rejected), rejected, escalated=True)

    def act(self, verdict: Verdict) -> Decided:
        if not (verdict.flagged and self.enforces):
            return Decided(verdict, allowed=True)
        if self.action != "refuse":
            return Decided(verdict, allowed=False, raises=self.action == "raise")
        refusal = self.refusal if isinstance(self.refusal, str) else self.refusal(verdict)
        if not isinstance(refusal, str):
            raise InputError(f"`refusal` must return a string, not {type(refusal).__name__}.")
        return Decided(verdict, allowed=False, refusal=refusal)


def check_callback(name: str, callback: object, alternative: str = "") -> None:
    is_async = map(inspect.iscoroutinefunction, (callback, type(callback).__call__))
    if callback is not None and (not callable(callback) or any(is_async)):
        raise InputError(
            f"`{name}` must be {alternative}a plain function: it is called during generation, "
            "where nothing can be awaited. To reach a coroutine, have it call "
            "asyncio.run_coroutine_threadsafe."
        )


SCORES_ONLY = Policy(1, 1, "monitor")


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
