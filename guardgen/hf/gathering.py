"""From the padded states of a forward pass to the flat states of just the tokens that are read."""

from collections.abc import Sequence

import numpy as np
import torch

from guardgen.prompts.prompt import Ints


class Gatherer:
    """A `Reader` of some `columns` of each row. `take` gives them, row after row."""

    def __init__(
        self, layers: Sequence[int], columns: Sequence[Ints], *, taken_at_once: bool = False
    ) -> None:
        self._taken_at_once = taken_at_once  # before another block runs
        self.layers = layers
        self.columns = list(columns)
        self._states: list[torch.Tensor] = []
        self._index: torch.Tensor | slice = slice(0)
        self._counts: list[int] = []

    def fold(self, layer: int, states: torch.Tensor, start: int) -> None:
        if layer == self.layers[0]:
            self._states = []
            self._choose(start, states.shape[1])
        if isinstance(self._index, slice):
            own = states[0, self._index] if len(states) == 1 else states.flatten(0, 1)[self._index]
            taken_now = self._taken_at_once and layer == self.layers[-1]
            # The next block may work in place.
            self._states.append(own if taken_now else own.clone())
        else:
            self._index = self._index.to(states.device, non_blocking=True)
            self._states.append(states.flatten(0, 1).index_select(0, self._index))

    def take(self) -> tuple[list[torch.Tensor], list[int]]:
        """One `[tokens, width]` a layer, and how many of the tokens each row has."""
        states, self._states = self._states, []
        return states, self._counts

    def _choose(self, start: int, size: int) -> None:
        if len(self.columns) == 1 and len(own := self.columns[0]):  # the usual case, made quick
            first, last = int(own[0]) - start, int(own[-1]) - start
            if first >= 0 and last < size and last - first == len(own) - 1:
                self._index, self._counts = slice(first, last + 1), [len(own)]
                return
        here = [c[c.searchsorted(start) : c.searchsorted(start + size)] for c in self.columns]
        self._counts = list(map(len, here))
        index = np.concatenate([columns + (row * size - start) for row, columns in enumerate(here)])
        if len(index) and index[-1] - index[0] == len(index) - 1:
            self._index = slice(int(index[0]), int(index[-1]) + 1)
        else:
            self._index = torch.from_numpy(index)
