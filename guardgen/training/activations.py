"""Hidden states on disk, so that extraction happens once and survives an interruption."""

import hashlib
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.filesize import decimal
from safetensors.torch import load_file

from guardgen.detectors.base import Detector
from guardgen.detectors.positions import Reads, positions_of
from guardgen.errors import GuardError, UnsupportedError
from guardgen.guard.session import Session, feed
from guardgen.hf.blocks import Blocks, context_length, text_config
from guardgen.hf.gathering import Gatherer
from guardgen.hf.prefill import batch_tokens, by_length, read_batches
from guardgen.prompts.prompt import Prompt
from guardgen.runtime.home import cache_dir
from guardgen.runtime.progress import console, progress_bar
from guardgen.training.compression import COMPONENTS, Projection
from guardgen.training.shards import Shards, cache_errors, is_intact, write_shard

# What a dated template prints in training, or its cache would not outlive the day.
CACHED_DATE = date(2026, 1, 1)
_SPARE_BYTES = 50 * 10**6
_FED_AT_ONCE = 2048  # tokens


@dataclass(frozen=True)
class View:
    """What is kept of a prompt: a `[positions, layers, width]` tensor.

    With a `sample`, the states are compressed to that sample's principal components.
    """

    reads: Reads
    layers: tuple[int, ...]
    sample: Sequence[Prompt] = field(default=(), compare=False)

    @classmethod
    def of(cls, detector: Detector, depth: int) -> "View":
        """Fixed positions are kept at every layer, so that all such bundles share them."""
        layers = detector.layers if detector.reads == "tokens" else range(depth)
        return cls(detector.reads, tuple(layers))

    @cached_property
    def folder(self) -> str:
        return f"{self.reads}-{_digest(repr((self.layers, *map(_key, self.sample))).encode())}"

    def for_detector(
        self, detector: Detector, prompt: Prompt, kept: torch.Tensor
    ) -> list[torch.Tensor]:
        """One `[tokens, width]` for each of its layers, as a pass of the model would give."""
        if self.reads != "tokens":
            places = positions_of(prompt, self.reads).tolist()
            kept = kept[[places.index(at) for at in detector.positions(prompt)]]
        layers = kept.unbind(1)
        return [layers[self.layers.index(layer)] for layer in detector.layers]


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
    """Each view of a model has a folder of shards, under `folder` or the user's cache."""

    def __init__(
        self, model: Any, blocks: Blocks, *, progress: bool = False, folder: Path | None = None
    ) -> None:
        self.limit = context_length(model)
        self._model = model
        self._blocks = blocks
        self._progress = progress
        self._root = (folder or cache_dir()) / "activations" / self._fingerprint()
        self._shards: dict[str, Shards] = {}
        self._projections: dict[str, Projection] = {}

    def fill(self, wanted: Iterable[tuple[View, Sequence[Prompt]]], forecast: bool = False) -> None:
        """Extract what is missing, in one pass a prompt however many views want it."""
        wanted = list(wanted)
        if not (groups := self._missing(wanted)):
            return
        size, total = self._check_room(groups), sum(_cost(*group) for group in groups.items())
        if forecast and self._progress:
            seconds = timedelta(seconds=round(total * self._seconds_a_unit(groups)))
            console.print(
                f"Reading hidden states will take about {seconds} on {self._model.device}, and "
                f"{decimal(size)} in {self._root.parent}. An interrupted run resumes."
            )
        with progress_bar("Reading hidden states", total, show=self._progress) as advance:
            for view in {view for views in groups for view in views if view.sample}:
                self.projection(view, advance)
            for views, prompts in self._missing(wanted).items():
                self._extract(prompts, views, advance)

    def read(self, view: View, prompts: Sequence[Prompt]) -> Sequence[torch.Tensor]:
        self.fill([(view, prompts)])
        return Lazy([_key(prompt) for prompt in prompts], self._store(view).load)

    def feed(self, view: View, sessions: Sequence[Session]) -> None:
        """Take one detector's sessions to their verdicts, from cached states."""
        while sessions := [session for session in sessions if not session.decided]:
            kept = self.read(view, [session.prompt for session in sessions])
            sizes = {
                n: len(session.positions) * len(view.layers) for n, session in enumerate(sessions)
            }
            for rows in by_length(sizes, 3 * _FED_AT_ONCE):
                batch = [sessions[row] for row in rows]
                each = (
                    view.for_detector(session.detector, session.prompt, kept[row])
                    for session, row in zip(batch, rows, strict=True)
                )
                states = list(map(torch.cat, zip(*each, strict=True)))
                feed(batch, states, [len(session.positions) for session in batch])

    def projection(
        self, view: View, advance: Callable[[float], None] = lambda amount: None
    ) -> Projection:
        """On the model's device. Its sample is cached too, so that it is read only once."""
        if view.folder not in self._projections:
            folder = self._root / view.folder / "projection"
            saved = next(filter(is_intact, folder.glob("*.safetensors")), None)
            found = Projection(**load_file(saved)) if saved else self._fit(view, folder, advance)
            self._projections[view.folder] = found.to(self._model.device)
        return self._projections[view.folder]

    def _fit(self, view: View, folder: Path, advance: Callable[[float], None]) -> Projection:
        device, by_key = self._model.device, {_key(prompt): prompt for prompt in view.sample}
        unfinished = Shards(folder.with_name("unfinished"), torch.bfloat16)
        missing = unfinished.missing(by_key)
        rows = {key: unfinished.load(key).to(device) for key in by_key.keys() - missing}
        try:
            for batch, ((states, counts),) in self._passes(
                [by_key[k] for k in sorted(missing)], [view]
            ):
                stacked = torch.stack([layer.to(device, torch.bfloat16) for layer in states], dim=1)
                rows |= dict(
                    zip(map(_key, batch), self._finite(stacked).split(counts), strict=True)
                )
                advance(_cost([view], batch))
        except KeyboardInterrupt:  # only then are states of the model's whole width written
            for key in missing & rows.keys():
                unfinished.add(key, rows[key].cpu())
            unfinished.flush()
            raise
        layers = range(len(view.layers))
        projection = Projection.fit(torch.cat([rows[key][:, n] for key in by_key]) for n in layers)
        shutil.rmtree(folder.parent, ignore_errors=True)  # codes mean nothing without their basis
        self._shards.pop(view.folder, None)
        write_shard(folder, vars(projection))
        for key, row in rows.items():
            self._store(view).add(key, projection.codes(row.unbind(1)).cpu())
        self._store(view).flush()
        return projection

    def _missing(
        self, wanted: Iterable[tuple[View, Sequence[Prompt]]]
    ) -> dict[tuple[View, ...], list[Prompt]]:
        views_of: dict[str, dict[View, Prompt]] = defaultdict(dict)
        for view, prompts in wanted:
            by_key = {_key(prompt): prompt for prompt in prompts}
            for key in sorted(self._store(view).missing(by_key)):
                views_of[key][view] = by_key[key]
        groups = defaultdict(list)
        for views in views_of.values():
            groups[tuple(views)].append(next(iter(views.values())))
        return groups

    def _check_room(self, groups: dict[tuple[View, ...], list[Prompt]]) -> int:
        width = text_config(self._model).hidden_size
        size = sum(
            sum(len(positions_of(prompt, view.reads)) for prompt in prompts)
            * len(view.layers)
            * (min(COMPONENTS, width) if view.sample else 2 * width)
            for views, prompts in groups.items()
            for view in views
        )
        with cache_errors(self._root):
            self._root.mkdir(parents=True, exist_ok=True, mode=0o700)
            free = shutil.disk_usage(self._root).free
        if size + _SPARE_BYTES > free:
            raise GuardError(
                f"The hidden states need {decimal(size + _SPARE_BYTES)} in {self._root.parent}, "
                f"but {decimal(free)} are free. Make room, or set GUARDGEN_CACHE to another disk."
            )
        return int(size)

    def _seconds_a_unit(self, groups: dict[tuple[View, ...], list[Prompt]]) -> float:
        """Timed on a quarter of a batch, in which each view does all of its work."""
        views = max(groups, key=lambda views: _cost(views, groups[views]))
        ids = np.arange(3, 3 + min(64, self.limit))
        batch = [Prompt(ids, ids * 0)] * (batch_tokens(self._model) // 4 // len(ids))
        for _ in range(2):  # the first run chooses kernels
            start = time.perf_counter()
            for _, taken in self._passes(batch, views):
                taken[0][0][-1].cpu()
        return (time.perf_counter() - start) / _cost(views, batch)

    def _extract(
        self, prompts: Sequence[Prompt], views: Sequence[View], advance: Callable[[float], None]
    ) -> None:
        try:
            for batch, taken in self._passes(prompts, views):
                for view, (states, counts) in zip(views, taken, strict=True):
                    for prompt, row in zip(
                        batch, self._packed(view, states).split(counts), strict=True
                    ):
                        if view.reads == "slots":  # some may share a token
                            row = row[
                                np.unique(positions_of(prompt, "slots"), return_inverse=True)[1]
                            ]
                        self._store(view).add(_key(prompt), row)
                advance(_cost(views, batch))
        finally:
            for view in views:
                self._store(view).flush()

    def _packed(self, view: View, states: Sequence[torch.Tensor]) -> torch.Tensor:
        if not view.sample:
            return torch.stack([layer.to("cpu", torch.bfloat16) for layer in states], dim=1)
        return self.projection(view).codes(list(map(self._finite, states))).cpu()

    def _finite(self, states: torch.Tensor) -> torch.Tensor:
        if not states.isfinite().all():  # int8 would hide it
            raise UnsupportedError(
                f"The model's hidden states overflow in {self._model.dtype}. Load it in bfloat16 "
                "or float32."
            )
        return states

    def _passes(
        self, prompts: Sequence[Prompt], views: Sequence[View]
    ) -> Iterator[tuple[list[Prompt], list[tuple[list[torch.Tensor], list[int]]]]]:
        """Each batch, with what each view's gatherer took."""

        def begin(rows: list[int]) -> _Gatherers:
            return _Gatherers([prompts[row] for row in rows], views)

        for rows, reader in read_batches(self._model, self._blocks, prompts, begin):
            yield [prompts[row] for row in rows], [each.take() for each in reader.each]

    def _store(self, view: View) -> Shards:
        if view.folder not in self._shards:
            dtype = torch.int8 if view.sample else torch.bfloat16
            self._shards[view.folder] = Shards(self._root / view.folder, dtype)
        return self._shards[view.folder]

    def _fingerprint(self) -> str:
        """Exact states of a fixed input: they change with any weight, adapter, dtype or device."""
        ids, view = np.arange(3, 19), View("last", (len(self._blocks) - 1,))
        ((_, (((states,), _),)),) = self._passes([Prompt(ids, ids * 0)], [view])
        exact = states.to("cpu", torch.bfloat16).float().numpy().tobytes()
        return _digest(f"{self._model.dtype}".encode() + exact)


class _Gatherers:
    def __init__(self, prompts: Sequence[Prompt], views: Sequence[View]) -> None:
        self.layers = sorted({layer for view in views for layer in view.layers})
        self.each = [
            Gatherer(view.layers, [np.unique(positions_of(p, view.reads)) for p in prompts])
            for view in views
        ]

    def fold(self, layer: int, states: torch.Tensor, start: int) -> None:
        for gatherer in self.each:
            if layer in gatherer.layers:
                gatherer.fold(layer, states, start)


def _cost(views: Sequence[View], prompts: Sequence[Prompt]) -> int:
    """Tokens times blocks."""
    depth = 1 + max(view.layers[-1] for view in views)
    return depth * sum(len(prompt) - prompt.preamble for prompt in prompts)


def _key(prompt: Prompt) -> str:
    return _digest(prompt.ids.tobytes() + prompt.turns.tobytes())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
