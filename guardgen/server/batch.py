"""Replies that share a key-value cache and advance a token at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import pad
from transformers.cache_utils import DynamicLayer

from guardgen.errors import GuardError
from guardgen.generation.runner import Runner
from guardgen.guard.policy import Decided
from guardgen.guard.session import Session
from guardgen.guard.watch import follow
from guardgen.hf.blocks import states_of
from guardgen.hf.eager import eagerly, needs_eager
from guardgen.hf.hooks import Hooks
from guardgen.hf.prefill import no_states
from guardgen.hf.private import cache_keyword, takes
from guardgen.server.jobs import Job
from guardgen.server.sampling import NOT_FINITE, choose

_CHEAP_PADDING = 256


class Batch:
    """Rows are padded on the left: `mask` is `[rows, cached tokens]`."""

    def __init__(self, runner: Runner, jobs: Sequence[Job], cache: Any, mask: torch.Tensor) -> None:
        self.jobs = list(jobs)
        self._runner = runner
        self._cache = cache
        self._mask = mask
        self._plain = all(type(layer) is DynamicLayer for layer in getattr(cache, "layers", [None]))

    def can_merge(self, other: "Batch") -> bool:
        """Sliding windows and recurrent states cannot be padded, so they stay as they began."""
        # One long prompt would have every short one padded to its length.
        short, long = sorted(batch._mask.shape[1] for batch in (self, other))
        alone = any(job.alone for job in self.jobs + other.jobs)
        return self._plain and not alone and long <= 2 * short + _CHEAP_PADDING

    def choose(self, logits: torch.Tensor) -> None:
        """`logits` are `[rows, vocabulary]`. Rows that have ended leave."""
        going = {n: job for n, job in enumerate(self.jobs) if job.reply and not job.done}
        # A job that starts again after a failure may have chosen its token already.
        due = {n: job.reply for n, job in going.items() if job.reply and job.unread is None}
        logits = logits if len(due) == len(self.jobs) else logits[list(due)]
        chosen = choose([reply.sampler for reply in due.values()], logits) if due else ()
        for row, token in zip(due, chosen, strict=True):
            try:
                if token == NOT_FINITE:
                    raise GuardError("The model's logits are not finite.")
                going[row].advance(token)
            except Exception as error:
                going[row].fail(error)
        self._keep([row for row, job in going.items() if not job.done])

    def step(self, report: Callable[[Session], Decided]) -> None:
        tokens = [job.unread or 0 for job in self.jobs]
        logits, states = self._forward(tokens)
        if replies := self._runner.guard.replies:
            features = replies.bundle.detector.encode(states).numpy(force=True)
            follow([job.watch for job in self.jobs], features, tokens)
        for job in (job for job in self.jobs if not job.done):
            try:
                job.settle(report)
            except Exception as error:
                job.fail(error)
        self.choose(logits)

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

    def _forward(self, tokens: list[int]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The logits, and `[rows, width]` for each layer that the watch reads."""
        model, blocks, replies = self._runner.model, self._runner.blocks, self._runner.guard.replies
        layers = replies.bundle.detector.layers if replies else ()
        self._mask = pad(self._mask, (0, 1), value=1)
        inputs = {str(cache_keyword(model)): self._cache, "use_cache": True}
        if takes(model, "attention_mask"):
            inputs["attention_mask"] = self._mask
        if takes(model, "position_ids"):
            inputs["position_ids"] = self._mask.sum(1, keepdim=True) - 1
        ids = torch.tensor(tokens, device=self._mask.device)[:, None]
        inputs = model.prepare_inputs_for_generation(ids, next_sequence_length=1, **inputs)
        states: list[torch.Tensor] = []

        def keep(layer: int, output: Any) -> None:
            states.append(states_of(blocks[layer], output, len(tokens))[:, -1].clone())

        hooks = Hooks(blocks, layers, keep)
        with hooks, eagerly(bool(layers) and needs_eager(model, hooks.blocks)):
            logits = model(**inputs).logits[:, -1]
        if len(states) != len(layers):
            raise no_states(model)
        return logits, states

    def _keep(self, rows: list[int]) -> None:
        if len(rows) == len(self.jobs):
            return
        self.jobs = [self.jobs[n] for n in rows]
        if not rows:
            return
        self._mask = self._mask[rows]
        self._cache.reorder_cache(torch.tensor(rows, device=self._mask.device))
        if self._plain and (unused := int(self._mask.any(0).int().argmax())):
            self._mask = self._mask[:, unused:]
            for layer in (layer for layer in self._cache.layers if layer.get_seq_length()):
                layer.keys, layer.values = layer.keys[:, :, unused:], layer.values[:, :, unused:]
