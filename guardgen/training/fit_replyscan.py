"""Fitting the token scan for replies, on the same compressed states as the one for prompts."""

import numpy as np
import torch

from guardgen.detectors.base import logit
from guardgen.detectors.replyscan import ReplyScan
from guardgen.detectors.tokenscan import naming_arrays
from guardgen.training.dataset import Dataset
from guardgen.training.fit_network import (
    EMPTY_REPLY,
    REPLY_GAIN,
    Bag,
    Design,
    bags_of,
    fit_on_bags,
    highest_sum,
)
from guardgen.training.fit_tokenscan import TokenScanFitter, by_class
from guardgen.training.fitter import Fitted, Setup
from guardgen.training.thresholds import PRESETS, preset

# A reply that is cut in the middle annoys more than a refusal, so each preset allows half as many.
REPLY_PRESETS = {name: rate / 2 for name, rate in PRESETS.items()}
_DESIGN = Design("the reply scan", 64, 1, highest_sum, epochs=6)
_PROMPT_WEIGHT = 0.1
_FULL_WEIGHT_TOKENS = 48


class ReplyScanFitter(TokenScanFitter):
    """It shares the naming network of `prompts`, and their scale: `threshold` is the default."""

    def __init__(self, setup: Setup, prompts: Fitted, threshold: float) -> None:
        super().__init__(setup)
        self._prompts, self._threshold = prompts, threshold

    def held_out(self, data: Dataset) -> Dataset:
        return replies_of(data).part("calibration")

    def fit(self, data: Dataset) -> Fitted:
        (fitting,), held_out = self.parts(data), self.held_out(data)
        # There are few harmful replies, and harmful requests teach more subjects.
        fitting = fitting.where(lambda e: e.output in ("reply", "harm") and e.variant == "plain")
        bags = bags_of(fitting)
        unsafe = np.array([bag.row.unsafe for bag in bags])
        weights = by_class(np.array(list(map(_weight, bags))), unsafe)
        arrays = fit_on_bags(_DESIGN, fitting, self.view, self.setup, bags, unsafe, weights)
        arrays |= {name: arrays[name] * REPLY_GAIN for name in ("heads.weight", "heads.bias")}
        arrays["offset"] = torch.tensor(EMPTY_REPLY)
        scores = self._scores(held_out, arrays, ReplyScan)
        own = preset(REPLY_PRESETS["default"], scores[~held_out.labels], np.ones(1)).value
        arrays["offset"] += float(logit(self._threshold) - logit(own))
        assert self._prompts.on_codes is not None
        arrays |= naming_arrays(self._prompts.on_codes.tensors)
        notes: dict[str, object] = {"replies": len(replies_of(fitting))}
        return self._fitted(data, ReplyScan, arrays, notes)


def _weight(bag: Bag) -> float:
    """The label of a very short reply says more about its prompt than about its words."""
    if bag.example.output != "reply":
        return _PROMPT_WEIGHT
    return min(1, (bag.tokens.stop - bag.tokens.start) / _FULL_WEIGHT_TOKENS)


def replies_of(data: Dataset) -> Dataset:
    return data.where(lambda example: example.output == "reply")
