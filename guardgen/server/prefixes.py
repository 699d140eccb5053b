"""Reading a chat that grows: what an earlier pass computed for the same first tokens is reused."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache

from guardgen.bundle.binding import adapter_state
from guardgen.generation.runner import Runner
from guardgen.guard.session import Session
from guardgen.hf.prefill import run_blocks
from guardgen.hf.private import cache_keyword, has_plain_cache
from guardgen.prompts.prompt import Ints
from guardgen.server.metrics import Metrics

_MOST_ENTRIES = 256  # each is compared with every prompt
_WORTH_KEEPING = 48  # tokens by which an entry must differ from the one that went on from it


@dataclass(eq=False)
class _Entry:
    ids: Ints
    cached: list[tuple[torch.Tensor, torch.Tensor]]  # keys and values, block after block
    states: dict[int, torch.Tensor]  # `[tokens, width]`, by layer

    def __post_init__(self) -> None:
        tensors = [*self.states.values(), *(tensor for pair in self.cached for tensor in pair)]
        self.size = sum(tensor.nbytes for tensor in tensors)

    def shared(self, ids: Ints) -> int:
        count = min(len(ids), len(self.ids))
        differing = np.flatnonzero(self.ids[:count] != ids[:count])
        return int(differing[0]) if len(differing) else count


class _Collector:
    def __init__(self, layers: list[int]) -> None:
        self.layers = layers
        self.states: dict[int, torch.Tensor] = {}

    def fold(self, layer: int, states: torch.Tensor, start: int) -> None:
        self.states[layer] = states[0].clone()  # the next block may work in place


class PrefixCache:
    """States depend on the tokens alone, so a prompt is scored as if it had been read whole."""

    def __init__(self, runner: Runner, megabytes: int, metrics: Metrics) -> None:
        self._runner = runner
        self._metrics = metrics
        # The watch of a reply goes on from the reading of its prompt, so both have their layers.
        bundles = filter(None, [runner.guard.bundle, runner.guard.bundle.replies])
        self._layers = sorted({layer for bundle in bundles for layer in bundle.detector.layers})
        self._budget = megabytes * 2**20
        self._usable = megabytes > 0 and has_plain_cache(runner.model)
        self._entries: list[_Entry] = []  # the one that was used last comes last
        self._adapter = adapter_state(runner.model)

    def read(self, session: Session) -> None:
        """One pass over its prompt, as `Runner.read` makes."""
        ids, reused = session.prompt.ids, 0
        if self._usable:
            states, reused = self._states(ids)
            session.feed([states[layer][session.positions] for layer in session.detector.layers])
        else:
            self._runner.read([session])
        self._metrics.read.labels("cache").inc(reused)
        self._metrics.read.labels("model").inc(len(ids) - reused)

    def _states(self, ids: Ints) -> tuple[dict[int, torch.Tensor], int]:
        self._runner.check_binding()
        if (adapter := adapter_state(self._runner.model)) != self._adapter:
            self._adapter, self._entries = adapter, []
        found = max(self._entries, key=lambda entry: entry.shared(ids), default=None)
        start = found.shared(ids) if found else 0
        whole = found if start == len(ids) else None
        entry = whole or self._extended(found if start else None, start, ids)
        superseded = found if found and len(found.ids) - start < _WORTH_KEEPING else None
        if entry.size <= self._budget:
            self._keep([*(old for old in self._entries if old not in (superseded, entry)), entry])
        return entry.states, start

    def _extended(self, known: _Entry | None, start: int, ids: Ints) -> _Entry:
        model = self._runner.model
        cache, reader = DynamicCache(config=model.config), _Collector(self._layers)
        for block, (keys, values) in enumerate(known.cached if known else ()):
            cache.update(keys[..., :start, :], values[..., :start, :], block)
        new = torch.from_numpy(ids[None, start:]).to(model.device)
        inputs = {"input_ids": new, "use_cache": True, str(cache_keyword(model)): cache}
        run_blocks(model, self._runner.blocks, reader, new.shape, start, **inputs)
        states = reader.states
        if known:
            states = {n: torch.cat([known.states[n][:start], own]) for n, own in states.items()}
        layers: list[Any] = cache.layers
        filled = [layer for layer in layers if layer.get_seq_length()]
        return _Entry(ids, [(layer.keys, layer.values) for layer in filled], states)

    def _keep(self, entries: list[_Entry]) -> None:
        entries = entries[-_MOST_ENTRIES:]
        while sum(entry.size for entry in entries) > self._budget:
            entries = entries[1:]
        self._entries = entries
