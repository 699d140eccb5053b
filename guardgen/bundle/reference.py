"""A bundle's reference set: what lets `tune` see the side effects of a correction."""

from dataclasses import dataclass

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
    logit: torch.Tensor  # [stretches]
    codes: torch.Tensor  # [stretches, size / 2]: the contexts, at four bits a value
    mean: torch.Tensor  # [size]
    deviation: torch.Tensor  # [size]
    # If the contexts are principal components, and not of the model's own width:
    origin: torch.Tensor | None = None  # [width]
    basis: torch.Tensor | None = None  # [width, size]

    def held_out_scores(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the safe rows, and of the unsafe ones."""
        worst = np.full(len(self.unsafe), -np.inf)
        np.maximum.at(worst, self.row.numpy(), self.logit.numpy())
        scores, held_out, unsafe = probabilities(worst), self.held_out.numpy(), self.unsafe.numpy()
        return scores[held_out & ~unsafe], scores[held_out & unsafe]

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


def packed(contexts: np.ndarray) -> dict[str, torch.Tensor]:
    """The `codes`, `mean` and `deviation` of `[stretches, size]`."""
    mean, deviation = contexts.mean(0), contexts.std(0).clip(1e-3)
    levels = np.rint((contexts - mean) / (deviation * _STEP) + 7.5).clip(0, 15).astype(np.uint8)
    high, low = np.hsplit(np.pad(levels, ((0, 0), (0, len(mean) % 2))), 2)
    arrays = {"codes": high << 4 | low, "mean": mean, "deviation": deviation}
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
