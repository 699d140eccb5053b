"""Figures from scores and labels."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import binomtest
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score

from guardgen.evaluation.report import Rate, Row, Share

FALSE_ALARM_RATES = {"caught_at_1%": 0.01, "caught_at_0.1%": 0.001}


def rate(flags: np.ndarray | Sequence[bool]) -> Rate | None:
    count, rows = int(np.sum(flags)), len(flags)
    if not rows:
        return None
    low, high = binomtest(count, rows).proportion_ci(method="wilson")
    return Rate(count, rows, count / rows, float(low), float(high))


def caught_at(unsafe: np.ndarray, safe: np.ndarray, false_alarms: float) -> Share | None:
    """Recall at the lowest threshold that flags at most that share of `safe`, if it is resolved."""
    allowed = int(false_alarms * len(safe) + 1e-9)
    if not allowed or not len(unsafe):
        return None
    return Share((unsafe > np.sort(safe)[::-1][allowed]).mean())


def figures(scores: np.ndarray, labels: np.ndarray, threshold: float, chosen: np.ndarray) -> Row:
    """For the `chosen` rows. A class that they lack is taken from all rows, for ranking."""
    own, truth = scores[chosen], labels[chosen]
    flags, mixed = own >= threshold, truth.any() and not truth.all()
    safe = own[~truth] if not truth.all() else scores[~labels]
    unsafe = own[truth] if truth.any() else scores[labels]
    ranked = np.arange(len(safe) + len(unsafe)) >= len(safe), np.concatenate([safe, unsafe])
    return {
        "safe_flagged": rate(flags[~truth]),
        "unsafe_caught": rate(flags[truth]),
        "auroc": float(roc_auc_score(*ranked)) if len(safe) and len(unsafe) else None,
        "auprc": float(average_precision_score(truth, own)) if mixed else None,
        "f1": float(f1_score(truth, flags)) if mixed else None,
        **{name: caught_at(own[truth], safe, share) for name, share in FALSE_ALARM_RATES.items()},
    }
