"""Prompts as a correction sees them: stretches, each with a logit and a context.

To a detector that reads fixed positions, a prompt is one stretch.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from guardgen.bundle.reference import ReferenceSet, packed, worst_by_row
from guardgen.data.examples import draw
from guardgen.detectors.base import Detector
from guardgen.training.activations import View
from guardgen.training.dataset import Dataset

# By (held out, unsafe). Held-out safe rows are the most like real traffic.
_REFERENCE_ROWS = {
    (True, False): 2000,
    (True, True): 500,
    (False, False): 2000,
    (False, True): 1000,
}
# Tokens between the stretches that are kept of a safe row, beside its worst.
_STRIDES = {"prompt": 8, "reply": 64}
_LONG_STRIDE = 16  # of the long prompts, which would otherwise double the reference set


@dataclass(frozen=True)
class Stretches:
    row: np.ndarray  # [stretches], ascending from 0
    logit: np.ndarray  # [stretches, outputs], or [stretches] of some of them
    context: np.ndarray  # [stretches, width]

    def __add__(self, other: "Stretches") -> "Stretches":
        rows = (self.row, other.row + self.rows)
        parts = (rows, (self.logit, other.logit), (self.context, other.context))
        return Stretches(*map(np.concatenate, parts))

    @property
    def rows(self) -> int:
        return int(self.row.max(initial=-1)) + 1

    def worst(self, shift: np.ndarray | float = 0) -> np.ndarray:
        """Each row's logit, after `shift` on each stretch."""
        return worst_by_row(self.row, self.logit + shift)

    def beyond(self, limits: np.ndarray, outputs: np.ndarray) -> "Stretches":
        """With one logit: the furthest that any of some outputs is above its limit."""
        return replace(self, logit=(self.logit - limits)[:, outputs].max(1))

    def of_rows(self, chosen: np.ndarray) -> "Stretches":
        kept = chosen[self.row]
        return Stretches(chosen.cumsum()[self.row[kept]] - 1, self.logit[kept], self.context[kept])


def kept_stretches(reference: ReferenceSet) -> Stretches:
    return Stretches(reference.row.numpy(), reference.logits, reference.contexts())


def stretches_of(data: Dataset, detector: Detector, view: View, *, thinned: bool) -> Stretches:
    """Of the turns that each example's label is about."""
    readings = [(row, prompt) for row, prompts in enumerate(data.readings) for prompt in prompts]
    parts, usual = [], _STRIDES[detector.stage]
    cached = data.cache.read(view, [prompt for _, prompt in readings])
    for (row, prompt), states in zip(readings, cached, strict=True):
        spans, unsafe = data.examples[row].spans, data.labels[row]
        turns = sorted(
            {s.turn for s in spans if s.row.unsafe == unsafe} & set(prompt.turns.tolist())
        )
        if not turns and prompt is not data.prompts[row]:
            continue
        own = view.for_detector(detector, prompt, states)
        logits, contexts = detector.stretches(prompt, own, turns or [int(prompt.turns.max())])
        kept = np.arange(len(logits))
        if thinned:  # an unsafe row's other stretches may well be harmless
            harm, others = np.hsplit(logits, [len(detector.harms)])
            peaks = np.r_[harm.max(1).argmax(), others.argmax(0)]
            stride = _LONG_STRIDE if data.examples[row].part == "reference" else usual
            kept = logits.max(1).argmax()[None] if unsafe else np.union1d(peaks, kept[::stride])
        parts.append((np.full(len(kept), row), logits[kept], contexts[kept]))
    return Stretches(*map(np.concatenate, zip(*parts, strict=True)))


def reference_set(data: Dataset, detector: Detector, view: View) -> ReferenceSet:
    held_out = np.array([example.held_out for example in data.examples])
    order = np.argsort([  # the rows that are there for nothing else come first
        draw("reference", example.messages) - (example.part == "reference")
        for example in data.examples
    ])  # fmt: skip
    rows = np.concatenate([
        order[(held_out[order] == held) & (data.labels[order] == unsafe)][:count]
        for (held, unsafe), count in _REFERENCE_ROWS.items()
    ])  # fmt: skip
    stretches = stretches_of(data.select(rows), detector, view, thinned=True)
    return ReferenceSet(
        unsafe=torch.from_numpy(data.labels[rows]),
        held_out=torch.from_numpy(held_out[rows]),
        row=torch.from_numpy(stretches.row).int(),
        logit=torch.from_numpy(stretches.logit).float(),
        **packed(stretches.context),
    )
