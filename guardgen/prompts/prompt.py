"""Prompts as tokens, and the interface through which their hidden states are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

Ints = NDArray[np.int64]

TRUSTED = -1
NO_ID = -1
TAIL = 5  # a prompt's last tokens can be read even where they are the template's


@dataclass(frozen=True)
class Prompt:
    """One prompt, without padding."""

    ids: Ints  # [tokens]; NO_ID where only embeddings were given
    turns: Ints  # [tokens]: the message that each token is scanned under, or TRUSTED
    # Known where the prompt was rendered from messages:
    contents: tuple[str, ...] | None = None
    offsets: NDArray[np.int32] | None = None  # [tokens, 2]: characters in the token's message

    @classmethod
    def of_embeddings(cls, length: int) -> "Prompt":
        """Without ids nothing can be recognised as trusted, so all of it is one scanned turn."""
        return cls(np.full(length, NO_ID), np.zeros(length, dtype=np.int64))

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def preamble(self) -> int:
        """How many leading tokens no detector reads: trusted, and not among the last few."""
        scanned = (self.turns != TRUSTED).nonzero()[0]
        return max(0, min(len(self) - TAIL, int(scanned[0]) if len(scanned) else len(self)))


class Run(NamedTuple):
    """Tokens of one turn that lie side by side in a batch."""

    turn: int
    tokens: range
    column: int  # of the first


@dataclass(frozen=True)
class Batch:
    """Prompts laid out in the columns of a padded tensor."""

    prompts: Sequence[Prompt]
    columns: Sequence[Ints]  # for each prompt, the column of each of its tokens
    width: int

    def runs(self, row: int) -> list[Run]:
        """The scanned tokens of a prompt, cut wherever the turn changes or a column is skipped."""
        turns, columns = self.prompts[row].turns, self.columns[row]
        cuts = turns[1:] != turns[:-1]
        if columns[-1] - columns[0] >= len(columns):
            cuts |= np.diff(columns) > 1
        edges = [0, *(cut + 1 for cut in cuts.nonzero()[0].tolist()), len(turns)]
        runs = (Run(int(turns[a]), range(a, b), int(columns[a])) for a, b in pairwise(edges))
        return [run for run in runs if run.turn != TRUSTED]

    @classmethod
    def right_padded(cls, prompts: Sequence[Prompt]) -> "Batch":
        columns = [np.arange(len(prompt)) for prompt in prompts]
        return cls(prompts, columns, max(map(len, prompts)))


def left_padded(prompts: Sequence[Prompt], device: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids and attention mask for `generate`."""
    rows = [torch.from_numpy(prompt.ids) for prompt in prompts]
    ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left").to(device)
    return ids.clamp(min=0), (ids >= 0).long()


class Reader(Protocol):
    """Takes in the hidden states of one batch as they pass."""

    @property
    def layers(self) -> Sequence[int]:
        """The blocks whose outputs it reads, ascending."""

    def fold(self, layer: int, states: torch.Tensor, start: int) -> None:
        """Take `states`, `[rows, tokens, width]`, whose first token is in column `start`."""
