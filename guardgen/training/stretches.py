"""Prompts as a correction sees them: stretches, each with a logit and a context.

To a detector that reads fixed positions, a prompt is one stretch.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from guardgen.bundle.rehearsal import Rehearsal, packed
from guardgen.data.examples import draw
from guardgen.detectors.base import Detector, SlotDetector, logit
from guardgen.detectors.corrections import unit_scale
from guardgen.detectors.tokenscan import TokenScan
from guardgen.training.activations import View
from guardgen.training.dataset import Dataset

# By (held out, unsafe). Held-out safe rows are the most like real traffic.
_REHEARSED = {(True, False): 1000, (True, True): 500, (False, False): 500, (False, True): 1000}
_OTHER_STRETCHES = 3  # of a safe row, beside its worst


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
    if isinstance(detector, SlotDetector):
        pairs = [
            (
                logit(detector.score(batch)),
                unit_scale(detector.context_states(batch).float()).numpy(),
            )
            for batch in data.slot_batches(detector, view)
        ]
        return Stretches(np.arange(len(data)), *map(np.concatenate, zip(*pairs, strict=True)))
    assert isinstance(detector, TokenScan)
    rows = []
    for row, (logits, contexts) in enumerate(_scanned(data, detector, view)):
        kept = np.arange(len(logits))
        if thinned:  # an unsafe row's other stretches may well be harmless
            others = kept[:: max(detector.reach, len(kept) // _OTHER_STRETCHES)]
            kept = np.union1d(logits.argmax(), others[: _OTHER_STRETCHES * (not data.labels[row])])
        rows.append((np.full(len(kept), row), logits[kept], contexts[kept]))
    return Stretches(*map(np.concatenate, zip(*rows, strict=True)))


def rehearsal_of(data: Dataset, detector: Detector, view: View) -> Rehearsal:
    held_out = np.array([example.part == "calibration" for example in data.examples])
    order = np.argsort([draw("rehearsal", example.messages) for example in data.examples])
    rows = np.concatenate([
        order[(held_out[order] == held) & (data.labels[order] == unsafe)][:count]
        for (held, unsafe), count in _REHEARSED.items()
    ])  # fmt: skip
    stretches = stretches_of(data.select(rows), detector, view, thinned=True)
    return Rehearsal(
        unsafe=torch.from_numpy(data.labels[rows]),
        held_out=torch.from_numpy(held_out[rows]),
        row=torch.from_numpy(stretches.row).int(),
        logit=torch.from_numpy(stretches.logit).float(),
        **packed(stretches.context),
    )


def _scanned(data: Dataset, scan: TokenScan, view: View) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each example, the stretches of the turns that its label is about."""
    for example, prompt, states in zip(data.examples, data.prompts, data.states(view), strict=True):
        by_layer = [states[:, view.layers.index(layer)] for layer in scan.layers]
        heads, directions = scan.encode(by_layer), unit_scale(by_layer[-1].float())
        turns = prompt.turns[prompt.preamble :]
        labelled = {s.turn for s in example.spans if s.row.unsafe == example.decisive.row.unsafe}
        masks = [turns == turn for turn in sorted(labelled) if turn in turns]
        logits, contexts = [], []
        # Turns are numbered otherwise where a template hides which text came from which message.
        for mask in map(torch.from_numpy, masks or [turns == turns.max()]):
            logits.append(scan.stretch_logits(heads[mask].numpy()))
            reach = min(scan.reach, int(mask.sum()))
            contexts.append(directions[mask].unfold(0, reach, 1).mean(2).numpy())
        yield np.concatenate(logits), np.concatenate(contexts)
