"""Reading prompts without generating: the extractor behind training and `score`.

It pads on the right, which needs no mask in a causal model, sorts by length, runs a shared
preamble once, and stops at the last block that is read.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate.utils.memory import should_reduce_batch_size
from transformers.cache_utils import DynamicCache

from guardgen.errors import UnsupportedError
from guardgen.hf.blocks import Blocks, states_of
from guardgen.hf.eager import eagerly, needs_eager
from guardgen.hf.hooks import Hooks, StopForward
from guardgen.hf.private import cache_keyword, has_plain_cache
from guardgen.prompts.prompt import Prompt, Reader

R = TypeVar("R", bound=Reader)

_CPU_BATCH_TOKENS = 1024  # larger batches fall out of the processor's cache and run slower
_GPU_BATCH_TOKENS = 16384
_MAX_PADDING = 0.15
# A cached preamble costs attention its fast causal kernel, so it must be worth it.
_MIN_SHARED = 0.1


def read_batches(
    model: Any, blocks: Blocks, prompts: Sequence[Prompt], begin: Callable[[list[int]], R]
) -> Iterator[tuple[list[int], R]]:
    """Yield the indices of each batch with its reader, which `begin` made and the model filled."""
    budget = batch_tokens(model)
    for preamble, group in _by_preamble(model, prompts).items():
        unread = {index: len(prompts[index]) - len(preamble) for index in group}
        batches, shared = by_length(unread, budget), None
        while rows := next(batches, None):
            batch, reader = [prompts[index] for index in rows], begin(rows)
            if preamble and shared is None:
                shared = _cache_of(model, blocks, preamble, max(reader.layers))
            try:
                _read_batch(model, blocks, batch, reader, shared)
            except RuntimeError as error:
                if len(rows) == 1 or not should_reduce_batch_size(error):
                    raise
                budget = len(rows) * unread[rows[0]] // 2
                batches = by_length({n: unread[n] for n in chain(rows, *batches)}, budget)
                continue
            yield rows, reader


def by_length(lengths: Mapping[int, int], budget: int) -> Iterator[list[int]]:
    """The keys in batches of like length and at most `budget` padded tokens, longest first."""
    order, start = sorted(lengths, key=lambda key: -lengths[key]), 0
    while start < len(order):
        longest = lengths[order[start]]
        fitting = order[start : start + max(1, budget // longest)]
        batch = [key for key in fitting if lengths[key] >= longest * (1 - _MAX_PADDING) - 8]
        start += len(batch)
        yield batch


def batch_tokens(model: Any) -> int:
    return _CPU_BATCH_TOKENS if model.device.type == "cpu" else _GPU_BATCH_TOKENS


def run_blocks(
    model: Any, blocks: Blocks, reader: Reader, shape: Sequence[int], start: int, **inputs: Any
) -> None:
    """One forward pass over `shape`, `[rows, tokens]`, up to the last block that `reader` reads."""
    seen = []

    def on_output(layer: int, output: Any) -> None:
        states = states_of(blocks[layer], output, shape[0])
        if states.shape[1] != shape[1]:
            raise surplus_positions(states.shape[1], shape[1])
        if layer in seen:
            raise UnsupportedError(
                f"{type(model).__name__} runs its blocks in a loop, which the guard cannot follow."
            )
        seen.append(layer)
        reader.fold(layer, states, start)
        if layer == reader.layers[-1]:
            raise StopForward

    hooks = Hooks(blocks, reader.layers, on_output)
    with torch.no_grad(), hooks, eagerly(needs_eager(model, hooks.blocks)), suppress(StopForward):
        model(**inputs)
    if seen != list(reader.layers):
        raise no_states(model)


def surplus_positions(seen: int, expected: int) -> UnsupportedError:
    return UnsupportedError(
        f"The model's blocks saw {seen} positions for a prompt of {expected} tokens. Prompt tuning "
        "and other ways of adding positions cannot be guarded; use LoRA or the plain model."
    )


def no_states(model: Any) -> UnsupportedError:
    return UnsupportedError(
        f"The blocks of {type(model).__name__} gave the guard no hidden states, so there is no "
        "verdict. Name the ModuleList that the model runs with layers=."
    )


def _read_batch(
    model: Any, blocks: Blocks, batch: list[Prompt], reader: Reader, shared: DynamicCache | None
) -> None:
    width = max(map(len, batch))
    padded = [np.pad(prompt.ids, (0, width - len(prompt)), mode="edge") for prompt in batch]
    start = shared.get_seq_length() if shared is not None else 0
    ids = torch.from_numpy(np.stack(padded)[:, start:]).to(model.device)
    inputs: dict[str, Any] = {"use_cache": False}
    if shared is not None:
        cache = copy.copy(shared)
        cache.layers = [copy.copy(layer) for layer in shared.layers]
        cache.batch_repeat_interleave(len(ids))
        inputs = {"use_cache": True, str(cache_keyword(model)): cache}
    run_blocks(model, blocks, reader, ids.shape, start, input_ids=ids, **inputs)


def _by_preamble(model: Any, prompts: Sequence[Prompt]) -> dict[tuple[int, ...], list[int]]:
    groups = defaultdict(list)
    for index, prompt in enumerate(prompts):
        worth_it = prompt.preamble >= _MIN_SHARED * len(prompt)
        groups[tuple(prompt.ids[: prompt.preamble].tolist()) if worth_it else ()].append(index)
    shared = {key: group for key, group in groups.items() if key and len(group) > 2}
    if shared and not has_plain_cache(model):
        shared = {}
    return shared | {(): [i for key, group in groups.items() if key not in shared for i in group]}


class LayerReader:
    """Keeps one block's output."""

    def __init__(self, layer: int) -> None:
        self.layers = (layer,)

    def fold(self, layer: int, states: torch.Tensor, start: int) -> None:
        self.states = states


def _cache_of(
    model: Any, blocks: Blocks, preamble: Sequence[int], depth: int
) -> DynamicCache | None:
    cache = DynamicCache(config=model.config)
    ids = torch.tensor([preamble], device=model.device)
    inputs = {"input_ids": ids, "use_cache": True, str(cache_keyword(model)): cache}
    run_blocks(model, blocks, LayerReader(depth), ids.shape, 0, **inputs)
    # A model that loops over its blocks adds cache layers of its own, which cannot be shared.
    return cache if len(cache.layers) <= len(blocks) else None
