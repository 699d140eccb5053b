"""Choosing one request's tokens. Each has its own random numbers, so batchmates cannot move it."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from guardgen.server.schemas import Generation

_GREEDY_BELOW = 1e-4
_SHORTLIST = 512  # sorting a whole vocabulary would take longer than a small model's step


class Sampler:
    """What `options` leave open comes from the model's generation config."""

    def __init__(
        self, options: Generation, defaults: Any, prompt: Sequence[int], choice: int = 0
    ) -> None:
        def setting(name: str, neutral: float) -> Any:
            values = (getattr(options, name), getattr(defaults, name, None), neutral)
            return next(value for value in values if value is not None)

        samples = defaults.do_sample or {"temperature", "top_p", "top_k"} & options.model_fields_set
        self._temperature = setting("temperature", 1) if samples else 0
        self._top_p, self._top_k = setting("top_p", 1), setting("top_k", 0)
        self._repetition = setting("repetition_penalty", 1)
        self._options = options
        self._bias = options.logit_bias | dict.fromkeys(defaults.suppress_tokens or (), -np.inf)
        self._random = random.Random(None if options.seed is None else f"{options.seed} {choice}")
        self._seen = set(prompt) if self._repetition != 1 else set()
        self._counts: Counter[int] = Counter()

    def choose(self, logits: np.ndarray) -> int:
        """`logits`, `[vocabulary]`, are changed in place."""
        self._penalise(logits)
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise FloatingPointError("The model's logits are not finite.")
        token = best if self._temperature < _GREEDY_BELOW else self._sample(logits - logits[best])
        self._seen.add(token)
        self._counts[token] += 1
        return token

    def _penalise(self, logits: np.ndarray) -> None:
        options = self._options
        if self._repetition != 1:
            seen = list(self._seen)
            logits[seen] *= np.where(logits[seen] < 0, self._repetition, 1 / self._repetition)
        if options.presence_penalty or options.frequency_penalty:
            counts = np.array(list(self._counts.values()))
            penalties = options.presence_penalty + options.frequency_penalty * counts
            logits[list(self._counts)] -= penalties
        logits[list(self._bias)] += list(self._bias.values())

    def _sample(self, logits: np.ndarray) -> int:
        weights = np.exp(logits / self._temperature)
        tokens = _likeliest(weights, self._top_k) if self._top_k > 0 else np.arange(len(weights))
        if self._top_p < 1:
            kept = weights[tokens]
            wanted = self._top_p * kept.sum()
            order = _likeliest(kept, _SHORTLIST)
            if kept[order].sum() < wanted:
                order = np.argsort(-kept)
            tokens = tokens[order[: 1 + kept[order].cumsum().searchsorted(wanted)]]
        totals = weights[tokens].cumsum(dtype=np.float64)
        return int(tokens[totals.searchsorted(self._random.random() * totals[-1], side="right")])


def _likeliest(weights: np.ndarray, count: int) -> np.ndarray:
    top = np.argpartition(-weights, min(count, len(weights)) - 1)[:count]
    return np.asarray(top[np.argsort(-weights[top])])
