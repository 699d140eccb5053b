"""A bundle in memory, and its files."""

import hashlib
import json
import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import safetensors.torch
import torch

from guardgen.bundle.card import render_card
from guardgen.bundle.folders import check_writable, resolve
from guardgen.bundle.hub import upload
from guardgen.bundle.manifest import (
    CARD,
    MANIFEST,
    WEIGHTS,
    Manifest,
    checksum,
    damaged,
    read_verified,
)
from guardgen.bundle.reference import ReferenceSet
from guardgen.bundle.saving import replace_folder
from guardgen.detectors.base import Detector
from guardgen.detectors.registry import DETECTORS

_REFERENCE = "rehearsal."  # its prefix in the file


@dataclass(frozen=True, repr=False, eq=False)
class Bundle:
    """A trained detector with its thresholds, bound to one model."""

    manifest: Manifest
    detector: Detector
    canary_states: torch.Tensor  # [tokens, width]
    unsafe_scores: torch.Tensor  # of held-out unsafe rows: what any threshold would catch
    # Format 1 has none of these:
    reference: ReferenceSet | None = None
    baseline: dict[str, torch.Tensor] = field(default_factory=dict)  # with its `threshold`
    seen: torch.Tensor | None = None  # hashes of the texts that it was made from

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        local_files_only: bool = False,
    ) -> "Bundle":
        """Open a folder, or download a Hub repository: `"owner/name"` or `"owner/name@v1"`."""
        folder = resolve(
            path,
            revision=revision,
            token=token,
            cache_dir=cache_dir,
            local_files_only=local_files_only,
        )
        manifest, weights = read_verified(folder)
        try:
            tensors = safetensors.torch.load(weights)
            detector = DETECTORS[manifest.detector](_under("detector.", tensors))
            reference = ReferenceSet(**own) if (own := _under(_REFERENCE, tensors)) else None
            canaries, unsafe = tensors["canary_states"], tensors["unsafe_scores"]
            baseline, seen = _under("baseline.", tensors), tensors.get("seen")
            return cls(manifest, detector, canaries, unsafe, reference, baseline, seen)
        except (KeyError, TypeError, safetensors.SafetensorError) as error:
            raise damaged(folder, f"{WEIGHTS} lacks an array ({error})") from None

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the folder `path`. Only `overwrite=True` replaces a bundle that is there."""
        replace_folder(check_writable(path, overwrite=overwrite), self._files())

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool = True,
        overwrite: bool = False,
        token: str | None = None,
    ) -> str:
        """Upload the bundle with its card, and return its pinned name, `"owner/name@commit"`.

        Only `private=False` creates a public repository, or writes to one.
        """
        files, message = self._files(), f"Upload {self!r}"
        return upload(repo_id, files, message, private=private, overwrite=overwrite, token=token)

    @cached_property
    def identity(self) -> str:
        """The checksum in its manifest."""
        return checksum(self._fields(), self._weights())

    @cached_property
    def scorer(self) -> str:
        """Equal for bundles that give the same scores, whatever their thresholds."""
        return hashlib.sha256(self._weights()).hexdigest()[:16]

    def __repr__(self) -> str:
        return f"Bundle({self.manifest.detector} for {self.manifest.model.name})"

    def _files(self) -> dict[str, bytes]:
        manifest = json.dumps(self._fields() | {"checksum": self.identity}, indent=1)
        card = render_card(self.manifest)
        return {WEIGHTS: self._weights(), MANIFEST: f"{manifest}\n".encode(), CARD: card.encode()}

    def _fields(self) -> dict[str, Any]:
        # Without the later fields, an older bundle keeps the identity that its audit logs name.
        later = ("tuning", "layers", "template_options")
        unused = {name for name in later if not getattr(self.manifest, name)}
        return self.manifest.model_dump(mode="json", exclude=unused)

    def _weights(self) -> bytes:
        tensors = {f"detector.{name}": tensor for name, tensor in self.detector.tensors.items()}
        if self.reference is not None:
            tensors |= {_REFERENCE + n: t for n, t in vars(self.reference).items() if t is not None}
        tensors |= {f"baseline.{name}": tensor for name, tensor in self.baseline.items()}
        tensors |= {} if self.seen is None else {"seen": self.seen}
        tensors |= {"canary_states": self.canary_states, "unsafe_scores": self.unsafe_scores}
        return safetensors.torch.save({name: t.contiguous() for name, t in tensors.items()})


def _under(prefix: str, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
