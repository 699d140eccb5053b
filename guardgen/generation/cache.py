"""The caller's key-value cache: what the guard remembers of it, and undoing a prefill."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

# An attribute and not a table, so that a deep copy of the cache takes it along.
_MEMORY = "_guardgen_memory"


@dataclass(frozen=True)
class Memory:
    """The tokens that a cache holds, with the trace that a detector took of the leading ones."""

    owner: str
    ids: np.ndarray  # [prompts, columns]
    mask: np.ndarray
    trace: torch.Tensor | None


def cached_length(cache: Any) -> int:
    return 0 if cache is None else int(cache.get_seq_length())


def remember(cache: Any, memory: Memory | None) -> None:
    setattr(cache, _MEMORY, memory)


def remembered_ids(cache: Any) -> np.ndarray | None:
    memory: Memory | None = getattr(cache, _MEMORY, None)
    return None if memory is None else memory.ids[:, : cached_length(cache)]


def recall_trace(cache: Any, owner: str, ids: np.ndarray, mask: np.ndarray) -> torch.Tensor | None:
    """The trace of exactly these cached columns, if `owner` saw them all."""
    memory: Memory | None = getattr(cache, _MEMORY, None)
    columns = ids.shape[1]
    if memory is None or memory.owner != owner or memory.trace is None:
        return None
    same = np.array_equal(memory.ids[:, :columns], ids)
    if not (same and np.array_equal(memory.mask[:, :columns], mask)):
        return None
    return memory.trace[:, :columns] if memory.trace.shape[1] >= columns else None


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
