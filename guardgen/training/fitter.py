"""The interface of a detector's fitting code."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from guardgen.detectors.base import Detector
from guardgen.hf.blocks import Blocks
from guardgen.prompts.tokens import Tokens
from guardgen.training.activations import View
from guardgen.training.dataset import Dataset

# The papers' detectors need all of the model's blocks, so they read a sample, and the same one.
FOREST_ROWS, VALIDATION_ROWS = 2400, 800


@dataclass(frozen=True)
class Setup:
    model: Any
    blocks: Blocks
    tokens: Tokens
    seed: int = 0
    paper: bool = False  # use the paper's own settings where ours differ
    progress: bool = False
    ablation: str | None = None


@dataclass(frozen=True)
class Fitted:
    detector: Detector
    notes: dict[str, Any] = field(default_factory=dict)  # recorded in the manifest
    paper_threshold: tuple[float, str] | None = None  # with the rule that gave it


class Fitter(ABC):
    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @property
    @abstractmethod
    def view(self) -> View:
        """What it reads of a prompt."""

    def needs(self, data: Dataset) -> list[Dataset]:
        """The rows that fitting and calibration will read, so that one pass can extract them."""
        return [data]

    @abstractmethod
    def fit(self, data: Dataset) -> Fitted: ...
