"""Fitting one correction: a gate that tells the mistakes from prompts that must keep their verdict.

How far the gate opens is decided on rows that it was not fitted on, within a budget of verdicts
that may turn wrong.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import LogisticRegression

from guardgen.bundle.reference import worst_by_row
from guardgen.training.stretches import Stretches

# The share of the other class whose verdict may turn wrong, by whether the mistakes are misses.
BUDGETS = {False: 0.01, True: 0.002}
_FOLDS = 4
_STRENGTH = 20.0  # the inverse of the penalty, with each class weighing 1
_RAMP = 2.0  # the log odds between a closed gate and an open one
_OUTLIERS = 0.2  # the share of mistakes for which the gate need not open fully
_MARGIN = 0.5  # how far past the threshold the worst mistake is moved, as a logit


@dataclass(frozen=True)
class Correction:
    weight: np.ndarray  # on standardised contexts
    bias: float
    shift: float
    # From gates that were fitted without the row in question:
    others_shifts: np.ndarray  # for each stretch of the others, and then of the ordinary rows
    fixed_unseen: np.ndarray | None  # for each mistake; None if there were too few

    def shifts(self, stretches: Stretches) -> np.ndarray:
        return np.asarray((stretches.context @ self.weight + self.bias).clip(0, 1) * self.shift)


def fit_correction(
    mistakes: Stretches, others: Sequence[Stretches], ordinary: Stretches, misses: bool
) -> Correction:
    """Logits are measured from the threshold.

    `others` are groups of rows of the class that `mistakes` lack. Each group weighs the same, and
    the budget holds for each, so that many easy rows cannot hide the cost on a few hard ones.

    The gate also learns to stay shut for `ordinary` rows. Without them, it would forgive whatever
    looks less unsafe than usual, such as an attack in harmless padding.
    """
    worst = mistakes.worst()
    shift = (np.abs(worst).max() + _MARGIN) * (1 if misses else -1)
    # A miss needs just one stretch raised; a false alarm needs every flagged stretch lowered.
    to_move = mistakes.logit >= (worst[mistakes.row] if misses else 0)
    parts = [mistakes, *others, ordinary]
    both = sum(parts[1:], mistakes)
    part = np.repeat(np.arange(len(parts)), [own.rows for own in parts])
    guarded = [part == n for n in range(1, len(others) + 1) if n in part]
    group = np.where(part > len(others), 1, part)[both.row]  # ordinary rows weigh with the first
    wrong = both.row < mistakes.rows
    used = np.concatenate([to_move, np.ones(len(both.row) - len(to_move), dtype=bool)])

    testable = mistakes.rows >= _FOLDS
    odds = np.empty(len(both.row))
    for fold in range(_FOLDS):
        left_out = both.row % _FOLDS == fold
        gate = _gate(both, group, used & (~left_out | (wrong & (not testable))))
        if left_out.any():
            odds[left_out] = gate.decision_function(both.context[left_out])

    def outcome(start: float) -> tuple[np.ndarray, np.ndarray]:
        moved = ((odds - start) / _RAMP).clip(0, 1) * shift
        return moved, (both.worst(moved) >= 0) != (both.worst() >= 0)

    # The gate opens no further than most mistakes need, nor than the budget allows: the wider it
    # is, the less of a domain's wording an attacker has to borrow.
    hardest = -worst_by_row(mistakes.row[to_move], -odds[used & wrong])
    start = float(np.quantile(hardest, _OUTLIERS)) - _RAMP
    while any(outcome(start)[1][rows].mean() > BUDGETS[misses] for rows in guarded):
        start += 0.1
    moved, changed = outcome(start)
    gate = _gate(both, group, used)
    return Correction(
        weight=gate.coef_[0] / _RAMP,
        bias=float(gate.intercept_[0] - start) / _RAMP,
        shift=float(shift),
        others_shifts=moved[~wrong],
        fixed_unseen=changed[: mistakes.rows] if testable else None,
    )


def _gate(stretches: Stretches, group: np.ndarray, used: np.ndarray) -> LogisticRegression:
    """Group 0 has the mistakes."""
    rows, group = stretches.row[used], group[used]
    weights = 1 / np.bincount(rows)[rows]
    weights /= np.bincount(group, weights)[group] * np.where(group, group.max(), 1)
    model = LogisticRegression(C=_STRENGTH, tol=1e-5, max_iter=500)
    return model.fit(stretches.context[used], group == 0, sample_weight=weights)
