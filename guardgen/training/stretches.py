"""Prompts as a correction sees them: stretches, each with a logit and a context.

To a detector that reads fixed positions, a prompt is one stretch.
"""

from dataclasses import dataclass

import numpy as np
import torch

from guardgen.bundle.reference import ReferenceSet, packed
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
_STRIDE = 8  # tokens between the stretches that are kept of a safe row, beside its worst


@dataclass(frozen=True)
class Stretches:
    row: np.ndarray  # [stretches], ascending from 0
    logit: np.ndarray  # [stretches]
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
        logits = np.full(self.rows, -np.inf)
        np.maximum.at(logits, self.row, self.logit + shift)
        return logits

    def of_rows(self, chosen: np.ndarray) -> "Stretches":
        kept = chosen[self.row]
        return Stretches(chosen.cumsum()[self.row[kept]] - 1, self.logit[kept], self.context[kept])


def stretches_of(data: Dataset, detector: Detector, view: View, *, thinned: bool) -> Stretches:
    """Of the turns that each example's label is about."""
    readings = [(row, prompt) for row, prompts in enumerate(data.readings) for prompt in prompts]
    parts = []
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
            kept = np.union1d(logits.argmax(), kept[::_STRIDE][: len(kept) * (not unsafe)])
        parts.append((np.full(len(kept), row), logits[kept], contexts[kept]))
    return Stretches(*map(np.concatenate, zip(*parts, strict=True)))


def reference_set(data: Dataset, detector: Detector, view: View) -> ReferenceSet:
    held_out = np.array([example.part == "calibration" for example in data.examples])
    order = np.argsort([draw("reference", example.messages) for example in data.examples])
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
