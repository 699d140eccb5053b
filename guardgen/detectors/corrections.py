"""What `tune` adds to any detector: a shift of the logit, where the text is of a certain kind.

A gate is a linear function of the "context", the mean direction of the states that a score is
about. At 0 or below it changes nothing at all; from 1 up, its whole shift applies.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn
from torch.nn import functional

_NAMES = ("correction.weight", "correction.bias", "correction.shift")


def unit_scale(states: torch.Tensor) -> torch.Tensor:
    """A few tokens have states hundreds of times the usual size; only the direction is read."""
    return functional.rms_norm(states, states.shape[-1:], eps=1e-12)


def shifts(gates: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """`[..., corrections]` to `[...]`."""
    return np.asarray(gates.clip(0, 1) @ shift)


class Gates(nn.Module):
    """Contexts, `[..., width]`, to `[..., corrections]`."""

    def __init__(self, arrays: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.weight, self.bias = (
            nn.Buffer(arrays.get(name, torch.zeros(0))) for name in _NAMES[:2]
        )

    def forward(self, contexts: torch.Tensor) -> torch.Tensor:
        return functional.linear(contexts, self.weight, self.bias)


def appended(
    arrays: Mapping[str, torch.Tensor], weight: np.ndarray, bias: float, shift: float
) -> dict[str, torch.Tensor]:
    added = (torch.tensor(value, dtype=torch.float32)[None] for value in (weight, bias, shift))
    return dict(arrays) | {
        name: torch.cat([arrays[name], new]) if name in arrays else new
        for name, new in zip(_NAMES, added, strict=True)
    }
