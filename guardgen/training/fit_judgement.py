"""Fitting the token scan's probe on the tokens that close a turn."""

from collections.abc import Callable

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from guardgen.detectors.base import logit
from guardgen.detectors.tokenscan import closing_token
from guardgen.training.activations import View
from guardgen.training.dataset import Dataset

_STRENGTH = 0.003  # the inverse of the penalty
_MIN_ROWS = 100  # of each class, on which to learn how much the probe counts
_MIN_WEIGHT = 0.1


def fit_judgement(
    data: Dataset, view: View, scan_scores: Callable[[Dataset, Dataset], np.ndarray]
) -> tuple[dict[str, torch.Tensor], float]:
    """The `closing.` arrays, and the weight that is folded into them. None, if it adds nothing.

    `scan_scores(fitting, testing)` are those of a scan that was fitted without `testing`.
    """
    fitting, validation = data.part("probe", "forest"), data.part("validation")
    if np.bincount(validation.labels, minlength=2).min() < _MIN_ROWS:
        return {}, 0
    closing = data.chat_format.closing_ids()
    ids = closing[1:] or closing
    (rows, inputs), (tested, held) = (_closings(part, view, ids) for part in (fitting, validation))
    if min(np.bincount(part.labels, minlength=2).min() for part in (rows, tested)) < _MIN_ROWS:
        return {}, 0
    judged = _probe(rows, inputs).decision_function(held).clip(0)
    both = np.stack([logit(scan_scores(fitting, tested)), judged], axis=1)
    of_scan, of_probe = LogisticRegression().fit(both, tested.labels).coef_[0]
    if (weight := min(1.0, of_probe / max(of_scan, 1e-6))) < _MIN_WEIGHT:
        return {}, 0
    probe, layers = _probe(rows + tested, np.concatenate([inputs, held])), len(view.layers)
    return {
        "closing.ids": torch.tensor(ids),
        "closing.weight": torch.tensor(weight * probe.coef_).float().view(layers, 1, -1),
        "closing.bias": torch.full((layers, 1), float(weight * probe.intercept_[0] / layers)),
    }, float(weight)


def _closings(data: Dataset, view: View, ids: list[int]) -> tuple[Dataset, np.ndarray]:
    """The rows whose labelled turn has a closing, and its `[rows, layers * components]`."""
    projection, codes = data.cache.projection(view).to(torch.device("cpu")), {}
    for row, (prompt, states) in enumerate(zip(data.prompts, data.states(view), strict=True)):
        own = np.flatnonzero(prompt.turns == data.examples[row].decisive.turn)
        if len(own) and (token := closing_token(prompt, int(own[-1]), ids)) is not None:
            codes[row] = projection.inputs(states[token - prompt.preamble, :, None]).flatten()
    return data.select(list(codes)), np.array([inputs.numpy() for inputs in codes.values()])


def _probe(data: Dataset, inputs: np.ndarray) -> LogisticRegression:
    return LogisticRegression(C=_STRENGTH, max_iter=300).fit(inputs, data.labels, data.weights)
