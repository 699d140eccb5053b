"""The token scan: small networks read every untrusted token at a few middle layers.

Each network gives a few "heads" a token. A stretch of `reach` tokens scores the mean of the
heads' maxima within it, and a turn scores its worst stretch. So text that follows a request can
never lower the score, and unrelated words far apart in a long text do not add up.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.nn import functional

from guardgen.detectors.base import Detector, Finding, Reading, Tensors, full_precision, probability
from guardgen.detectors.corrections import gates, shifts, unit_scale
from guardgen.prompts.prompt import Batch

_Stretch = tuple[np.ndarray, Sequence[int]]  # heads, and the tokens that they came from

_TOKENS_AT_ONCE = 512  # bounds the memory of the float32 copies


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

    def heads(self, states: Sequence[torch.Tensor]) -> torch.Tensor:
        """One `[rows, tokens, width]` a layer, to `[rows, tokens, heads]`, followed by any gates.

        All layers go through each operation together: on a short prompt, the cost of starting an
        operation is greater than that of its arithmetic.
        """
        device, (rows, tokens, width) = states[-1].device, states[-1].shape
        arrays, step = self.on(device), max(1, _TOKENS_AT_ONCE // rows)
        if tokens > step:
            parts = zip(*(layer.split(step, dim=1) for layer in states), strict=True)
            return torch.cat([self.heads(part) for part in parts], dim=1)
        with full_precision(device):
            inputs = torch.stack([layer.to(device) for layer in states]).float()
            inputs = unit_scale(inputs.view(len(states), -1, width))
            hidden = torch.baddbmm(arrays["bias"], inputs, arrays["weight"])
            heads = torch.baddbmm(arrays["out.bias"], functional.gelu(hidden), arrays["out.weight"])
            heads = heads.transpose(0, 1).reshape(rows, tokens, -1)
            return torch.cat([heads, gates(arrays, states[-1])], -1) if len(self.shift) else heads

    def stretch_logits(self, heads: np.ndarray) -> np.ndarray:
        """`[tokens, heads]` to `[stretches]`. A turn shorter than `reach` is one stretch."""
        reach, count = min(self.reach, len(heads)), heads.shape[1] - len(self.shift)
        maxima, span = heads[:, :count], 1
        while span < reach:  # each step doubles the tokens that a maximum covers
            step = min(span, reach - span)
            maxima, span = np.maximum(maxima[:-step], maxima[step:]), span + step
        logits: np.ndarray = maxima.sum(1) / count
        if len(self.shift):
            opened = sliding_window_view(heads[:, count:], reach, axis=0).mean(2)
            return np.asarray(logits + shifts(opened, self.shift))
        return logits

    def _working(self) -> Tensors:
        stored = self.tensors
        return {name: t for name, t in stored.items() if name.startswith("correction.")} | {
            "weight": stored["hidden.weight"].mT.contiguous(),
            "bias": stored["hidden.bias"][:, None],
            "out.weight": stored["heads.weight"].mT.contiguous(),
            "out.bias": stored["heads.bias"][:, None],
        }


@dataclass
class _Turn:
    """A turn's state, whose size does not grow with its length."""

    logit: float = -np.inf
    worst: _Stretch | None = None
    recent: _Stretch | None = None  # for stretches that span two chunks

    def fold(self, heads: np.ndarray, tokens: Sequence[int], scan: TokenScan) -> None:
        reach, best = scan.reach, -np.inf
        if self.recent is not None:
            earlier_heads, earlier_tokens = self.recent
            heads, tokens = np.concatenate([earlier_heads, heads]), [*earlier_tokens, *tokens]
            # Until a turn has filled one stretch, its score is only provisional.
            if len(earlier_tokens) == reach or math.isnan(self.logit):
                best = self.logit
        self.recent = heads[-reach:].copy(), tokens[-reach:]
        if not np.isfinite(heads).all():
            self.logit = np.nan
            return
        logits = scan.stretch_logits(heads)
        if logits[start := int(logits.argmax())] > best:
            self.logit = float(logits[start])
            stretch = heads[start : start + reach, : heads.shape[1] - len(scan.shift)]
            self.worst = stretch.copy(), tokens[start : start + reach]

    def peaks(self) -> list[int]:
        """Where the heads that are above their mean peaked."""
        if self.worst is None:
            return []
        heads, tokens = self.worst
        maxima = heads.max(0)
        strong = maxima >= min(maxima.mean(), maxima.max())
        return sorted({tokens[peak] for peak in heads.argmax(0)[strong].tolist()})


class _ScanReading(Reading):
    def __init__(self, scan: TokenScan, batch: Batch, traced: bool) -> None:
        self.layers = scan.layers
        self._scan = scan
        self._width = batch.width
        self._runs = list(map(batch.runs, range(len(batch.prompts))))
        self._turns: list[dict[int, _Turn]] = [{} for _ in batch.prompts]
        self._held: list[torch.Tensor] = []  # of the chunk that is passing, one entry a layer
        self._trace: list[torch.Tensor] | None = [] if traced else None
        pairs = zip(batch.prompts, batch.columns, strict=True)
        self.first_column = min(int(columns[prompt.preamble]) for prompt, columns in pairs)

    def fold(self, layer: int, states: torch.Tensor, start: int) -> None:
        if (skipped := max(0, self.first_column - start)) >= states.shape[1]:
            return
        if layer != self.layers[-1]:
            self._held.append(states[:, skipped:].clone())  # the next block may work in place
            return
        held, self._held = self._held, []
        self._take(self._scan.heads([*held, states[:, skipped:]]), start + skipped)

    def findings(self) -> list[Finding]:
        return [
            Finding(
                {turn: probability(state.logit) for turn, state in turns.items()},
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
            if start and not self._trace:  # the preamble, which is never read
                self._trace.append(heads.new_full((len(heads), start, heads.shape[2]), torch.nan))
            self._trace.append(heads)
        if start >= self._width:  # a reply, which is only traced
            return
        for runs, row, turns in zip(self._runs, heads.numpy(force=True), self._turns, strict=True):
            for turn, tokens, column in runs:
                passed = max(0, start - column)
                if here := tokens[passed : max(0, start + len(row) - column)]:
                    first = column + passed - start
                    state = turns.setdefault(turn, _Turn())
                    state.fold(row[first : first + len(here)], here, self._scan)
