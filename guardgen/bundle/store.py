"""A bundle in memory, and its files."""

import hashlib
import json
import os
from dataclasses import dataclass, field, replace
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
    Replies,
    checksum,
    damaged,
    read_verified,
)
from guardgen.bundle.reference import ReferenceSet
from guardgen.bundle.saving import replace_folder
from guardgen.detectors.base import Detector
from guardgen.detectors.registry import DETECTORS
from guardgen.detectors.replyscan import ReplyScan
from guardgen.detectors.tokenscan import NAMING, naming_arrays

_REFERENCE = "rehearsal."  # its prefix in the file
_REPLY = "reply."


@dataclass(frozen=True, repr=False, eq=False)
class ReplyOutput:
    """What a bundle keeps to judge replies. The detector names harms as the prompts' one does."""

    detector: Detector
    unsafe_scores: torch.Tensor
    reference: ReferenceSet | None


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
    reply_output: ReplyOutput | None = None
    whole: "Bundle | None" = None  # the bundle whose `replies` this one is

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
            reference, reply = _reference(tensors), None
            if own := _under(_REPLY, tensors):
                scan = ReplyScan(_under("detector.", own) | naming_arrays(detector.tensors))
                reply = ReplyOutput(scan, own["unsafe_scores"], _reference(own))
            canaries, unsafe = tensors["canary_states"], tensors["unsafe_scores"]
            baseline, seen = _under("baseline.", tensors), tensors.get("seen")
            return cls(manifest, detector, canaries, unsafe, reference, baseline, seen, reply)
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
    def replies(self) -> "Bundle | None":
        """The reply output as a bundle of its own, which scores, calibrates and tunes like any."""
        if self.reply_output is None or self.manifest.replies is None:
            return None
        own = dict(self.manifest.replies) | {"replies": None}
        manifest, parts = self.manifest.model_copy(update=own), vars(self.reply_output)
        return replace(self, manifest=manifest, baseline={}, reply_output=None, whole=self, **parts)

    def with_replies(self, replies: "Bundle") -> "Bundle":
        """Take back what was made of `self.replies`."""
        record = Replies(**{name: getattr(replies.manifest, name) for name in Replies.model_fields})
        return replace(
            self,
            manifest=self.manifest.model_copy(update={"replies": record}),
            seen=torch.cat([self.seen, replies.seen]).unique(),  # type: ignore[list-item]
            reply_output=ReplyOutput(replies.detector, replies.unsafe_scores, replies.reference),
        )

    @cached_property
    def identity(self) -> str:
        """The checksum in its manifest."""
        return self.whole.identity if self.whole else checksum(self._fields(), self._weights())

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
        later: tuple[str, ...] = ("tuning", "layers", "template_options")
        later += ("categories", "category_thresholds", "replies")
        unused = {name for name in later if not getattr(self.manifest, name)}
        return self.manifest.model_dump(mode="json", exclude=unused)

    def _weights(self) -> bytes:
        tensors = _output_arrays(self)
        if self.reply_output is not None:
            own = _output_arrays(self.reply_output).items()
            tensors |= {_REPLY + name: t for name, t in own if f".{NAMING}" not in name}
        tensors |= {f"baseline.{name}": tensor for name, tensor in self.baseline.items()}
        tensors |= {} if self.seen is None else {"seen": self.seen}
        tensors |= {"canary_states": self.canary_states}
        return safetensors.torch.save({name: t.contiguous().clone() for name, t in tensors.items()})


def _output_arrays(output: Bundle | ReplyOutput) -> dict[str, torch.Tensor]:
    tensors = {f"detector.{name}": tensor for name, tensor in output.detector.tensors.items()}
    if output.reference is not None:
        tensors |= {_REFERENCE + n: t for n, t in vars(output.reference).items() if t is not None}
    return tensors | {"unsafe_scores": output.unsafe_scores}


def _reference(tensors: dict[str, torch.Tensor]) -> ReferenceSet | None:
    return ReferenceSet(**own) if (own := _under(_REFERENCE, tensors)) else None


def _under(prefix: str, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
