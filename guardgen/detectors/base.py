"""The interface that every detector has."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import torch

from guardgen.detectors.corrections import gates, shifts
from guardgen.detectors.slots import SlotReader
from guardgen.prompts.prompt import Batch, Prompt

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Finding:
    """Scores from 0 to 1 by turn; NaN where the states were not finite."""

    scores: Mapping[int, float]
    # By turn: the tokens to blame, which most prompts never need.
    peaks: Mapping[int, Callable[[], Sequence[int]]] = field(default_factory=dict)

    @property
    def score(self) -> float:
        return max(map(self.of_turn, self.scores), default=0.0)

    def of_turn(self, turn: int) -> float:
        return 1.0 if math.isnan(score := self.scores[turn]) else score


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
    """Nothing but arrays, which are all that a bundle stores.

    A tuned one also has `correction.weight` `[C, width]`, `correction.bias` `[C]` and
    `correction.shift` `[C]`.
    """

    name: ClassVar[str]
    keeps_traces: ClassVar[bool] = False
    layers: Sequence[int]

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = dict(tensors)
        self.shift = tensors.get("correction.shift", torch.zeros(0)).numpy()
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
    def features(self, states: torch.Tensor) -> torch.Tensor:
        """`[rows, slots, layers, width]` to `[rows, features]`, on the states' device."""

    @abstractmethod
    def fitted_score(self, features: np.ndarray) -> np.ndarray:
        """`[rows]`; NaN for a row that is not finite."""

    def score(self, states: torch.Tensor) -> np.ndarray:
        features = self.features(states)
        if not len(self.shift):
            return self.fitted_score(features.numpy(force=True))
        opened = gates(self.on(states.device), self.context_states(states))
        both = torch.cat([features, opened], dim=1).numpy(force=True)  # one read of the device
        count = features.shape[1]
        scores, shift = self.fitted_score(both[:, :count]), shifts(both[:, count:], self.shift)
        return np.where(shift == 0, scores, probabilities(logit(scores) + shift))

    def context_states(self, states: torch.Tensor) -> torch.Tensor:
        """What corrections read, `[rows, width]`: the last token, somewhat past the middle."""
        return states[:, -1, int(0.6 * len(self.layers))]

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
        states = self._reader.stacked(self.layers)
        with full_precision(states.device):
            scores = self._detector.score(states).tolist()
        return list(map(finding_for_latest_turn, self._prompts, scores))


def finding_for_latest_turn(prompt: Prompt, score: float) -> Finding:
    return Finding({max(int(prompt.turns.max()), 0): score})


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """Undo a caller's autocast."""
    enabled = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if enabled else nullcontext()


def probability(logit: float) -> float:
    """The logistic function; NaN for what is not finite."""
    return 1 / (1 + math.exp(-min(max(logit, -30), 30))) if math.isfinite(logit) else math.nan


def probabilities(logits: np.ndarray) -> np.ndarray:
    return np.array([probability(logit) for logit in logits.tolist()])


def logit(scores: np.ndarray | float) -> np.ndarray:
    """A forest's vote can be exactly 0 or 1, which no finite shift would move."""
    inside = np.clip(scores, 1e-6, 1 - 1e-6, dtype=np.float64)
    return np.asarray(np.log(inside / (1 - inside)))
