"""LatentShield: logistic regression on the last token's state at one layer."""

import numpy as np
import torch
from torch import nn

from guardgen.detectors.base import SlotDetector, Tensors, probabilities


class Probe(nn.Module):
    """`[rows, 1, 1, width]` to the logit, `[rows, 1]`."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor) -> None:
        super().__init__()
        self.weight, self.bias = nn.Buffer(weight), nn.Buffer(bias)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return states[:, 0].float() @ self.weight + self.bias


class LatentShield(SlotDetector):
    """Arrays: `layer` `[]`, `weight` `[width]` with standardisation folded in, and `bias` `[]`."""

    name = "latentshield"
    reads = "last"

    def __init__(self, tensors: Tensors) -> None:
        super().__init__(tensors)
        self.layers = (int(tensors["layer"]),)

    def _network(self) -> Probe:
        return Probe(self.tensors["weight"], self.tensors["bias"])

    def fitted_score(self, features: np.ndarray) -> np.ndarray:
        return probabilities(features[:, 0])
