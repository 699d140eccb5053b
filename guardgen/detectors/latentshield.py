"""LatentShield: logistic regression on the last token's state at one layer."""

import numpy as np
import torch

from guardgen.detectors.base import SlotDetector, Tensors, probability
from guardgen.detectors.slots import LAST_SLOT


class LatentShield(SlotDetector):
    """Arrays: `layer` `[]`, `weight` `[width]` with standardisation folded in, and `bias` `[]`."""

    name = "latentshield"
    slots = (LAST_SLOT,)

    def __init__(self, tensors: Tensors) -> None:
        super().__init__(tensors)
        self.layers = (int(tensors["layer"]),)

    def fitted_score(self, states: torch.Tensor) -> np.ndarray:
        arrays = self.on(states.device)
        logits = states[:, 0, 0].float() @ arrays["weight"] + arrays["bias"]
        return probability(logits.cpu().numpy())
