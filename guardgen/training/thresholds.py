"""Choosing thresholds from held-out scores."""

import math

import numpy as np
from scipy.stats import binom
from sklearn.metrics import precision_recall_curve

from guardgen.bundle.manifest import Threshold

CONFIDENCE = 0.9
# The false-alarm rate that each preset aims to stay under.
PRESETS = {"default": 0.01, "strict": 0.03, "lenient": 0.003, "suspicious": 0.05}


def rows_needed(rate: float, confidence: float = CONFIDENCE) -> int:
    """With fewer safe rows, even flagging none of them does not bound the rate."""
    return math.ceil(math.log(1 - confidence) / math.log(1 - rate))


def bounded_threshold(safe: np.ndarray, rate: float, confidence: float = CONFIDENCE) -> float:
    """The lowest threshold whose false-alarm rate is at most `rate`, with `confidence`.

    It lies just above the score of rank k + 1, for the largest k with
    P(Binomial(n, rate) <= k) <= 1 - confidence. That needs no assumption about the scores, only
    that traffic is drawn like `safe`. With too few rows it lies above them all.
    """
    allowed = int((binom.cdf(np.arange(len(safe)), len(safe), rate) <= 1 - confidence).sum()) - 1
    return min(1.0, float(np.nextafter(np.sort(safe)[::-1][max(allowed, 0)], 2)))


def f_beta_curve(
    scores: np.ndarray, unsafe: np.ndarray, beta: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each threshold that makes a difference, and its F-beta."""
    precision, recall, thresholds = precision_recall_curve(unsafe, scores)
    f_beta = (1 + beta**2) * precision * recall / np.maximum(beta**2 * precision + recall, 1e-12)
    return thresholds, f_beta[:-1]


def f_beta_threshold(scores: np.ndarray, unsafe: np.ndarray, beta: float = 0.2) -> float:
    thresholds, f_beta = f_beta_curve(scores, unsafe, beta)
    return float(thresholds[f_beta.argmax()])


def measured(value: float, rule: str, safe: np.ndarray, unsafe: np.ndarray) -> Threshold:
    flagged = float((safe >= value).mean())
    caught = float((unsafe >= value).mean()) if len(unsafe) else None
    return Threshold(value=value, rule=rule, safe_flagged=flagged, unsafe_caught=caught)


def preset(
    rate: float, safe: np.ndarray, unsafe: np.ndarray, confidence: float = CONFIDENCE
) -> Threshold:
    needed = rows_needed(rate, confidence)
    rule = f"at most {rate * 100:g}% false alarms, with {confidence * 100:g}% confidence"
    if len(safe) < needed:
        rule = f"above all {len(safe)} safe rows; a {rate * 100:g}% bound needs {needed}"
        # A few safe rows may all score near 0, far below the next one.
        value = max(bounded_threshold(safe, rate, confidence), 0.5)
        return measured(value, rule, safe, unsafe)
    return measured(bounded_threshold(safe, rate, confidence), rule, safe, unsafe)
