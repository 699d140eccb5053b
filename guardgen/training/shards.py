"""Rows of hidden states on disk, found by a hash of their tokens. No text is stored.

A shard is named by its checksum, and is memory-mapped only while a row of it is in use, so memory
does not grow with the corpus.
"""

import hashlib
import math
import mmap
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from guardgen.errors import GuardError

_SHARD_BYTES = 64 * 2**20
_SHARD_ROWS = 500  # so that a kill costs minutes at most, even on a CPU


@contextmanager
def cache_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise GuardError(
            f"Cannot use the cache in {folder}: {getattr(error, 'strerror', None) or error}. Make "
            "room or set GUARDGEN_CACHE to another folder, and run the command again to resume."
        ) from error


def write_shard(
    folder: Path, tensors: Mapping[str, torch.Tensor], metadata: dict[str, str] | None = None
) -> Path:
    """Whole or not at all."""
    partial = folder / f"{uuid.uuid4().hex}.partial"
    with cache_errors(folder):
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        try:
            save_file({name: t.contiguous() for name, t in tensors.items()}, partial, metadata)
            return partial.replace(folder / _name(partial))
        finally:
            partial.unlink(missing_ok=True)


def is_intact(shard: Path) -> bool:
    """A damaged one is deleted, so that it is made again."""
    with suppress(FileNotFoundError):
        if shard.name == _name(shard):
            return True
        shard.unlink()
    return False


class Shards:
    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        self._rows: dict[str, tuple[Path, int, int]] = {}  # shard, first byte, number of values
        self._unchecked: set[Path] = set()
        self._mapped: WeakValueDictionary[Path, mmap.mmap] = WeakValueDictionary()
        self._folder, self._dtype = folder, dtype
        self._pending: dict[str, torch.Tensor] = {}
        self._pending_bytes = 0
        for path in sorted(folder.glob("*.safetensors")):
            try:
                self._open(path)
                self._unchecked.add(path)
            except (SafetensorError, KeyError, TypeError):
                path.unlink()

    def missing(self, keys: Iterable[str]) -> set[str]:
        keys = set(keys)
        for path in self._unchecked & {self._rows[key][0] for key in keys & self._rows.keys()}:
            self._unchecked.remove(path)
            if not is_intact(path):
                self._rows = {key: row for key, row in self._rows.items() if row[0] != path}
        return keys - self._rows.keys()

    def load(self, key: str) -> torch.Tensor:
        path, offset, count = self._rows[key]
        if (shard := self._mapped.get(path)) is None:
            with cache_errors(self._folder), path.open("rb") as file:
                shard = self._mapped[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        values = torch.frombuffer(shard, dtype=self._dtype, offset=offset, count=count)
        return values.view(-1, *self._shape)

    def add(self, key: str, states: torch.Tensor) -> None:
        self._pending[key] = states
        self._pending_bytes += states.nbytes
        if self._pending_bytes >= _SHARD_BYTES or len(self._pending) >= _SHARD_ROWS:
            self.flush()

    def flush(self) -> None:
        pending, self._pending, self._pending_bytes = self._pending, {}, 0
        if rows := list(pending.values()):
            tensors = {"states": torch.cat(rows), "lengths": torch.tensor(list(map(len, rows)))}
            self._open(write_shard(self._folder, tensors, {"keys": " ".join(pending)}))

    def _open(self, path: Path) -> None:
        with safe_open(path, framework="pt") as shard:
            keys, self._shape = shard.metadata()["keys"], shard.get_slice("states").get_shape()[1:]
            counts = (shard.get_tensor("lengths") * math.prod(self._shape)).tolist()
        # safetensors puts the narrowest dtype last, so the states end the file.
        offset = path.stat().st_size - sum(counts) * self._dtype.itemsize
        for key, count in zip(keys.split(), counts, strict=False):
            self._rows[key] = (path, offset, count)
            offset += count * self._dtype.itemsize


def _name(shard: Path) -> str:
    with shard.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()[:32]}.safetensors"
