"""One guarded call of the model's own `generate`: read its prefill, decide, and act."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessorList

from guardgen.detectors.base import Detector, Finding
from guardgen.generation.cache import Memory, cached_length, recall_trace, remember, snapshot
from guardgen.generation.refusal import Refusal
from guardgen.generation.request import Request
from guardgen.generation.streamer import GatedStreamer
from guardgen.hf.blocks import Blocks, states_of
from guardgen.hf.eager import eagerly
from guardgen.hf.hooks import Hooks, StopForward
from guardgen.hf.limits import check_length
from guardgen.hf.prefill import (
    needs_eager,
    no_states,
    run_blocks,
    surplus_positions,
    takes,
)
from guardgen.prompts.prompt import Batch, Prompt

# Says which prompts must be refused. It may raise, and then nothing is generated.
Decide = Callable[[Sequence[Prompt], Sequence[Finding]], Sequence[bool]]


@dataclass(frozen=True)
class Guard:
    """What stays the same from call to call."""

    model: Any
    blocks: Blocks
    detector: Detector
    scorer: str
    refusal: Sequence[int]
    end_token: int | None


class Call:
    def __init__(
        self, guard: Guard, request: Request, prompts: Sequence[Prompt], judge: Decide
    ) -> None:
        check_length(guard.model, prompts)
        self._guard = guard
        self._request = request
        self._judge = judge
        self._prompts = prompts
        batch = Batch(prompts, [row.nonzero()[0] for row in request.mask], request.width)
        cache_outlives = request.cache is not None or request.returns_dict
        self._traced = cache_outlives and guard.detector.keeps_traces and request.ids is not None
        self._reading = guard.detector.begin(batch, traced=self._traced)
        self._next_column = dict.fromkeys(self._reading.layers, request.start)
        self._flagged: Sequence[bool] | None = None
        self._judging = False
        self._prefill = ExitStack()
        self._hooks = Hooks(guard.blocks, self._reading.layers, self._on_output)
        self._refusal = Refusal(request, [*guard.refusal, self._end_token()], self._verdict)

    def run(self) -> Any:
        """The caller ends the streamer."""
        request, model = self._request, self._guard.model
        self._read_cached_columns()
        kwargs = self._guarded_kwargs()
        restore_cache = snapshot(request.cache)
        chunked = request.options["prefill_chunk_size"] is not None
        eager = chunked or needs_eager(model, self._hooks.blocks)
        try:
            with self._hooks, self._prefill:
                self._prefill.enter_context(eagerly(eager))
                output = model.generate(**kwargs)
        except BaseException as error:
            if self._flagged is None or isinstance(error, StopForward):
                restore_cache()
            elif request.cache is not None:
                remember(request.cache, None)
            if isinstance(error, StopForward):
                return self._refusal.instead_of_generating(kwargs.get("streamer"))
            raise
        if self._flagged is None:
            raise no_states(model)
        output = self._refusal.scrub(output)
        self._remember(output)
        return output

    def _guarded_kwargs(self) -> dict[str, Any]:
        kwargs = dict(self._request.options.kwargs)
        processors = kwargs.get("logits_processor") or ()
        kwargs["logits_processor"] = LogitsProcessorList([*processors, self._refusal])
        if (allowed_tokens := kwargs.get("prefix_allowed_tokens_fn")) is not None:
            kwargs["prefix_allowed_tokens_fn"] = self._refusal.exempting(allowed_tokens)
        if kwargs.get("streamer") is not None:
            kwargs["streamer"] = GatedStreamer(kwargs["streamer"], self._require_verdict)
        return kwargs

    def _on_output(self, layer: int, output: Any) -> None:
        if self._judging:  # a callback is using the model
            return
        request, start = self._request, self._next_column[layer]
        if self._flagged is not None:
            self._follow_reply(layer, output)
            return
        rows = len(self._prompts) * request.copies
        states = states_of(self._guard.blocks[layer], output, rows)
        end = start + states.shape[1]
        if end > request.width and not request.assisted:  # drafts follow the prompt
            raise surplus_positions(end, request.width)
        if request.copies > 1 or end > request.width:
            states = states[:: request.copies, : request.width - start]
        self._reading.fold(layer, states, start)
        self._next_column[layer] = end
        if layer == self._reading.layers[-1] and end >= request.width:
            self._decide()

    def _decide(self) -> None:
        request = self._request
        if min(self._next_column.values()) < request.width:
            raise no_states(self._guard.model)
        self._prefill.close()
        if not (self._traced and request.decodes_in_order and request.copies == 1):
            self._hooks.remove()
        self._judging = True
        self._flagged = self._judge(self._prompts, self._reading.findings())
        self._judging = False
        if all(self._flagged) and not request.per_step:
            raise StopForward

    def _follow_reply(self, layer: int, output: Any) -> None:
        """Trace the reply as it enters the cache, so that the next turn need not run it again."""
        states = states_of(self._guard.blocks[layer], output, None)
        if states.shape[:2] == (len(self._prompts), 1):
            self._reading.fold(layer, states, self._next_column[layer])
            self._next_column[layer] += 1

    def _verdict(self) -> Sequence[bool]:
        # Drafts are processed before the first forward pass, and checked by it.
        return () if self._flagged is None and self._request.assisted else self._require_verdict()

    def _require_verdict(self) -> Sequence[bool]:
        if self._flagged is None:
            raise no_states(self._guard.model)
        return self._flagged

    def _end_token(self) -> int:
        request, own = self._request, self._guard.end_token
        if own is not None and (own in request.eos_ids or not request.eos_ids):
            return own
        return request.eos_ids[0] if request.eos_ids else request.pad_id or 0

    def _read_cached_columns(self) -> None:
        request, model, start = self._request, self._guard.model, self._request.start
        if start <= self._reading.first_column:
            return
        mask = request.mask[:, :start]
        if request.embeds is not None:
            inputs = {"inputs_embeds": request.embeds[:, :start]}
        else:
            assert request.ids is not None
            ids = request.ids[:, :start]
            trace = recall_trace(request.cache, self._guard.scorer, ids, mask)
            # A trace has gaps where the guard that took it trusted more than this one does.
            if trace is not None and trace[:, self._reading.first_column :].isfinite().all():
                self._reading.replay(trace)
                return
            inputs = {"input_ids": torch.from_numpy(ids).to(model.device)}
        if not mask.all():
            inputs["attention_mask"] = torch.from_numpy(mask).long().to(model.device)
            if takes(model, "position_ids"):
                inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
        run_blocks(
            model, self._guard.blocks, self._reading, mask.shape, 0, use_cache=False, **inputs
        )

    def _remember(self, output: Any) -> None:
        request = self._request
        cache = output.get("cache") if request.returns_dict else request.cache
        if cache is None:
            return
        if request.ids is None or request.copies > 1:
            remember(cache, None)
            return
        sequences = output.sequences if request.returns_dict else output
        reply = sequences[:, request.input_ids.shape[1] :].cpu().numpy()
        ids = np.concatenate([request.ids, reply], axis=1)
        mask = np.concatenate([request.mask, np.ones_like(reply, dtype=bool)], axis=1)
        trace = self._reading.trace()
        if trace is not None and trace.shape[1] != cached_length(cache):
            trace = trace[:, : request.width]  # the reply was not followed token for token
        remember(cache, Memory(self._guard.scorer, ids, mask, trace))
