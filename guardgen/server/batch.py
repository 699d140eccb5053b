"""Replies that share a key-value cache and advance a token at a time."""

import logging
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad
from transformers.cache_utils import DynamicLayer

from guardgen.errors import GuardError
from guardgen.hf.private import cache_keyword, takes
from guardgen.server.jobs import Job
from guardgen.server.sampling import NOT_FINITE, choose

_CHEAP_PADDING = 256

_log = logging.getLogger("guardgen")


def fail(job: Job, error: Exception) -> None:
    # Others' messages could quote the prompt, so only ours are logged.
    said = error if isinstance(error, GuardError) else type(error).__name__
    _log.error("A request failed: %s\n%s", said, "".join(traceback.format_tb(error.__traceback__)))
    for choice in (job, *job.others):
        choice.end(error)


class Batch:
    """Rows are padded on the left: `mask` is `[rows, cached tokens]`."""

    def __init__(self, jobs: Sequence[Job], cache: Any, mask: torch.Tensor) -> None:
        self.jobs = list(jobs)
        self._cache = cache
        self._mask = mask
        self._tokens: list[int] = []  # chosen, and not yet in the cache
        self._plain = all(type(layer) is DynamicLayer for layer in getattr(cache, "layers", [None]))

    def can_merge(self, other: "Batch") -> bool:
        """Sliding windows and recurrent states cannot be padded, so they stay as they began."""
        # One long prompt would have every short one padded to its length.
        short, long = sorted(batch._mask.shape[1] for batch in (self, other))
        alone = any(job.alone for job in self.jobs + other.jobs)
        return self._plain and not alone and long <= 2 * short + _CHEAP_PADDING

    def choose(self, logits: torch.Tensor) -> None:
        """`logits` are `[rows, vocabulary]`. Rows that have ended leave."""
        going = {n: job.reply for n, job in enumerate(self.jobs) if job.reply and not job.done}
        logits = logits if len(going) == len(self.jobs) else logits[list(going)]
        chosen = choose([reply.sampler for reply in going.values()], logits) if going else ()
        self._tokens = [0] * len(self.jobs)
        for row, token in zip(going, chosen, strict=True):
            self._tokens[row] = token
            if token == NOT_FINITE:
                fail(self.jobs[row], GuardError("The model's logits are not finite."))
            else:
                self.jobs[row].advance(token)
        self._keep([row for row in going if not self.jobs[row].done])

    def step(self, model: Any) -> None:
        self._mask = pad(self._mask, (0, 1), value=1)
        inputs = {str(cache_keyword(model)): self._cache, "use_cache": True}
        if takes(model, "attention_mask"):
            inputs["attention_mask"] = self._mask
        if takes(model, "position_ids"):
            inputs["position_ids"] = self._mask.sum(1, keepdim=True) - 1
        ids = torch.tensor(self._tokens, device=self._mask.device)[:, None]
        output = model(**model.prepare_inputs_for_generation(ids, next_sequence_length=1, **inputs))
        self.choose(output.logits[:, -1])

    def merge(self, other: "Batch") -> None:
        width = max(self._mask.shape[1], other._mask.shape[1])

        def joined(*parts: torch.Tensor) -> torch.Tensor:
            return torch.cat([pad(part, (0, 0, width - part.shape[-2], 0)) for part in parts])

        for own, added in zip(self._cache.layers, other._cache.layers, strict=True):
            if own.get_seq_length():
                own.keys = joined(own.keys, added.keys)
                own.values = joined(own.values, added.values)
        self._mask = joined(self._mask[..., None], other._mask[..., None])[..., 0]
        self.jobs += other.jobs
        self._tokens += other._tokens

    def _keep(self, rows: list[int]) -> None:
        if len(rows) == len(self.jobs):
            return
        self.jobs, self._tokens = [self.jobs[n] for n in rows], [self._tokens[n] for n in rows]
        if not rows:
            return
        self._mask = self._mask[rows]
        self._cache.reorder_cache(torch.tensor(rows, device=self._mask.device))
        if self._plain and (unused := int(self._mask.any(0).int().argmax())):
            self._mask = self._mask[:, unused:]
            for layer in (layer for layer in self._cache.layers if layer.get_seq_length()):
                layer.keys, layer.values = layer.keys[:, :, unused:], layer.values[:, :, unused:]
