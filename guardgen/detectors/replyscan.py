"""The token scan for replies. A stretch ends at every token, so it can judge while a reply grows.

Harm is spread over a reply's words, so a stretch scores the sum of its tokens' logits over
`reach`, and not their maxima. The first few words of a reply cannot count for much.
"""

import numpy as np

from guardgen.detectors.base import Tensors
from guardgen.detectors.tokenscan import TokenScan
from guardgen.prompts.prompt import Ints


class ReplyScan(TokenScan):
    """The arrays of a token scan, and `offset` `[]`, the logit of a reply with no words."""

    stage = "reply"

    def __init__(self, tensors: Tensors) -> None:
        super().__init__(tensors)
        self._offset = float(tensors["offset"])

    def latest_logits(self, stretches: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """`[rows, reach, features]` to `[rows, outputs]`. Past a row's length, features are 0."""
        heads, filled = stretches[..., : self._heads], np.arange(self.reach) < lengths[:, None]
        maxima = heads.max(1, where=filled[..., None], initial=-np.inf)
        signals = (maxima @ self._means).astype(np.float64)
        signals[:, 0] = self._harm(heads.sum(1))
        gates = stretches[..., -self._gates :].sum(1) / lengths[:, None] if self._gates else None
        return self._by_category(signals, gates)

    def _signals(self, heads: np.ndarray) -> np.ndarray:
        signals = super()._signals(np.pad(heads, ((self.reach - 1, 0), (0, 0)), mode="edge"))
        signals[:, 0] = self._harm(self._sum_within(heads))
        return signals

    def _harm(self, sums: np.ndarray) -> np.ndarray:
        return np.asarray(sums @ self._means[:, 0] / self.reach + self._offset)

    def _sum_within(self, values: np.ndarray) -> np.ndarray:
        sums = values.cumsum(0, dtype=np.float64)
        return np.concatenate([sums[: self.reach], sums[self.reach :] - sums[: -self.reach]])

    def _mean_within(self, values: np.ndarray) -> np.ndarray:
        counts = np.arange(1, len(values) + 1).clip(max=self.reach)
        return np.asarray(self._sum_within(values) / counts[:, None], np.float32)

    def _stretch(self, tokens: Ints, index: int) -> Ints:
        return tokens[: index + 1][-self.reach :]

    def _blamed(self, stretch: np.ndarray, output: int) -> Ints:
        logits = stretch[:, : self._heads] @ self._means[:, 0]
        return np.flatnonzero(logits >= min(logits.mean(), logits.max()))
