"""LatentShield: logistic regression on the last token's state at one layer."""

import numpy as np
import torch

from guardgen.detectors.base import SlotDetector, Tensors, probabilities
from guardgen.detectors.slots import LAST_SLOT


class LatentShield(SlotDetector):
    """Arrays: `layer` `[]`, `weight` `[width]` with standardisation folded in, and `bias` `[]`."""

    name = "latentshield"
    slots = (LAST_SLOT,)

    def __init__(self, tensors: Tensors) -> None:
        super().__init__(tensors)
        self.layers = (int(tensors["layer"]),)

    def features(self, states: torch.Tensor) -> torch.Tensor:
        """The logit alone."""
        arrays = self.on(states.device)
        return states[:, 0].float() @ arrays["weight"] + arrays["bias"]

    def fitted_score(self, features: np.ndarray) -> np.ndarray:
        return probabilities(features[:, 0])
