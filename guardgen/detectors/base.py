"""The interface that every detector has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import torch

from guardgen.capture.prompt import Batch
from guardgen.detectors.slots import SlotReader

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Finding:
    """Scores from 0 to 1 by turn; NaN where the states were not finite."""

    scores: Mapping[int, float]
    peaks: Mapping[int, Sequence[int]] = field(default_factory=dict)  # by turn: the tokens to blame

    @property
    def score(self) -> float:
        return float(np.nan_to_num(list(self.scores.values()), nan=1).max(initial=0))


class Reading(ABC):
    """A detector's state over one batch. It is a `Reader` that ends in findings."""

    layers: Sequence[int]
    first_column: int  # states before this column are not needed

    @abstractmethod
    def fold(self, layer: int, states: torch.Tensor, start: int) -> None: ...

    @abstractmethod
    def findings(self) -> list[Finding]: ...

    def trace(self) -> torch.Tensor | None:
        """`[rows, columns, ...]`: what `replay` needs in place of the states folded so far."""
        return None

    def replay(self, trace: torch.Tensor) -> None:
        raise NotImplementedError


class Detector(ABC):
    """Nothing but arrays, which are all that a bundle stores."""

    name: ClassVar[str]
    keeps_traces: ClassVar[bool] = False
    layers: Sequence[int]

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = dict(tensors)
        self._by_device: dict[torch.device, Tensors] = {}

    @abstractmethod
    def begin(self, batch: Batch, *, traced: bool = False) -> Reading: ...

    def on(self, device: torch.device) -> Tensors:
        """The working arrays on the device of an activation, which need not be the model's."""
        if device not in self._by_device:
            self._by_device[device] = {name: t.to(device) for name, t in self._working().items()}
        return self._by_device[device]

    def _working(self) -> Tensors:
        return self.tensors


class SlotDetector(Detector):
    """A detector that scores fixed positions of the latest turn."""

    slots: Sequence[int]

    @abstractmethod
    def score(self, states: torch.Tensor) -> np.ndarray:
        """`[rows, slots, layers, width]` to `[rows]`; NaN for a row that is not finite."""

    def begin(self, batch: Batch, *, traced: bool = False) -> Reading:
        return _SlotReading(self, batch)


class _SlotReading(Reading):
    def __init__(self, detector: SlotDetector, batch: Batch) -> None:
        self._detector = detector
        self._prompts = batch.prompts
        self._reader = SlotReader(batch, detector.layers, detector.slots)
        self.layers = detector.layers
        self.first_column = self._reader.first_column

    def fold(self, layer: int, states: torch.Tensor, start: int) -> None:
        self._reader.fold(layer, states, start)

    def findings(self) -> list[Finding]:
        device = self._reader.states[self.layers[-1]].device
        states = torch.stack([self._reader.states[n].to(device) for n in self.layers], dim=2)
        with torch.autocast(device.type, enabled=False):
            scores = self._detector.score(states).tolist()
        latest = (max(int(prompt.turns.max()), 0) for prompt in self._prompts)
        return [Finding({turn: score}) for turn, score in zip(latest, scores, strict=True)]


def probability(logits: np.ndarray) -> np.ndarray:
    """The logistic function in double precision; NaN for what is not finite."""
    finite = np.where(np.isfinite(logits), logits, np.nan).astype(np.float64)
    return np.asarray(1 / (1 + np.exp(-finite.clip(-30, 30))))
