"""The token scan: small networks read every untrusted token at a few middle layers.

Each network gives a few "heads" a token. A stretch of `reach` tokens scores the mean of the
heads' maxima within it, and a turn scores its worst stretch. So text that follows a request can
never lower the score, and unrelated words far apart in a long text do not add up.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from guardgen.capture.prompt import TRUSTED, Batch, Ints
from guardgen.detectors.base import Detector, Finding, Reading, Tensors, probability


def unit_scale(states: torch.Tensor) -> torch.Tensor:
    """A few tokens have states hundreds of times the usual size; only the direction is read."""
    return functional.rms_norm(states, states.shape[-1:], eps=1e-12)


def stretch_logits(heads: torch.Tensor, reach: int) -> torch.Tensor:
    """`[tokens, heads]` to `[tokens]`: the logit of the stretch that ends at each token."""
    padded = functional.pad(heads.T, (reach - 1, 0), value=-torch.inf)
    return functional.max_pool1d(padded, reach, stride=1).mean(0)


class TokenScan(Detector):
    """Arrays, for N layers: `layers` `[N]`, `reach` `[]`, `hidden.weight` `[N, hidden, width]` with
    standardisation folded in, `hidden.bias` `[N, hidden]`, `heads.weight` `[N, heads, hidden]`
    and `heads.bias` `[N, heads]`.
    """

    name = "tokenscan"
    keeps_traces = True

    def __init__(self, tensors: Tensors) -> None:
        super().__init__(tensors)
        self.layers = tuple(tensors["layers"].tolist())
        self.reach = int(tensors["reach"])

    def begin(self, batch: Batch, *, traced: bool = False) -> Reading:
        return _ScanReading(self, batch, traced)

    def heads(self, layer: int, states: torch.Tensor) -> torch.Tensor:
        """`[rows, tokens, width]` to `[rows, tokens, heads]`."""
        arrays, n = self.on(states.device), self.layers.index(layer)
        inputs = unit_scale(states.float())
        hidden = functional.linear(inputs, arrays["hidden.weight"][n], arrays["hidden.bias"][n])
        return functional.linear(
            functional.gelu(hidden), arrays["heads.weight"][n], arrays["heads.bias"][n]
        )


@dataclass
class _Turn:
    """A turn's state, whose size does not grow with its length."""

    recent: torch.Tensor  # the heads of the last tokens, for stretches that span two chunks
    recent_tokens: Ints
    logit: float = -np.inf
    peaks: tuple[int, ...] = ()

    def fold(self, heads: torch.Tensor, tokens: Ints, reach: int) -> None:
        heads, tokens = (
            torch.cat([self.recent, heads]),
            np.concatenate([self.recent_tokens, tokens]),
        )
        self.recent, self.recent_tokens = heads[-reach:].clone(), tokens[-reach:]
        logits = stretch_logits(heads, reach)
        end = int(logits.argmax()) + 1
        if not heads.isfinite().all():
            self.logit = np.nan
        elif logits[end - 1] > self.logit:
            self.logit = float(logits[end - 1])
            start = max(0, end - reach)
            self.peaks = tuple(tokens[start + _to_blame(heads[start:end].numpy())].tolist())


def _to_blame(heads: np.ndarray) -> Ints:
    """Where the heads that are above their mean peaked."""
    maxima = heads.max(0)
    return np.unique(heads.argmax(0)[maxima >= min(maxima.mean(), maxima.max())])


class _ScanReading(Reading):
    def __init__(self, scan: TokenScan, batch: Batch, traced: bool) -> None:
        self.layers = scan.layers
        self._scan = scan
        self._batch = batch
        self._turns: list[dict[int, _Turn]] = [{} for _ in batch.prompts]
        self._heads: list[torch.Tensor] = []  # of the chunk that is passing, one entry a layer
        self._trace: list[torch.Tensor] | None = [] if traced else None
        pairs = zip(batch.prompts, batch.columns, strict=True)
        self.first_column = min(int(columns[prompt.preamble]) for prompt, columns in pairs)

    def fold(self, layer: int, states: torch.Tensor, start: int) -> None:
        self._heads.append(self._scan.heads(layer, states))
        if layer == self.layers[-1]:
            heads = torch.cat([part.to(states.device) for part in self._heads], dim=-1)
            self._heads = []
            self._take(heads, start)

    def findings(self) -> list[Finding]:
        return [
            Finding(
                {turn: float(probability(np.array(state.logit))) for turn, state in turns.items()},
                {turn: state.peaks for turn, state in turns.items()},
            )
            for turns in self._turns
        ]

    def trace(self) -> torch.Tensor | None:
        return torch.cat([part.cpu() for part in self._trace], dim=1) if self._trace else None

    def replay(self, trace: torch.Tensor) -> None:
        self._take(trace, 0)

    def _take(self, heads: torch.Tensor, start: int) -> None:
        if self._trace is not None:
            if start and not self._trace:  # a cached preamble, which was never read
                self._trace.append(heads.new_full((len(heads), start, heads.shape[2]), torch.nan))
            self._trace.append(heads)
        if start >= self._batch.width:  # a reply, which is only traced
            return
        rows = zip(
            self._batch.prompts, self._batch.columns, heads.float().cpu(), self._turns, strict=True
        )
        for prompt, columns, row, turns in rows:
            here = (columns >= start) & (columns < start + len(row)) & (prompt.turns != TRUSTED)
            for turn in np.unique(prompt.turns[here]).tolist():
                tokens = np.flatnonzero(here & (prompt.turns == turn))
                state = turns.setdefault(turn, _Turn(row[:0], tokens[:0]))
                state.fold(row[columns[tokens] - start], tokens, self._scan.reach)
