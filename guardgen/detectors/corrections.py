"""What users add to a detector: the corrections of `tune`, and categories of their own.

Both are linear functions of the "context", the mean direction of the states that a score is
about. For an own category, that function is its logit. For a correction it is a gate: at 0 or
below it changes nothing at all, and from 1 up its whole shift applies.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn
from torch.nn import functional

Arrays = Mapping[str, torch.Tensor]

_KINDS = ("correction", "own")


def unit_scale(states: torch.Tensor) -> torch.Tensor:
    """A few tokens have states hundreds of times the usual size; only the direction is read."""
    return functional.rms_norm(states, states.shape[-1:], eps=1e-12)


class Gates(nn.Module):
    """Contexts, `[..., width]`, to `[..., corrections + own categories]`."""

    def __init__(self, arrays: Arrays) -> None:
        super().__init__()
        self.weight, self.bias = (
            nn.Buffer(torch.cat([arrays.get(f"{kind}.{part}", torch.zeros(0)) for kind in _KINDS]))
            for part in ("weight", "bias")
        )

    def forward(self, contexts: torch.Tensor) -> torch.Tensor:
        return functional.linear(contexts, self.weight, self.bias)


def own_names(arrays: Arrays) -> list[str]:
    return bytes(arrays["own.names"].tolist()).decode().split() if "own.names" in arrays else []


def with_correction(
    arrays: Arrays, weight: np.ndarray, bias: float, shift: float, outputs: np.ndarray
) -> dict[str, torch.Tensor]:
    """`outputs` says which of the detector's it applies to."""
    earlier = applying(arrays, len(outputs))
    applies = torch.from_numpy(np.concatenate([earlier, outputs[None]]))
    added = _appended(arrays, "correction", weight=weight, bias=bias, shift=shift)
    return added | ({"correction.applies": applies} if len(outputs) > 1 else {})


def with_category(
    arrays: Arrays, name: str, weight: np.ndarray, bias: float, outputs: int
) -> dict[str, torch.Tensor]:
    """`outputs` is how many the detector has so far. No earlier correction applies to this one."""
    names = torch.tensor(list(" ".join([*own_names(arrays), name]).encode()), dtype=torch.uint8)
    applies = torch.from_numpy(np.pad(applying(arrays, outputs), ((0, 0), (0, 1))))
    added = _appended(arrays, "own", weight=weight, bias=bias) | {"own.names": names}
    return added | ({"correction.applies": applies} if len(applies) else {})


def applying(arrays: Arrays, outputs: int) -> np.ndarray:
    """`[corrections, outputs]`."""
    if "correction.applies" in arrays:
        return arrays["correction.applies"].numpy()
    return np.ones((len(arrays.get("correction.shift", ())), outputs), dtype=bool)


def _appended(arrays: Arrays, kind: str, **parts: np.ndarray | float) -> dict[str, torch.Tensor]:
    rows = {
        f"{kind}.{n}": torch.tensor(part, dtype=torch.float32)[None] for n, part in parts.items()
    }
    return dict(arrays) | {
        name: torch.cat([arrays[name], row]) if name in arrays else row
        for name, row in rows.items()
    }
