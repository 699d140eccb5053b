"""One guarded call of the model's own `generate`: read its prefill, decide, and act."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessorList, StoppingCriteriaList

from guardgen.generation.cache import (
    Memory,
    cached_length,
    empty,
    empty_if_stale,
    recall_features,
    remember,
    snapshot,
)
from guardgen.generation.refusal import Forced, Refusal
from guardgen.generation.request import Request
from guardgen.generation.runner import Runner
from guardgen.generation.streamer import GatedStreamer
from guardgen.generation.watcher import Watcher
from guardgen.guard.session import Session, feed
from guardgen.hf.blocks import states_of
from guardgen.hf.eager import eagerly, needs_eager
from guardgen.hf.gathering import Gatherer
from guardgen.hf.hooks import Hooks, StopForward
from guardgen.hf.prefill import no_states, run_blocks, surplus_positions
from guardgen.hf.private import OUTPUT_CACHE, takes
from guardgen.prompts.prompt import NO_ID


class Call:
    """`decide` is called when the sessions have been fed. If it raises, nothing is generated.

    A row whose session is None has been allowed before, and is not read again. A `traced` call
    leaves its features with the cache, for the next call that uses it. Without a `watcher`, the
    caller must see to the replies.
    """

    def __init__(
        self,
        runner: Runner,
        request: Request,
        sessions: Sequence[Session | None],
        decide: Callable[[], Forced],
        *,
        traced: bool = False,
        watcher: Watcher | None = None,
    ) -> None:
        self._watcher = watcher
        self._like: dict[int, torch.Tensor] = {}  # of no tokens, but otherwise each layer's states
        self._runner = runner
        self._request = request
        self._decide = decide
        self._sessions = [session for session in sessions if session]
        self._rows = [row for row, session in enumerate(sessions) if session]
        self._detector = detector = runner.guard.bundle.detector
        self._columns = [
            mask.nonzero()[0][session.positions if session else slice(0)]
            for mask, session in zip(request.mask, sessions, strict=True)
        ]
        self._gatherer = Gatherer(detector.layers, self._columns, taken_at_once=True)
        cache_outlives = request.cache is not None or request.returns_dict
        self._traced = (
            traced and cache_outlives and detector.reads == "tokens" and request.ids is not None
        )
        self._remembers = traced
        self._forced: Forced | None = None
        self._judging = False
        self._prefill = ExitStack()
        self._hooks = Hooks(runner.blocks, detector.layers, self._on_output)
        self._refusal = Refusal(request, self._forced_so_far, self._on_step)

    def run(self) -> Any:
        """The caller ends the streamer."""
        request, model = self._request, self._runner.model
        self._runner.check_binding()
        empty_if_stale(request.cache, request.ids, request.mask)
        start = request.first_computed_column()
        self._next_column = dict.fromkeys(self._detector.layers, start)
        self._read_cached_columns(start)
        kwargs = self._guarded_kwargs()
        restore_cache = snapshot(request.cache)
        chunked = request.options["prefill_chunk_size"] is not None
        eager = chunked or needs_eager(model, self._hooks.blocks)
        try:
            with self._hooks, self._prefill, self._watcher or nullcontext():
                self._prefill.enter_context(eagerly(eager))
                output = model.generate(**kwargs)
        except BaseException as error:
            if self._forced is None or isinstance(error, StopForward):
                restore_cache()
            elif self._watcher and (any(self._watcher.cut) or not self._watcher.following):
                empty(request.cache)
            else:
                self._remember(request.cache, None)
            if isinstance(error, StopForward):
                return self._refusal.instead_of_generating(request.options.kwargs.get("streamer"))
            raise
        self._require_verdict()
        output = self._refusal.scrub(output)
        cache = output.get(OUTPUT_CACHE) if request.returns_dict else request.cache
        sequences = output.sequences if request.returns_dict else output
        cut: Forced = ()
        try:
            cut = self._watcher.finish(sequences) if self._watcher else ()
        except BaseException:
            empty(cache)
            raise
        if (streamer := kwargs.get("streamer")) is not None:
            streamer.release()
        if not any(cut):
            self._remember(cache, sequences)
            return output
        empty(cache)  # a cut reply must not come back from it
        streamer = request.options.kwargs.get("streamer")
        return Refusal(request, lambda: cut).in_place_of(output, streamer)

    def _guarded_kwargs(self) -> dict[str, Any]:
        kwargs = dict(self._request.options.kwargs)
        processors = kwargs.get("logits_processor") or ()
        kwargs["logits_processor"] = LogitsProcessorList([*processors, self._refusal])
        if (allowed_tokens := kwargs.get("prefix_allowed_tokens_fn")) is not None:
            kwargs["prefix_allowed_tokens_fn"] = self._refusal.exempting(
                allowed_tokens, self._runner.model
            )
        if (watcher := self._watcher) is not None and watcher.following:
            criteria = [*(kwargs.get("stopping_criteria") or ()), watcher.should_stop]
            kwargs["stopping_criteria"] = StoppingCriteriaList(criteria)
        if (streamer := kwargs.get("streamer")) is not None:
            hold_back, pad = self._runner.guard.hold_back, self._request.pad_id
            kwargs["streamer"] = GatedStreamer(streamer, self._clear, watcher, hold_back, pad)
        return kwargs

    def _on_step(self, input_ids: torch.Tensor) -> None:
        if self._watcher is not None:
            self._judging = True
            self._watcher.step(input_ids, self._like)
            self._judging = False

    def _clear(self, tokens: int) -> None:
        self._require_verdict()
        if self._watcher is not None:
            self._judging = True
            self._watcher.catch_up(tokens)
            self._judging = False

    def _on_output(self, layer: int, output: Any) -> None:
        if self._judging:  # a callback is using the model
            return
        request, start = self._request, self._next_column[layer]
        if self._forced is not None:
            self._follow_reply(layer, output)
            return
        states = states_of(self._runner.blocks[layer], output, len(request.mask) * request.copies)
        if self._watcher is not None:
            self._like[layer] = states.new_empty(0, states.shape[2])
        end = self._next_column[layer] = start + states.shape[1]
        if end > request.width and not request.assisted:  # drafts follow the prompt
            raise surplus_positions(end, request.width)
        self._gatherer.fold(
            layer, states[:: request.copies] if request.copies > 1 else states, start
        )
        if layer != self._detector.layers[-1]:
            return
        if min(self._next_column.values()) < end:
            raise no_states(self._runner.model)
        if end >= request.width:
            self._prefill.close()
            if not (self._traced and request.decodes_in_order and request.copies == 1):
                self._hooks.remove()
        self._judging = True
        self._feed()
        if end >= request.width:
            self._forced = self._decide()
            if None not in self._forced and not request.per_step:
                raise StopForward
        self._judging = False

    def _feed(self) -> None:
        states, counts = self._gatherer.take()
        if any(counts):
            feed(self._sessions, states, [counts[row] for row in self._rows])

    def _follow_reply(self, layer: int, output: Any) -> None:
        """Read the reply as it enters the cache, so that the next turn need not run it again."""
        states = states_of(self._runner.blocks[layer], output, None)
        if states.shape[:2] == (len(self._sessions), 1):
            self._gatherer.columns = [np.zeros(1, np.int64)] * len(states)
            self._gatherer.fold(layer, states, 0)
            if layer == self._detector.layers[-1]:
                self._feed()

    def _forced_so_far(self) -> Forced:
        # Drafts are processed before the first forward pass, and checked by it.
        return () if self._forced is None and self._request.assisted else self._require_verdict()

    def _require_verdict(self) -> Forced:
        if self._forced is None:
            raise no_states(self._runner.model)
        return self._forced

    def _read_cached_columns(self, start: int) -> None:
        request, runner = self._request, self._runner
        counts = [int(columns.searchsorted(start)) for columns in self._columns] if start else ()
        if not any(counts):
            return
        mask = request.mask[:, :start]
        if request.ids is None:
            assert request.embeds is not None
            inputs = {"inputs_embeds": request.embeds[:, :start]}
        else:
            wanted = [columns[:count] for columns, count in zip(self._columns, counts, strict=True)]
            if features := recall_features(request.cache, runner.guard.bundle.scorer, mask, wanted):
                for session, own in zip(self._sessions, features, strict=True):
                    session.resume(own)
                return
            inputs = {"input_ids": torch.from_numpy(request.ids[:, :start]).to(runner.model.device)}
        if not mask.all():
            inputs["attention_mask"] = torch.from_numpy(mask).long().to(runner.model.device)
            if takes(runner.model, "position_ids"):
                inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
        reader = self._gatherer
        run_blocks(runner.model, runner.blocks, reader, mask.shape, 0, use_cache=False, **inputs)
        self._feed()

    def _remember(self, cache: Any, sequences: torch.Tensor | None) -> None:
        request = self._request
        if cache is None or not self._remembers:
            return
        ids = np.full(request.mask.shape, NO_ID) if request.ids is None else request.ids
        mask, owner = request.mask, self._runner.guard.bundle.scorer
        if sequences is None or request.ids is None or request.copies > 1:
            remember(cache, Memory(ids, mask, request.width, owner))
            return
        reply = sequences[:, request.input_ids.shape[1] :].cpu().numpy()
        ids = np.concatenate([ids, reply], axis=1)
        mask = np.concatenate([mask, np.ones_like(reply, dtype=bool)], axis=1)
        # A reply that was not followed token for token is read when the cache is next used.
        followed = np.arange(request.width, cached_length(cache))
        traces = []
        for columns, session in (
            zip(self._columns, self._sessions, strict=True) if self._traced else ()
        ):
            whole = session.fed == len(columns) + len(followed)
            traces.append(
                (np.r_[columns, followed] if whole else columns, torch.cat(session.features))
            )
        remember(cache, Memory(ids, mask, request.width, owner, traces))
