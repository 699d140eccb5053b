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
    """Keeps the states at some slots: `states[layer]` is `[rows, slots, width]`."""

    def __init__(self, batch: Batch, layers: Sequence[int], slots: Sequence[int]) -> None:
        self.layers = layers
        self.states: dict[int, torch.Tensor] = {}
        pairs = zip(batch.prompts, batch.columns, strict=True)
        self._columns = np.stack([columns[slot_positions(p)[list(slots)]] for p, columns in pairs])
        self._chunk: tuple[object, ...] = ()

    @property
    def first_column(self) -> int:
        return int(self._columns.min())

    def fold(self, layer: int, states: torch.Tensor, start: int) -> None:
        if self._chunk != (chunk := (start, states.shape[1], states.device)):
            self._chunk = chunk
            local = torch.from_numpy(self._columns - start).to(states.device)
            self._rows = torch.arange(len(local), device=states.device)[:, None]
            self._local = local.clamp(0, states.shape[1] - 1)
            self._reached = (local >= 0)[..., None]
        # A slot beyond this chunk takes a stand-in, which a later chunk overwrites.
        picked = states[self._rows, self._local]
        earlier = self.states.get(layer)
        self.states[layer] = picked if earlier is None else picked.where(self._reached, earlier)
