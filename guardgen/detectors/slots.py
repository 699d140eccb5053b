"""The eight fixed positions that the papers' detectors read."""

from collections.abc import Sequence

import numpy as np
import torch

from guardgen.capture.prompt import TAIL, TRUSTED, Batch, Ints, Prompt

SLOT_NAMES = ("0", "1", "2", "-5", "-4", "-3", "-2", "-1")
ALL_SLOTS = tuple(range(len(SLOT_NAMES)))
LAST_SLOT = ALL_SLOTS[-1]


def slot_positions(prompt: Prompt) -> Ints:
    """The first three tokens of the latest turn, then the last five of the prompt.

    A chat template's own first three tokens are the same in every prompt, so they say nothing.
    """
    last = len(prompt) - 1
    latest = prompt.turns.max()
    first = last if latest == TRUSTED else int(np.argmax(prompt.turns == latest))
    positions = np.array([first, first + 1, first + 2, *range(len(prompt) - TAIL, len(prompt))])
    return positions.clip(0, last)


class SlotReader:
    """Keeps the states at some slots."""

    def __init__(self, batch: Batch, layers: Sequence[int], slots: Sequence[int]) -> None:
        self.layers = layers
        self._states: dict[int, torch.Tensor] = {}
        pairs = zip(batch.prompts, batch.columns, strict=True)
        self._columns = np.stack([columns[slot_positions(p)[list(slots)]] for p, columns in pairs])
        self._chunk: tuple[object, ...] = ()

    @property
    def first_column(self) -> int:
        return int(self._columns.min())

    def fold(self, layer: int, states: torch.Tensor, start: int) -> None:
        if self._chunk != (chunk := (start, states.shape[1], states.device)):
            self._chunk, local = chunk, self._columns - start
            flat = local.clip(0, chunk[1] - 1) + chunk[1] * np.arange(len(local))[:, None]
            self._flat, self._reached = (
                torch.from_numpy(array).to(states.device, non_blocking=True)
                for array in (flat.ravel(), local.reshape(-1, 1) >= 0)
            )
        # A slot beyond this chunk takes a stand-in, which a later chunk overwrites.
        picked = states.flatten(0, 1).index_select(0, self._flat)
        earlier = self._states.get(layer)
        self._states[layer] = picked if earlier is None else picked.where(self._reached, earlier)

    def stacked(self, layers: Sequence[int]) -> torch.Tensor:
        """`[rows, slots, layers, width]`, on the device of the last layer."""
        device = self._states[layers[-1]].device
        states = torch.stack([self._states[layer].to(device) for layer in layers], dim=1)
        return states.view(*self._columns.shape, len(layers), -1)
