"""The token scan: small networks read every untrusted token at a few middle layers.

Each network gives a few "heads" a token. A stretch of `reach` tokens scores the mean of the
heads' maxima within it, and a turn scores its worst stretch. So text that follows a request can
never lower the score, and unrelated words far apart in a long text do not add up.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.nn import functional

from guardgen.detectors.base import Detector, Scores, Tensors, full_precision, probability
from guardgen.detectors.corrections import gates, shifts, unit_scale
from guardgen.prompts.prompt import TRUSTED, Ints, Prompt

_TOKENS_AT_ONCE = 512  # bounds the memory of the float32 copies


class TokenScan(Detector):
    """Arrays, for N layers: `layers` `[N]`, `reach` `[]`, `hidden.weight` `[N, hidden, width]` with
    standardisation folded in, `hidden.bias` `[N, hidden]`, `heads.weight` `[N, heads, hidden]`
    and `heads.bias` `[N, heads]`.
    """

    name = "tokenscan"
    reads_every_token = True

    def __init__(self, tensors: Tensors) -> None:
        super().__init__(tensors)
        self.layers = tuple(tensors["layers"].tolist())
        self.reach = int(tensors["reach"])

    def positions(self, prompt: Prompt) -> Ints:
        return np.arange(prompt.preamble, len(prompt))

    def encode(self, states: Sequence[torch.Tensor]) -> torch.Tensor:
        """`[tokens, heads]`, followed by any gates.

        All layers go through each operation together: on a short prompt, the cost of starting an
        operation is greater than that of its arithmetic.
        """
        device, arrays = states[-1].device, self.on(states[-1].device)
        if len(states[-1]) > _TOKENS_AT_ONCE:
            parts = zip(*(layer.split(_TOKENS_AT_ONCE) for layer in states), strict=True)
            return torch.cat(list(map(self.encode, parts)))
        with full_precision(device):
            inputs = unit_scale(torch.stack([layer.to(device) for layer in states]).float())
            hidden = torch.baddbmm(arrays["bias"], inputs, arrays["weight"])
            heads = torch.baddbmm(arrays["out.bias"], functional.gelu(hidden), arrays["out.weight"])
            heads = heads.transpose(0, 1).flatten(1)
            return torch.cat([heads, gates(arrays, states[-1])], -1) if len(self.shift) else heads

    def scores(self, prompts: Sequence[Prompt], features: torch.Tensor) -> list[Scores]:
        ends = list(accumulate(len(prompt) - prompt.preamble for prompt in prompts))
        heads = features.numpy(force=True)
        return [
            self._scores(p, heads[a:b])
            for p, (a, b) in zip(prompts, pairwise([0, *ends]), strict=True)
        ]

    def _scores(self, prompt: Prompt, heads: np.ndarray) -> Scores:
        turns = prompt.turns[prompt.preamble :]
        by_turn, stretches = {}, {}
        for turn in sorted(set(turns.tolist()) - {TRUSTED}):
            tokens = np.flatnonzero(turns == turn)
            logits = self.stretch_logits(own := heads[tokens])
            start = int(logits.argmax())
            by_turn[turn] = (
                probability(float(logits[start])) if np.isfinite(own).all() else math.nan,
            )
            stretches[turn] = tokens[start : start + self.reach]

        def peaks(turn: int) -> list[int]:
            """Where the heads that are above their mean peaked."""
            stretch = heads[stretches[turn], : heads.shape[1] - len(self.shift)]
            maxima = stretch.max(0)
            strong = maxima >= min(maxima.mean(), maxima.max())
            return sorted(
                set((stretches[turn][stretch.argmax(0)[strong]] + prompt.preamble).tolist())
            )

        return Scores(by_turn, peaks)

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
