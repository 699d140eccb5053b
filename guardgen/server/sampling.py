"""Choosing tokens with transformers' own logits processors.

Each request has its own random numbers, so batchmates cannot move it.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from guardgen.hf.private import generation_config, logits_processors
from guardgen.prompts.prompt import Ints
from guardgen.server.grammar import Constraint
from guardgen.server.schemas import Generation

_GREEDY_BELOW = 1e-4
NOT_FINITE = -1


class Sampler:
    """What `options` leave open is what `generate` would use."""

    def __init__(
        self,
        options: Generation,
        model: Any,
        prompt: Ints,
        choice: int = 0,
        constraint: Constraint | None = None,
    ) -> None:
        warping = {"temperature", "top_p", "top_k", "min_p"}
        asked = options.model_dump(include=warping, exclude_none=True)
        samples = bool(asked or model.generation_config.do_sample)
        samples &= asked.get("temperature", 1) >= _GREEDY_BELOW
        asked = asked | {"top_k": 0} if asked.get("top_k") == -1 else asked
        settings = options.model_dump(include={"repetition_penalty"}, exclude_none=True)
        settings |= {"do_sample": samples, "num_beams": 1, "num_return_sequences": 1}
        config = generation_config(model, model.device, guidance_scale=None, **settings)
        vars(config).update(asked, max_length=len(prompt) + (options.max_tokens or 1))
        self._ids = torch.from_numpy(prompt)[None].to(model.device)
        penalised = options.logit_bias or options.presence_penalty or options.frequency_penalty
        own: list[Any] = [_Penalties(options, self._ids)] if penalised else []
        own += [constraint] if constraint else []
        self._constraint = constraint
        self._processors = list(logits_processors(model, config, self._ids, own))
        # Warpers look at no earlier token, so rows with the same ones go through them together.
        self._warpers: list[Any] = []
        while self._processors and type(self._processors[-1]).__name__.endswith("Warper"):
            self._warpers.insert(0, self._processors.pop())
        self._kind = samples and repr([(type(warper), vars(warper)) for warper in self._warpers])
        self._shortlist = config.top_k if config.top_h is None else None
        self._random = random.Random(None if options.seed is None else f"{options.seed} {choice}")

    def append(self, token: int) -> None:
        if self._constraint:
            self._constraint.append(token)
        if self._processors:
            self._ids = torch.cat([self._ids, self._ids.new_full((1, 1), token)], dim=1)


def choose(samplers: Sequence[Sampler], logits: torch.Tensor) -> list[int]:
    """A token, or `NOT_FINITE`, for each row of `[rows, vocabulary]`, in one read of the device."""
    logits, kinds = logits.to(torch.float32, copy=True), defaultdict(list)
    for row, sampler in enumerate(samplers):
        kinds[sampler._kind].append(row)
        for processor in sampler._processors:
            logits[row : row + 1] = processor(sampler._ids.to(logits.device), logits[row : row + 1])
    best, tokens = logits.max(dim=1)
    for rows in (rows for kind, rows in kinds.items() if kind):
        first, scores = samplers[rows[0]], logits[rows].nan_to_num(0, 0, -torch.inf)
        candidates = None
        if first._shortlist:  # top-p would otherwise sort the whole vocabulary
            scores, candidates = scores.topk(min(first._shortlist, scores.shape[1]))
        for warper in first._warpers:
            scores = warper(None, scores)
        totals = scores.softmax(dim=1).cumsum(dim=1)
        draws = totals.new_tensor([[1 - samplers[row]._random.random()] for row in rows])
        drawn = torch.searchsorted(totals, draws * totals[:, -1:]).clamp(max=scores.shape[1] - 1)
        tokens[rows] = (drawn if candidates is None else candidates.gather(1, drawn))[:, 0]
    return list(tokens.where(best.isfinite(), NOT_FINITE).tolist())


class _Penalties:
    """OpenAI's own settings, for which transformers has no processor."""

    def __init__(self, options: Generation, prompt: torch.Tensor) -> None:
        self._options = options
        self._start = prompt.shape[1]
        self._biased = prompt.new_tensor([list(options.logit_bias)])
        self._bias = torch.tensor([list(options.logit_bias.values())], dtype=torch.float32)

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        reply, options = ids[:, self._start :], self._options
        counts = torch.zeros_like(scores).scatter_add(1, reply, scores.new_ones(reply.shape))
        scores = (
            scores - options.frequency_penalty * counts - options.presence_penalty * counts.sign()
        )
        return scores.scatter_add(1, self._biased.to(scores.device), self._bias.to(scores.device))
