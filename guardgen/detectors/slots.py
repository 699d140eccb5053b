"""The eight fixed positions that the papers' detectors read."""

from collections.abc import Sequence

import torch

from guardgen.prompts.prompt import TAIL, TRUSTED, Batch, Prompt

SLOT_NAMES = ("0", "1", "2", "-5", "-4", "-3", "-2", "-1")
ALL_SLOTS = tuple(range(len(SLOT_NAMES)))
LAST_SLOT = ALL_SLOTS[-1]


def slot_positions(prompt: Prompt) -> list[int]:
    """The first three tokens of the latest turn, then the last five of the prompt.

    A chat template's own first three tokens are the same in every prompt, so they say nothing.
    """
    last = len(prompt) - 1
    first = int(prompt.turns.argmax())
    first = last if prompt.turns[first] == TRUSTED else first
    positions = (first, first + 1, first + 2, *range(len(prompt) - TAIL, len(prompt)))
    return [min(max(position, 0), last) for position in positions]


class SlotReader:
    """Keeps the states at some slots."""

    def __init__(self, batch: Batch, layers: Sequence[int], slots: Sequence[int]) -> None:
        self.layers = layers
        self._states: dict[int, torch.Tensor] = {}
        # Plain lists: for a few numbers, starting an array operation costs more than a loop.
        rows = zip(map(slot_positions, batch.prompts), batch.columns, strict=True)
        self._columns = [[int(columns[at[slot]]) for slot in slots] for at, columns in rows]
        self.first_column = min(map(min, self._columns))
        self._chunk: tuple[object, ...] = ()

    def fold(self, layer: int, states: torch.Tensor, start: int) -> None:
        size, device = states.shape[1], states.device
        if self._chunk != (start, size, device):
            self._chunk = (start, size, device)
            # A slot beyond this chunk takes a stand-in, which a later chunk overwrites.
            flat = [
                row * size + min(max(column - start, 0), size - 1)
                for row, columns in enumerate(self._columns)
                for column in columns
            ]
            self._flat = torch.tensor(flat).to(device, non_blocking=True)
        picked = states.flatten(0, 1).index_select(0, self._flat)
        if (earlier := self._states.get(layer)) is not None:
            reached = torch.tensor(self._columns).view(-1, 1) >= start
            picked = picked.where(reached.to(device, non_blocking=True), earlier)
        self._states[layer] = picked

    def stacked(self, layers: Sequence[int]) -> torch.Tensor:
        """`[rows, slots, layers, width]`, on the device of the last layer."""
        device = self._states[layers[-1]].device
        states = torch.stack([self._states[layer].to(device) for layer in layers], dim=1)
        return states.view(len(self._columns), -1, *states.shape[1:])
