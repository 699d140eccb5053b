"""The caller's key-value cache: what the guard remembers of it, and undoing a prefill."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from guardgen.prompts.prompt import NO_ID, Ints

# An attribute and not a table, so that a deep copy of the cache takes it along.
_MEMORY = "_guardgen_memory"


@dataclass(frozen=True)
class Memory:
    """The tokens that a cache was given, and what a detector made of them."""

    ids: Ints  # [prompts, columns]
    mask: np.ndarray
    width: int  # of the prompts; the other columns hold the replies
    scorer: str
    traces: Sequence[tuple[Ints, torch.Tensor]] = ()  # for each row: columns, and their features


def cached_length(cache: Any) -> int:
    return 0 if cache is None else int(cache.get_seq_length())


def remember(cache: Any, memory: Memory | None) -> None:
    setattr(cache, _MEMORY, memory)


def remembered_ids(cache: Any) -> Ints | None:
    memory: Memory | None = getattr(cache, _MEMORY, None)
    known = memory is not None and memory.ids[0, 0] != NO_ID
    return memory.ids[:, : cached_length(cache)] if memory and known else None


def empty_if_stale(cache: Any, ids: Ints | None, mask: np.ndarray) -> None:
    """A reply would follow what the cache holds, and the verdict what the ids say."""
    memory: Memory | None = getattr(cache, _MEMORY, None)
    if memory is None or (ids is None and memory.ids[0, 0] == NO_ID):
        return
    held = min(cached_length(cache), memory.ids.shape[1], mask.shape[1])
    if ids is not None and len(memory.ids) in (1, len(ids)):
        # Padding after a reply's end may be masked later. A prompt's tokens may not.
        asked = min(held, memory.width)
        same_mask = (memory.mask[:, :asked] == mask[:, :asked]).all()
        if same_mask and (memory.ids[:, :held] == ids[:, :held]).all():
            return
    empty(cache)


def empty(cache: Any) -> None:
    if cache is None:
        return
    remember(cache, None)
    cache.reset()
    if left := cached_length(cache):  # some versions of transformers only zero a dynamic cache
        cache.crop(-left)


def recall_features(
    cache: Any, scorer: str, mask: np.ndarray, columns: Sequence[Ints]
) -> list[torch.Tensor] | None:
    """Each row's features at its `columns`, if they were all kept under this mask and detector."""
    memory: Memory | None = getattr(cache, _MEMORY, None)
    if memory is None or memory.scorer != scorer or len(memory.traces) != len(columns):
        return None
    if not np.array_equal(memory.mask[:, : mask.shape[1]], mask):
        return None
    recalled = []
    for wanted, (kept, features) in zip(columns, memory.traces, strict=True):
        first = int(kept.searchsorted(wanted[0])) if len(wanted) else 0
        if not np.array_equal(kept[first : first + len(wanted)], wanted):
            return None
        recalled.append(features[first : first + len(wanted)])
    return recalled


def snapshot(cache: Any) -> Callable[[], None]:
    """Returns a function that puts `cache` back as it is now.

    An interrupted prefill leaves layers at different lengths, which `crop` cannot repair.
    """
    if cache is None:
        return lambda: None
    undo = [_snapshot_attributes(holder) for holder in (cache, *getattr(cache, "layers", ()))]

    def restore() -> None:
        for step in undo:
            step()

    return restore


def _snapshot_attributes(holder: Any) -> Callable[[], None]:
    attributes = dict(vars(holder))
    # Keys and values are large, and only a rolling buffer overwrites ones that are in use.
    rolls = getattr(holder, "is_sliding", False) and getattr(holder, "is_compileable", False)
    in_place = [v for name, v in attributes.items() if rolls or name not in ("keys", "values")]
    contents: list[tuple[Any, Any]] = []
    while in_place:
        value = in_place.pop()
        if isinstance(value, torch.Tensor):
            contents.append((value, value.clone()))
        elif isinstance(value, dict | list):
            contents.append((value, value.copy()))
            in_place += value.values() if isinstance(value, dict) else value

    def restore() -> None:
        vars(holder).clear()
        vars(holder).update(attributes)
        for value, before in contents:
            if isinstance(value, torch.Tensor):
                value.copy_(before)  # in place: compiled decoding holds on to the address
            elif isinstance(value, dict):
                value.clear()
                value.update(before)
            else:
                value[:] = before

    return restore
