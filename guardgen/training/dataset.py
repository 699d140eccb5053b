"""Examples as the fitting code sees them: tokenised, balanced, and with their hidden states."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from guardgen.capture.prompt import Batch, Prompt
from guardgen.detectors.base import Detector, SlotDetector
from guardgen.training.activations import ActivationCache, View
from guardgen.training.balance import balancing_weights
from guardgen.training.examples import Example, Part, draw

_BATCH = 128


@dataclass(frozen=True)
class Dataset:
    examples: Sequence[Example]
    prompts: Sequence[Prompt]
    cache: ActivationCache

    def __len__(self) -> int:
        return len(self.examples)

    def __add__(self, other: "Dataset") -> "Dataset":
        return Dataset(
            [*self.examples, *other.examples], [*self.prompts, *other.prompts], self.cache
        )

    @cached_property
    def labels(self) -> NDArray[np.bool_]:
        return np.array([example.decisive.row.unsafe for example in self.examples], dtype=bool)

    @cached_property
    def weights(self) -> np.ndarray:
        return balancing_weights([(e.decisive.row, e.variant) for e in self.examples])

    def part(self, *parts: Part) -> "Dataset":
        return self.select([n for n, example in enumerate(self.examples) if example.part in parts])

    def sample(self, size: int) -> "Dataset":
        """At most `size` examples, half of them unsafe if there are enough."""
        order = sorted(range(len(self)), key=lambda n: draw(self.examples[n].messages))
        unsafe = [n for n in order if self.labels[n]][: size // 2]
        safe = [n for n in order if not self.labels[n]][: size - len(unsafe)]
        return self.select(sorted(unsafe + safe))

    def select(self, rows: Sequence[int] | NDArray[np.int64]) -> "Dataset":
        return Dataset(
            [self.examples[n] for n in rows], [self.prompts[n] for n in rows], self.cache
        )

    def states(self, view: View) -> list[torch.Tensor]:
        return self.cache.read(view, self.prompts)

    def batches(self, view: View) -> Iterator[torch.Tensor]:
        """The states of a fixed-position view, `[rows, positions, layers, width]` at a time."""
        rows = self.states(view)
        return (torch.stack(rows[n : n + _BATCH]) for n in range(0, len(rows), _BATCH))

    def scores(self, detector: Detector, view: View) -> np.ndarray:
        """The detector's own scoring code, run on the cached states."""
        picked = [view.layers.index(layer) for layer in detector.layers]
        if isinstance(detector, SlotDetector):
            slots = list(detector.slots) if view.positions == "slots" else [0]
            scores = [detector.score(batch[:, slots][:, :, picked]) for batch in self.batches(view)]
            return np.asarray(np.nan_to_num(np.concatenate(scores), nan=1))
        findings = []
        for prompt, states in zip(self.prompts, self.states(view), strict=True):
            reading = detector.begin(Batch.right_padded([prompt]))
            for layer, index in zip(detector.layers, picked, strict=True):
                reading.fold(layer, states[None, :, index], prompt.preamble)
            findings += reading.findings()
        return np.array([finding.score for finding in findings])
