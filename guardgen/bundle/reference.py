"""A bundle's reference set: what lets `tune` see the side effects of a correction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from guardgen.detectors.base import probabilities

_STEP = 0.4  # standard deviations; sixteen levels then span about three on either side


@dataclass(frozen=True)
class ReferenceSet:
    """A few stretches of each of a sample of prompts. It holds no text, but coarse states."""

    unsafe: torch.Tensor  # [rows]
    held_out: torch.Tensor  # [rows]
    row: torch.Tensor  # [stretches], ascending
    logit: torch.Tensor  # [stretches, outputs]; before format 4, [stretches]
    codes: torch.Tensor  # [stretches, size / 2]: the contexts, at four bits a value
    mean: torch.Tensor  # [size]
    deviation: torch.Tensor  # [size]
    # If the contexts are principal components, and not of the model's own width:
    origin: torch.Tensor | None = None  # [width]
    basis: torch.Tensor | None = None  # [width, size]

    @property
    def logits(self) -> np.ndarray:
        return self.logit.numpy().reshape(len(self.row), -1)

    def held_out_scores(
        self, outputs: Sequence[int] | slice = slice(None)
    ) -> tuple[np.ndarray, np.ndarray]:
        """The highest among `outputs`: of the safe rows, and of the unsafe rows of those kinds."""
        worst = worst_by_row(self.row.numpy(), self.logits)
        own, held_out, unsafe = worst[:, outputs].max(1), self.held_out.numpy(), self.unsafe.numpy()
        scores = probabilities(own)
        return scores[held_out & ~unsafe], scores[held_out & unsafe & (own == worst.max(1))]

    def with_logits(self, logits: np.ndarray) -> "ReferenceSet":
        shape = self.logit.shape if logits.size == self.logit.numel() else logits.shape
        return replace(self, logit=torch.from_numpy(logits).float().reshape(shape))

    def with_unsafe(
        self, row: np.ndarray, logits: np.ndarray, contexts: np.ndarray
    ) -> "ReferenceSet":
        """With more held-out rows, numbered from 0. Their `contexts` are standardised."""
        yes = np.ones(row.max() + 1, bool)
        added = {"unsafe": yes, "held_out": yes, "row": row + len(self.unsafe), "logit": logits}
        joined = {
            name: torch.cat([old := getattr(self, name), torch.from_numpy(new).to(old.dtype)])
            for name, new in (added | {"codes": _codes(contexts)}).items()
        }
        return replace(self, **joined)

    def standardised(self, contexts: np.ndarray) -> np.ndarray:
        """From `[stretches, width]`."""
        if self.origin is not None and self.basis is not None:
            contexts = (contexts - self.origin.numpy()) @ self.basis.float().numpy()
        return np.asarray((contexts - self.mean.numpy()) / self.deviation.numpy())

    def on_states(self, weight: np.ndarray, bias: float) -> tuple[np.ndarray, float]:
        """A linear function of standardised contexts, as one of `[width]`."""
        weight = weight / self.deviation.numpy()
        bias -= float(weight @ self.mean.numpy())
        if self.origin is None or self.basis is None:
            return weight, bias
        weight = self.basis.float().numpy() @ weight
        return weight, bias - float(weight @ self.origin.numpy())

    def contexts(self) -> np.ndarray:
        """`[stretches, size]`, standardised."""
        codes = self.codes.numpy()
        levels = np.concatenate([codes >> 4, codes & 15], axis=1)[:, : len(self.mean)]
        return np.asarray((levels.astype(np.float32) - 7.5) * _STEP)


def worst_by_row(row: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """From `[stretches, ...]` to `[rows, ...]`."""
    worst = np.full((row.max(initial=-1) + 1, *logits.shape[1:]), -np.inf)
    np.maximum.at(worst, row, logits)
    return worst


def packed(contexts: np.ndarray) -> dict[str, torch.Tensor]:
    """The `codes`, `mean` and `deviation` of `[stretches, size]`."""
    mean, deviation = contexts.mean(0), contexts.std(0).clip(1e-3)
    arrays = {"codes": _codes((contexts - mean) / deviation), "mean": mean, "deviation": deviation}
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _codes(standardised: np.ndarray) -> np.ndarray:
    levels = np.rint(standardised / _STEP + 7.5).clip(0, 15).astype(np.uint8)
    high, low = np.hsplit(np.pad(levels, ((0, 0), (0, levels.shape[1] % 2))), 2)
    return np.asarray(high << 4 | low)
