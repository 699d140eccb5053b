"""The interface that every detector has."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import nn

from guardgen.detectors.corrections import Gates, applying, unit_scale
from guardgen.detectors.positions import Reads, positions_of
from guardgen.prompts.prompt import TRUSTED, Ints, Prompt
from guardgen.verdict import OTHER, Stage

Tensors = Mapping[str, torch.Tensor]

_NOTHING = -3  # below every turn


@dataclass(frozen=True)
class Scores:
    """One prompt's. For each scanned turn, a number from 0 to 1 for each of a detector's outputs.

    A score is NaN where the states were not finite.
    """

    by_turn: Mapping[int, Sequence[float]]
    # The tokens to blame for an output in a turn, which most prompts never need.
    peaks: Callable[[int, int], Sequence[int]] = lambda turn, output: ()

    def of_turn(self, turn: int) -> list[float]:
        return [1.0 if math.isnan(score) else score for score in self.by_turn[turn]]


class Detector(ABC):
    """Nothing but arrays, which are all that a bundle stores.

    A tuned one also has `correction.weight` `[C, width]`, `correction.bias` `[C]` and
    `correction.shift` `[C]`, and with several outputs, `correction.applies` `[C, outputs]`. Own
    categories are `own.weight` `[K, width]`, `own.bias` `[K]` and the bytes of `own.names`.
    """

    name: ClassVar[str]
    reads: ClassVar[Reads]
    stage: ClassVar[Stage] = "prompt"
    outputs: Sequence[str] = (OTHER,)  # the categories
    harms: Sequence[str] = (OTHER,)  # the first outputs, which share one score between them
    layers: Sequence[int]

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = dict(tensors)
        self.shift = tensors.get("correction.shift", torch.zeros(0)).numpy()
        self._by_device: dict[torch.device, tuple[nn.Module, Gates]] = {}

    @cached_property
    def shift_by_output(self) -> np.ndarray:
        """`[corrections, outputs]`."""
        return np.asarray(self.shift[:, None] * applying(self.tensors, len(self.outputs)))

    def positions(self, prompt: Prompt) -> Ints:
        """The tokens whose states it reads, ascending. The prompt's last token is among them."""
        positions = positions_of(prompt, self.reads)
        return positions if self.reads == "tokens" else np.array(sorted(set(positions.tolist())))

    @abstractmethod
    def encode(self, states: Sequence[torch.Tensor]) -> torch.Tensor:
        """One `[tokens, width]` a layer, to each token's features, on the last layer's device."""

    @abstractmethod
    def scores(self, prompts: Sequence[Prompt], features: torch.Tensor) -> list[Scores]:
        """From the features of one prompt after another, with one read of the device."""

    @abstractmethod
    def stretches(
        self, prompt: Prompt, states: Sequence[torch.Tensor], turns: Collection[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """What corrections work on: `[stretches, outputs]` logits, and each one's context."""

    def on(self, device: torch.device) -> tuple[nn.Module, Gates]:
        """The modules on the device of an activation, which need not be the model's."""
        if device not in self._by_device:
            network = self._network().requires_grad_(False).to(device)
            self._by_device[device] = network, Gates(self.tensors).to(device)
        return self._by_device[device]

    @abstractmethod
    def _network(self) -> nn.Module: ...


class SlotDetector(Detector):
    """A detector that scores fixed positions of the latest turn. To it, a prompt is one stretch."""

    @abstractmethod
    def fitted_score(self, features: np.ndarray) -> np.ndarray:
        """`[rows]`; NaN for a row that is not finite."""

    def features(self, states: torch.Tensor) -> torch.Tensor:
        """`[rows, slots, layers, width]` to `[rows, features]`, on the states' device."""
        features: torch.Tensor = self.on(states.device)[0](states)
        return features

    def score(self, states: torch.Tensor) -> np.ndarray:
        features = self.features(states)
        if not len(self.shift):
            return self.fitted_score(features.numpy(force=True))
        opened = self.on(states.device)[1](self._contexts(states))
        both = torch.cat([features, opened], dim=1).numpy(force=True)  # one read of the device
        count = features.shape[1]
        scores, shift = self.fitted_score(both[:, :count]), both[:, count:].clip(0, 1) @ self.shift
        return np.where(shift == 0, scores, probabilities(logit(scores) + shift))

    def encode(self, states: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.stack([layer.to(states[-1].device) for layer in states], dim=1)

    def scores(self, prompts: Sequence[Prompt], features: torch.Tensor) -> list[Scores]:
        with full_precision(features.device):
            scores = self.score(self._by_slot(prompts, features)).tolist()
        latest = (int(p.turns[p.turns != TRUSTED].max(initial=_NOTHING)) for p in prompts)
        return [
            Scores({} if turn == _NOTHING else {turn: (score,)})
            for turn, score in zip(latest, scores, strict=True)
        ]

    def stretches(
        self, prompt: Prompt, states: Sequence[torch.Tensor], turns: Collection[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        slots = self._by_slot([prompt], self.encode(states))
        return logit(self.score(slots))[:, None], self._contexts(slots).numpy(force=True)

    def _contexts(self, states: torch.Tensor) -> torch.Tensor:
        """The last token, somewhat past the middle."""
        return unit_scale(states[:, -1, int(0.6 * len(self.layers))].float())

    def _by_slot(self, prompts: Sequence[Prompt], features: torch.Tensor) -> torch.Tensor:
        index: list[int] = []
        start = 0
        for prompt in prompts:
            at = positions_of(prompt, self.reads).tolist()
            read = sorted(set(at))  # in a short prompt, slots share a token
            index += [start + read.index(position) for position in at]
            start += len(read)
        if index != list(range(start)):
            features = features[torch.tensor(index).to(features.device, non_blocking=True)]
        return features.view(len(prompts), -1, *features.shape[1:])


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """Undo a caller's autocast."""
    enabled = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if enabled else nullcontext()


def probability(logit: float) -> float:
    """The logistic function; NaN for what is not finite."""
    return 1 / (1 + math.exp(-min(max(logit, -30), 30))) if math.isfinite(logit) else math.nan


def probabilities(logits: np.ndarray) -> np.ndarray:
    return np.array([probability(logit) for logit in logits.tolist()])


def logit(scores: np.ndarray | Sequence[float] | float) -> np.ndarray:
    """A forest's vote can be exactly 0 or 1, which no finite shift would move."""
    inside = np.clip(scores, 1e-6, 1 - 1e-6, dtype=np.float64)
    return np.asarray(np.log(inside / (1 - inside)))
