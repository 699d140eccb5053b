"""Hidden states on disk, so that extraction happens once and survives an interruption.

Each view of a model has a folder of shards. A shard is written whole or not at all, and is
memory-mapped only while a row of it is in use, so memory does not grow with the corpus. Rows are
found by a hash of their tokens; no text is stored.
"""

import hashlib
import math
import mmap
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal
from weakref import WeakValueDictionary

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from guardgen.detectors.slots import ALL_SLOTS, LAST_SLOT, SlotReader
from guardgen.hf.blocks import Blocks
from guardgen.hf.prefill import read_batches
from guardgen.prompts.prompt import Batch, Prompt
from guardgen.runtime.home import cache_dir
from guardgen.runtime.progress import progress_bar

_SHARD_BYTES = 128 * 2**20


@dataclass(frozen=True)
class View:
    """What is kept of a prompt: a `[positions, layers, width]` tensor.

    The positions are every token after the preamble, the eight slots, or the last token.
    """

    positions: Literal["tokens", "slots", "last"]
    layers: tuple[int, ...]

    @property
    def folder(self) -> str:
        return f"{self.positions}-{_digest(repr(self.layers).encode())}"


@dataclass(frozen=True)
class Lazy(Sequence[torch.Tensor]):
    """Tensors that are loaded each time they are looked up."""

    keys: Sequence[Any]
    load: Callable[[Any], torch.Tensor]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: Any) -> Any:
        keys = self.keys[index]
        return [self.load(key) for key in keys] if isinstance(index, slice) else self.load(keys)


class ActivationCache:
    def __init__(self, model: Any, blocks: Blocks, *, progress: bool = False) -> None:
        self._model = model
        self._blocks = blocks
        self._progress = progress
        self._root = cache_dir() / "activations" / _fingerprint(model, blocks)
        self._stores: dict[View, _Store] = {}

    def fill(self, wanted: Iterable[tuple[View, Sequence[Prompt]]]) -> None:
        """Extract what is missing, in one pass a prompt however many views want it."""
        by_key = {}
        missing = defaultdict(set)
        for view, prompts in wanted:
            for prompt in prompts:
                if (key := _key(prompt)) not in self._store(view).rows:
                    by_key[key] = prompt
                    missing[key].add(view)
        groups = defaultdict(list)
        for key, views in missing.items():
            groups[frozenset(views)].append(by_key[key])
        total = sum(_cost(p, views) for views, group in groups.items() for p in group)
        with progress_bar("Reading hidden states", total, show=self._progress) as advance:
            for views_wanted, group in groups.items():
                self._extract(group, views_wanted, advance)

    def read(self, view: View, prompts: Sequence[Prompt]) -> Sequence[torch.Tensor]:
        self.fill([(view, prompts)])
        return Lazy([_key(prompt) for prompt in prompts], self._store(view).load)

    def _extract(self, prompts: Sequence[Prompt], views: frozenset[View], advance: Any) -> None:
        begin = partial(_Recorder, views=views)
        try:
            for rows, recorder in read_batches(self._model, self._blocks, prompts, begin):
                for view in views:
                    for row, states in zip(rows, recorder.kept(view), strict=True):
                        self._store(view).add(_key(prompts[row]), states)
                advance(sum(_cost(prompts[row], views) for row in rows))
        finally:
            for view in views:
                self._store(view).flush()

    def _store(self, view: View) -> "_Store":
        if view not in self._stores:
            self._stores[view] = _Store(self._root / view.folder)
        return self._stores[view]


class _Recorder:
    def __init__(self, batch: Batch, views: frozenset[View]) -> None:
        self.layers = sorted({layer for view in views for layer in view.layers})
        self._batch = batch
        self._slots = SlotReader(batch, self.layers, ALL_SLOTS)
        self._whole = {n for view in views if view.positions == "tokens" for n in view.layers}
        self._tokens: dict[int, torch.Tensor] = {}

    def fold(self, layer: int, states: torch.Tensor, start: int) -> None:
        self._slots.fold(layer, states, start)
        self._start = start
        if layer in self._whole:
            self._tokens[layer] = states.clone()

    def kept(self, view: View) -> list[torch.Tensor]:
        if view.positions != "tokens":
            states = self._slots.stacked(view.layers).to("cpu", torch.bfloat16)
            return list(states if view.positions == "slots" else states[:, LAST_SLOT:].clone())
        states = torch.stack(
            [self._tokens[n].to("cpu", torch.bfloat16) for n in view.layers], dim=2
        )
        return [
            row[prompt.preamble - self._start : len(prompt) - self._start]
            for row, prompt in zip(states, self._batch.prompts, strict=True)
        ]


class _Store:
    def __init__(self, folder: Path) -> None:
        self.rows: dict[str, tuple[str, int, int]] = {}  # shard, first byte, number of values
        self._mapped: WeakValueDictionary[str, mmap.mmap] = WeakValueDictionary()
        self._folder = folder
        self._pending: dict[str, torch.Tensor] = {}
        self._pending_bytes = 0
        for path in sorted(folder.glob("*.safetensors")):
            try:
                self._open(path)
            except SafetensorError:  # cut short by a power failure; its rows are extracted again
                path.unlink()

    def load(self, key: str) -> torch.Tensor:
        path, offset, count = self.rows[key]
        if (shard := self._mapped.get(path)) is None:
            with Path(path).open("rb") as file:
                shard = self._mapped[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        values = torch.frombuffer(shard, dtype=torch.bfloat16, offset=offset, count=count)
        return values.view(-1, *self._shape)

    def add(self, key: str, states: torch.Tensor) -> None:
        self._pending[key] = states
        self._pending_bytes += states.nbytes
        if self._pending_bytes >= _SHARD_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        partial_path = self._folder / f"{uuid.uuid4().hex}.partial"
        rows = list(self._pending.values())
        tensors = {"states": torch.cat(rows), "lengths": torch.tensor([len(row) for row in rows])}
        save_file(tensors, partial_path, metadata={"keys": " ".join(self._pending)})
        self._open(partial_path.rename(partial_path.with_suffix(".safetensors")))
        self._pending, self._pending_bytes = {}, 0

    def _open(self, path: Path) -> None:
        with safe_open(path, framework="pt") as shard:
            keys, self._shape = shard.metadata()["keys"], shard.get_slice("states").get_shape()[1:]
            counts = (shard.get_tensor("lengths") * math.prod(self._shape)).tolist()
        # safetensors puts the narrowest dtype last, so the states end the file.
        offset = path.stat().st_size - sum(counts) * torch.bfloat16.itemsize
        for key, count in zip(keys.split(), counts, strict=True):
            self.rows[key] = (str(path), offset, count)
            offset += count * torch.bfloat16.itemsize


def _cost(prompt: Prompt, views: frozenset[View]) -> int:
    return (len(prompt) - prompt.preamble) * (1 + max(view.layers[-1] for view in views))


def _key(prompt: Prompt) -> str:
    return _digest(prompt.ids.tobytes() + prompt.turns.tobytes())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _fingerprint(model: Any, blocks: Blocks) -> str:
    """Exact states of a fixed input: they change with any weight, adapter, dtype or device."""
    ids = torch.arange(3, 19).numpy()
    view = View("last", (len(blocks) - 1,))
    begin = partial(_Recorder, views=frozenset([view]))
    ((_, recorder),) = read_batches(model, blocks, [Prompt(ids, ids * 0)], begin)
    states = recorder.kept(view)[0].float().numpy().tobytes()
    return _digest(f"{model.dtype}".encode() + states)
