"""Prompts as tokens, and the interface through which their hidden states are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

Ints = NDArray[np.int64]

TRUSTED = -1
OPTIONS = -2  # the turn of what the template options hold: tools, documents and the like
NO_ID = -1
_OVERLAP = 128  # tokens: a request that one window cuts is whole in the next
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

    @property
    def closing(self) -> int:
        """Where the template's last run of tokens starts: a reply goes on from there."""
        trusted = self.turns == TRUSTED
        starts = np.flatnonzero(trusted[1:] & ~trusted[:-1])
        return int(starts[-1]) + 1 if len(starts) else 0

    def windows(self, limit: int) -> list["Prompt"]:
        """Overlapping parts of at most `limit` tokens, each between the template's own ends."""
        scanned = np.flatnonzero(self.turns != TRUSTED)
        if len(self) <= limit or not len(scanned):
            return [self if len(self) <= limit else self._at(np.arange(limit))]
        first, end = int(scanned[0]), int(scanned[-1]) + 1
        opening = np.arange(first)
        opening = np.delete(opening, np.s_[limit // 8 : max(limit // 8, first - limit // 8)])
        closing = np.arange(end, len(self))[-(limit // 8) :]
        size = limit - len(opening) - len(closing)
        overlap = min(_OVERLAP, size // 2)
        starts = range(first, max(first + 1, end - overlap), size - overlap)
        return [self._at(np.r_[opening, at : min(at + size, end), closing]) for at in starts]

    def with_reply(
        self, ids: Ints, turn: int, text: str = "", offsets: Ints | None = None
    ) -> "Prompt":
        """Followed by a reply, which alone is scanned. `offsets` are its tokens' within `text`."""
        turns = np.r_[np.full(len(self), TRUSTED), np.full(len(ids), turn)]
        if offsets is None:
            return Prompt(np.r_[self.ids, ids], turns)
        within = np.r_[np.zeros((len(self), 2), np.int32), offsets.astype(np.int32)]
        return Prompt(np.r_[self.ids, ids], turns, ("",) * turn + (text,), within)

    def _at(self, tokens: Ints) -> "Prompt":
        offsets = None if self.offsets is None else self.offsets[tokens]
        return Prompt(self.ids[tokens], self.turns[tokens], self.contents, offsets)


def left_padded(prompts: Sequence[Ints], device: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids and attention mask for `generate`."""
    rows = list(map(torch.from_numpy, prompts))
    ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left").to(device)
    return ids.clamp(min=0), (ids >= 0).long()


class Reader(Protocol):
    """Takes in the hidden states of one batch as they pass."""

    @property
    def layers(self) -> Sequence[int]:
        """The blocks whose outputs it reads, ascending."""

    def fold(self, layer: int, states: torch.Tensor, start: int) -> None:
        """Take `states`, `[rows, tokens, width]`, whose first token is in column `start`."""
