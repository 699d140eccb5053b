"""The categories of a bundle that share one set of thresholds."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from guardgen.bundle.manifest import FORMAT, Threshold
from guardgen.bundle.store import Bundle
from guardgen.errors import InputError


@dataclass(frozen=True)
class Scope:
    """One `category`, or else all that are not `off` and have no thresholds of their own."""

    bundle: Bundle
    category: str | None = None
    off: Collection[str] = ()

    @cached_property
    def categories(self) -> list[str]:
        apart = {*self.bundle.manifest.category_thresholds, *self.off}
        shared = [name for name in self.bundle.detector.outputs if name not in apart]
        if not (self.category or shared):
            raise InputError("No category uses the general thresholds. Name one with --category.")
        return [self.category] if self.category else shared

    @cached_property
    def held_out(self) -> tuple[np.ndarray | None, np.ndarray]:
        """The scores of safe rows, which format 1 lacks, and of unsafe rows of these kinds."""
        outputs, all_unsafe = self.bundle.detector.outputs, self.bundle.unsafe_scores.numpy()
        if self.bundle.reference is None:
            return None, all_unsafe
        safe, unsafe = self.bundle.reference.held_out_scores([*map(outputs.index, self.categories)])
        return safe, all_unsafe if len(self.categories) == len(outputs) else unsafe

    def threshold(self, preset: str = "default") -> float:
        return self.bundle.manifest.threshold(preset, self.category)

    def with_thresholds(self, thresholds: Mapping[str, Threshold], **others: object) -> Bundle:
        """`others` are further fields of the manifest."""
        manifest = self.bundle.manifest
        update: dict[str, object] = {"thresholds": thresholds}
        if self.category:
            own = manifest.category_thresholds | {
                self.category: manifest.thresholds | {**thresholds}
            }
            update = {"category_thresholds": own, "format": FORMAT}
        update |= {"evaluation": {}, **others}
        return replace(self.bundle, manifest=manifest.model_copy(update=update))
