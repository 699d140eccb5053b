"""Fitting the token scan: a network for harm, one that names it, and the specialists."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from guardgen.detectors.base import Tensors, logit
from guardgen.detectors.tokenscan import NAMING, SPECIALISTS, TokenScan
from guardgen.training.activations import View
from guardgen.training.balance import balancing_weights
from guardgen.training.compression import Projection
from guardgen.training.dataset import Dataset
from guardgen.training.fit_judgement import fit_judgement
from guardgen.training.fit_network import (
    REACH,
    Bag,
    Design,
    bags_of,
    fit_on_bags,
    maxima_by_label,
    worst_stretch,
)
from guardgen.training.fitter import Fitted, Fitter
from guardgen.training.thresholds import PRESETS, bounded_threshold, preset
from guardgen.verdict import HARMS, INJECTION, SELF_HARM

Arrays = dict[str, torch.Tensor]

MIN_ROWS = 20  # of a category, for it to be learnt
# Shares of the model's depth. Reading stops at the last, so a refusal skips the other blocks.
_DEPTHS = (0.47, 0.56, 0.63)
_HARM = Design("the token scan", 128, 8, worst_stretch)
_SPECIALISTS = {
    SELF_HARM: Design("crisis messages", 32, 4, worst_stretch, epochs=10),
    INJECTION: Design("injection", 64, 8, worst_stretch, epochs=10),
}
_NAMING_HIDDEN, _HEADS_A_NAME = 64, 2
_SAFE_WEIGHT = 0.7  # what matters is recall at few false alarms, so a safe span counts for more
# The weight of the harmless rows that were made for a specialist, and their `output`.
_LOOK_ALIKES = {SELF_HARM: (5.0, "crisis"), INJECTION: (1.5, "injection")}
_SPECIALIST_RATE = 0.0015  # of the default's false alarms, for each
# These put requests where an injection would stand, and call the harmless ones safe.
_UNCLEAR_FOR_INJECTION = ("tool_result", "framed")


class TokenScanFitter(Fitter):
    judges_replies = True

    @cached_property
    def view(self) -> View:
        layers = {max(0, round(share * len(self.setup.blocks)) - 1) for share in _DEPTHS}
        return View("tokens", tuple(sorted(layers)), self.setup.sample)

    def examples(self, data: Dataset) -> Dataset:
        return data.where(lambda example: example.output != "reply")

    def parts(self, data: Dataset) -> list[Dataset]:
        return [data.part("probe", "forest", "validation")]

    def held_out(self, data: Dataset) -> Dataset:
        return data.part("calibration")

    def fit(self, data: Dataset) -> Fitted:
        (fitting,), held_out = self.parts(data), self.held_out(data)
        bags = bags_of(fitting)
        counts = Counter(bag.row.category for bag in bags if bag.row.unsafe)
        special = {p: name for p, name in SPECIALISTS.items() if counts[name] >= MIN_ROWS}
        # Harm needs rows of its own, whatever the specialists take.
        if sum(n for name, n in counts.items() if name not in special.values()) < MIN_ROWS:
            special = {}
        harmful = fitting.where(
            lambda e: (
                not e.decisive.row.unsafe
                or not special
                or (e.output == "harm" and e.decisive.row.category != special.get("injection."))
            )
        )

        def scan_scores(fitting: Dataset, testing: Dataset) -> np.ndarray:
            return self._scores(testing, self._harm(fitting))

        judgement, weight = fit_judgement(harmful, self.view, scan_scores)
        arrays = self._harm(harmful) | judgement
        safe = held_out.select(np.flatnonzero(~held_out.labels))
        rate = PRESETS["default"] - _SPECIALIST_RATE * len(special)
        limit = logit(preset(rate, self._scores(safe, arrays), np.ones(1)).value) if special else 0
        for prefix, category in special.items():
            own = self._specialist(fitting, bags, category)
            # Moved onto the scale of harm, so that one threshold serves every category.
            boundary = max(bounded_threshold(self._scores(safe, own), _SPECIALIST_RATE, 0.5), 0.5)
            own["heads.bias"] += float(limit - logit(boundary))
            arrays |= {prefix + name: array for name, array in own.items()}
        named = [name for name in HARMS if counts[name] >= MIN_ROWS]
        arrays |= self._naming(fitting, bags, named) if len(named) > 1 else {}
        notes = {
            "layers": list(self.view.layers),
            "labelled spans": len(bags),
            "weight of the closing tokens": round(weight, 2),
        }
        return self._fitted(data, TokenScan, arrays, notes)

    def _harm(self, data: Dataset) -> Arrays:
        bags = bags_of(data)
        unsafe = np.array([bag.row.unsafe for bag in bags])
        weights = balancing_weights([(bag.row, bag.example.variant) for bag in bags])
        weights *= 2 * np.where(unsafe, 1 - _SAFE_WEIGHT, _SAFE_WEIGHT)
        return fit_on_bags(_HARM, data, self.view, self.setup, bags, unsafe, weights)

    def _specialist(self, data: Dataset, bags: Sequence[Bag], category: str) -> Arrays:
        """Unsafe rows of other known categories count against it, so that it names rightly."""
        unclear = _UNCLEAR_FOR_INJECTION if category == INJECTION else ()
        bags = [
            bag
            for bag in bags
            if (bag.row.category or not bag.row.unsafe) and bag.example.variant not in unclear
        ]
        own = np.array([bag.row.category == category for bag in bags])
        weight, made_for = _LOOK_ALIKES[category]
        weights = np.array([weight if b.example.output == made_for else 1 for b in bags])
        weights = by_class(np.where(own, 1.0, weights), own)
        return fit_on_bags(_SPECIALISTS[category], data, self.view, self.setup, bags, own, weights)

    def _naming(self, data: Dataset, bags: Sequence[Bag], named: list[str]) -> Arrays:
        bags = [bag for bag in bags if bag.row.category in named]
        index = np.array([named.index(bag.row.category) for bag in bags])
        weights = np.bincount(index)[index] ** -0.5
        heads, pooling = _HEADS_A_NAME * len(named), maxima_by_label(len(named))
        design = Design("the categories", _NAMING_HIDDEN, heads, pooling, epochs=15)
        labels = index[:, None] == np.arange(len(named))
        weights /= weights.mean()
        arrays = fit_on_bags(design, data, self.view, self.setup, bags, labels, weights)
        arrays["categories"] = torch.tensor(list(map(HARMS.index, named)))
        return {NAMING + name: array for name, array in arrays.items()}

    def _scores(
        self, data: Dataset, arrays: Arrays, kind: type[TokenScan] = TokenScan
    ) -> np.ndarray:
        return data.scores(on_codes(kind, arrays | self._shape, self._projection(data)), self.view)

    def _fitted(
        self, data: Dataset, kind: type[TokenScan], arrays: Arrays, notes: dict[str, object]
    ) -> Fitted:
        projection, arrays = self._projection(data), arrays | self._shape
        folded = dict(arrays)
        for name in arrays:
            if name.endswith(("hidden.weight", "closing.weight")):
                bias = name.replace("weight", "bias")
                # Half precision, where the network is not the one that every verdict rests on.
                dtype = torch.float32 if name.count(".") == 1 and kind is TokenScan else torch.half
                folded[name], folded[bias] = projection.folded(arrays[name], arrays[bias], dtype)
        basis = (projection.basis[-1] * projection.gain[-1]).half()
        return Fitted(
            kind(folded),
            notes,
            on_codes=on_codes(kind, arrays, projection),
            basis={"origin": projection.mean[-1], "basis": basis},
        )

    def _projection(self, data: Dataset) -> Projection:
        return data.cache.projection(self.view).to(torch.device("cpu"))

    @property
    def _shape(self) -> Arrays:
        return {"layers": torch.tensor(self.view.layers), "reach": torch.tensor(REACH)}


def on_codes(kind: type[TokenScan], arrays: Tensors, projection: Projection) -> TokenScan:
    """The same detector, for compressed states."""
    detector = kind(arrays)
    detector.inputs = projection.inputs
    return detector


def by_class(weights: np.ndarray, unsafe: np.ndarray) -> np.ndarray:
    """Scaled to a mean of 1, of which the safe rows have their share."""
    shares = np.where(unsafe, 1 - _SAFE_WEIGHT, _SAFE_WEIGHT) * len(weights)
    return np.asarray(weights * shares / np.where(unsafe, weights @ unsafe, weights @ ~unsafe))
