"""The interface of a detector's fitting code."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import add
from typing import Any, ClassVar

import torch

from guardgen.detectors.base import Detector
from guardgen.hf.blocks import Blocks
from guardgen.prompts.prompt import Prompt
from guardgen.prompts.tokens import Tokens
from guardgen.training.activations import View
from guardgen.training.dataset import Dataset

# The papers' detectors need all of the model's blocks, so they read a sample, and the same one.
FOREST_ROWS, VALIDATION_ROWS, HELD_OUT_ROWS = 2400, 800, 4000


@dataclass(frozen=True)
class Setup:
    model: Any
    blocks: Blocks
    tokens: Tokens
    sample: Sequence[Prompt] = ()  # of the prompts, from which to learn a compression
    seed: int = 0
    paper: bool = False  # use the paper's own settings where ours differ
    progress: bool = False
    ablation: str | None = None


@dataclass(frozen=True)
class Fitted:
    detector: Detector
    notes: dict[str, Any] = field(default_factory=dict)  # recorded in the manifest
    paper_threshold: tuple[float, str] | None = None  # with the rule that gave it
    # Where the view is compressed: the same detector for its codes, and their last layer's basis.
    on_codes: Detector | None = None
    basis: dict[str, torch.Tensor] = field(default_factory=dict)


class Fitter(ABC):
    judges_replies: ClassVar[bool] = False

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @property
    @abstractmethod
    def view(self) -> View:
        """What it reads of a prompt."""

    def examples(self, data: Dataset) -> Dataset:
        """Those that it can learn from. The other methods are given only these."""
        return data.where(lambda example: example.output == "harm")

    @abstractmethod
    def parts(self, data: Dataset) -> Sequence[Dataset]:
        """The rows that fitting will read, so that one pass can extract them."""

    def held_out(self, data: Dataset) -> Dataset:
        """The rows that set the thresholds."""
        return data.part("calibration").sample(HELD_OUT_ROWS)

    def read(self, data: Dataset) -> Dataset:
        """All that it needs the states of."""
        return reduce(add, [*self.parts(data), data.part("reference")], self.held_out(data))

    @abstractmethod
    def fit(self, data: Dataset) -> Fitted: ...
