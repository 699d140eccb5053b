"""The interface that every detector has."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

from guardgen.detectors.corrections import gates, shifts
from guardgen.detectors.slots import slot_positions
from guardgen.prompts.prompt import TRUSTED, Ints, Prompt

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Scores:
    """One prompt's. For each scanned turn, a number from 0 to 1 for each of a detector's outputs.

    A score is NaN where the states were not finite.
    """

    by_turn: Mapping[int, Sequence[float]]
    # The tokens to blame in a turn, which most prompts never need.
    peaks: Callable[[int], Sequence[int]] = lambda turn: ()

    @property
    def worst(self) -> float:
        return max(map(self.of_turn, self.by_turn), default=0.0)

    def of_turn(self, turn: int) -> float:
        return max(1.0 if math.isnan(score) else score for score in self.by_turn[turn])


class Detector(ABC):
    """Nothing but arrays, which are all that a bundle stores.

    A tuned one also has `correction.weight` `[C, width]`, `correction.bias` `[C]` and
    `correction.shift` `[C]`.
    """

    name: ClassVar[str]
    reads_every_token: ClassVar[bool] = False  # then a cache can keep its features
    outputs: Sequence[str] = ("unsafe",)
    layers: Sequence[int]

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = dict(tensors)
        self.shift = tensors.get("correction.shift", torch.zeros(0)).numpy()
        self._by_device: dict[torch.device, Tensors] = {}

    @abstractmethod
    def positions(self, prompt: Prompt) -> Ints:
        """The tokens whose states it reads, ascending. The prompt's last token is among them."""

    @abstractmethod
    def encode(self, states: Sequence[torch.Tensor]) -> torch.Tensor:
        """One `[tokens, width]` a layer, to each token's features, on the last layer's device."""

    @abstractmethod
    def scores(self, prompts: Sequence[Prompt], features: torch.Tensor) -> list[Scores]:
        """From the features of one prompt after another, with one read of the device."""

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

    def positions(self, prompt: Prompt) -> Ints:
        return np.array(sorted(set(self._slot_positions(prompt))))

    def encode(self, states: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.stack([layer.to(states[-1].device) for layer in states], dim=1)

    def scores(self, prompts: Sequence[Prompt], features: torch.Tensor) -> list[Scores]:
        index: list[int] = []
        start = 0
        for at in map(self._slot_positions, prompts):  # in a short prompt, slots share a token
            read = sorted(set(at))
            index += [start + read.index(position) for position in at]
            start += len(read)
        if index != list(range(start)):
            features = features[torch.tensor(index).to(features.device, non_blocking=True)]
        with full_precision(features.device):
            scores = self.score(features.unflatten(0, (len(prompts), -1))).tolist()
        return list(map(scores_of_latest_turn, prompts, scores))

    def _slot_positions(self, prompt: Prompt) -> list[int]:
        positions = slot_positions(prompt)
        return [positions[slot] for slot in self.slots]


def scores_of_latest_turn(prompt: Prompt, score: float) -> Scores:
    scanned = prompt.turns[prompt.turns != TRUSTED]
    return Scores({int(scanned.max()): (score,)} if len(scanned) else {})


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
