"""Examples as the fitting code sees them: tokenised, balanced, and with their hidden states."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from guardgen.data.examples import Example, Part, draw
from guardgen.detectors.base import Detector
from guardgen.errors import naming_rows
from guardgen.guard.policy import Policy
from guardgen.guard.session import Session, Source
from guardgen.prompts.limits import check_characters, check_length
from guardgen.prompts.prompt import Prompt
from guardgen.prompts.template import ChatFormat
from guardgen.runtime.progress import console
from guardgen.training.activations import ActivationCache, View
from guardgen.training.balance import balancing_weights

_BATCH = 128


@dataclass(frozen=True)
class Dataset:
    examples: Sequence[Example]
    readings: Sequence[Sequence[Prompt]]  # all that `score` reads of each; mostly one prompt
    chat_format: ChatFormat
    cache: ActivationCache

    def __len__(self) -> int:
        return len(self.examples)

    def __add__(self, other: "Dataset") -> "Dataset":
        examples, readings = [*self.examples, *other.examples], [*self.readings, *other.readings]
        return replace(self, examples=examples, readings=readings)

    @cached_property
    def prompts(self) -> list[Prompt]:
        """Each example as it was given. Fitting reads only these."""
        return [prompts[0] for prompts in self.readings]

    @cached_property
    def labels(self) -> NDArray[np.bool_]:
        return np.array([example.decisive.row.unsafe for example in self.examples], dtype=bool)

    @cached_property
    def weights(self) -> np.ndarray:
        return balancing_weights([(e.decisive.row, e.variant) for e in self.examples])

    def part(self, *parts: Part) -> "Dataset":
        return self.where(lambda example: example.part in parts)

    def where(self, keep: Callable[[Example], bool]) -> "Dataset":
        return self.select([n for n, example in enumerate(self.examples) if keep(example)])

    def sample(self, size: int) -> "Dataset":
        """At most `size` examples, half of them unsafe if there are enough."""
        order = sorted(range(len(self)), key=lambda n: draw(self.examples[n].messages))
        unsafe = [n for n in order if self.labels[n]][: size // 2]
        safe = [n for n in order if not self.labels[n]][: size - len(unsafe)]
        return self.select(sorted(unsafe + safe))

    def select(self, rows: Sequence[int] | NDArray[np.intp]) -> "Dataset":
        examples, readings = [self.examples[n] for n in rows], [self.readings[n] for n in rows]
        return replace(self, examples=examples, readings=readings)

    def states(self, view: View) -> Sequence[torch.Tensor]:
        return self.cache.read(view, self.prompts)

    def batches(self, view: View) -> Iterator[torch.Tensor]:
        """The states of a fixed-position view, `[rows, positions, layers, width]` at a time."""
        rows = self.states(view)
        return (torch.stack([*rows[n : n + _BATCH]]) for n in range(0, len(rows), _BATCH))

    def scores(self, detector: Detector, view: View) -> np.ndarray:
        """Each example's highest."""
        return np.asarray(self.scores_by_output(detector, view).max(1))

    def scores_by_output(self, detector: Detector, view: View) -> np.ndarray:
        """The guard's own scoring code, run on the cached states."""
        policy = Policy.scores_only(detector.outputs)
        sessions = [
            Session(detector, policy, self.chat_format, readings, Source(), answers=False)
            for readings in self.readings
        ]
        self.cache.feed(view, sessions)
        scores = [list(session.verdict.scores.values()) for session in sessions]
        return np.array(scores).reshape(-1, len(detector.outputs))


def tokenised(
    examples: Sequence[Example], chat_format: ChatFormat, cache: ActivationCache
) -> Dataset:
    """A user's own rows. One that is too long is an error, which names its file and row."""
    readings = []
    with naming_rows(examples):
        for index, example in enumerate(examples):
            check_characters(cache.limit, example.messages, index)
            readings.append(readings_of(example, chat_format))
            for prompt in readings[-1]:
                check_length(cache.limit, prompt, index)
    return Dataset(examples, readings, chat_format, cache)


def within_context(like: Dataset, public: Sequence[Example]) -> Dataset:
    readings = [readings_of(example, like.chat_format) for example in public]
    fitting = [n for n, own in enumerate(readings) if max(map(len, own)) <= like.cache.limit]
    if beyond := len(public) - len(fitting):
        console.print(f"{beyond} examples are longer than the model's context, and are not used.")
    return replace(like, examples=public, readings=readings).select(fitting)


def readings_of(example: Example, chat_format: ChatFormat) -> list[Prompt]:
    if example.output == "reply":
        return [chat_format.for_reply(example.messages, options=example.options)]
    return chat_format.for_scoring(
        example.messages, trust_system=example.trust_system, options=example.options
    )
