"""No command saves a guard that is much worse than the one that it was given."""

from guardgen.errors import WorseGuard

MAX_RECALL_LOST = 0.10
MAX_FALSE_ALARMS_ADDED = 0.01


def check_recall(kind: str, before: float, after: float, advice: str) -> None:
    if before - after > MAX_RECALL_LOST:
        raise _worse(f"{kind} caught would fall from {before:.1%}", after, advice)


def check_false_alarms(
    kind: str, before: float, after: float, advice: str, asked: float = 0
) -> None:
    if after - max(before, asked) > MAX_FALSE_ALARMS_ADDED:
        raise _worse(f"{kind} flagged would rise from {before:.1%}", after, advice)


def _worse(change: str, after: float, advice: str) -> WorseGuard:
    return WorseGuard(
        f"Nothing was saved: the share of {change} to {after:.1%}. {advice} To accept that, pass "
        "--force (force=True in Python)."
    )
