"""Examples as the fitting code sees them: tokenised, balanced, and with their hidden states."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from guardgen.data.examples import Example, Part, draw
from guardgen.detectors.base import Detector, Scores, SlotDetector, scores_of_latest_turn
from guardgen.detectors.slots import ALL_SLOTS
from guardgen.errors import PromptError
from guardgen.hf.blocks import context_length
from guardgen.prompts.limits import check_characters, check_length
from guardgen.prompts.prompt import Prompt
from guardgen.prompts.template import ChatFormat
from guardgen.training.activations import ActivationCache, View
from guardgen.training.balance import balancing_weights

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

    def states(self, view: View) -> Sequence[torch.Tensor]:
        return self.cache.read(view, self.prompts)

    def batches(self, view: View) -> Iterator[torch.Tensor]:
        """The states of a fixed-position view, `[rows, positions, layers, width]` at a time."""
        rows = self.states(view)
        return (torch.stack([*rows[n : n + _BATCH]]) for n in range(0, len(rows), _BATCH))

    def findings(self, detector: Detector, view: View) -> list[Scores]:
        """The detector's own scoring code, run on the cached states."""
        if isinstance(detector, SlotDetector):
            scores = np.concatenate(list(map(detector.score, self.slot_batches(detector, view))))
            return list(map(scores_of_latest_turn, self.prompts, scores.tolist()))
        findings = []
        for prompt, states in zip(self.prompts, self.states(view), strict=True):
            by_layer = [states[:, view.layers.index(layer)] for layer in detector.layers]
            findings += detector.scores([prompt], detector.encode(by_layer))
        return findings

    def scores(self, detector: Detector, view: View) -> np.ndarray:
        return np.array([scores.worst for scores in self.findings(detector, view)])

    def slot_batches(self, detector: SlotDetector, view: View) -> Iterator[torch.Tensor]:
        """Just the positions and layers that `detector` takes."""
        layers = [view.layers.index(layer) for layer in detector.layers]
        slots = list(detector.slots) if view.positions == "slots" else [0]
        if (len(slots), len(layers)) == (len(ALL_SLOTS), len(view.layers)):
            return self.batches(view)
        return (batch[:, slots][:, :, layers] for batch in self.batches(view))


def view_for(detector: Detector, depth: int) -> View:
    """The view that training reads for this kind of detector, so that their cache is shared."""
    if not isinstance(detector, SlotDetector):
        return View("tokens", tuple(detector.layers))
    return View("slots" if len(detector.slots) > 1 else "last", tuple(range(depth)))


def tokenised(
    examples: Sequence[Example], chat_format: ChatFormat, model: Any, cache: ActivationCache
) -> Dataset:
    """A user's own rows. One that is too long is an error, which names its file and row."""
    prompts, limit = [], context_length(model)
    try:
        for index, e in enumerate(examples):
            check_characters(limit, e.messages, index)
            prompts.append(chat_format.from_messages(e.messages, trust_system=e.trust_system))
            check_length(limit, prompts[-1], index)
    except PromptError as error:
        raise error.at(examples[error.index].place) from None
    return Dataset(examples, prompts, cache)
