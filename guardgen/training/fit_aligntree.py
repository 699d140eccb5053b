"""Fitting AlignTree: a direction and SVMs on one part of the data, the forest on another."""

from typing import Any

import numpy as np
import torch
from sklearn.ensemble import RandomForestClassifier
from torch.nn.utils.rnn import pad_sequence

from guardgen.detectors.aligntree import AlignTree
from guardgen.training.activations import View
from guardgen.training.dataset import Dataset
from guardgen.training.direction import choose_directions
from guardgen.training.fitter import FOREST_ROWS, VALIDATION_ROWS, Fitted, Fitter
from guardgen.training.svms import fit_svms
from guardgen.training.thresholds import f_beta_threshold

# Support vectors make up the bundle's size and the cost of scoring, so the SVMs' rows are capped.
_SVM_ROWS = 630
# The paper's Table 3: how many directions each variant has, and its SVMs' kernel.
ABLATIONS = {
    "refusal": (1, None),
    "svm": (0, "rbf"),
    "multi-refusal": (7, None),
    "linear": (1, "linear"),
}


class AlignTreeFitter(Fitter):
    def fit(self, data: Dataset) -> Fitted:
        probe, forest_rows, validation = self.parts(data)
        directions, kernel = ABLATIONS.get(self.setup.ablation or "", (1, "rbf"))
        arrays = {"depth": torch.tensor(len(self.setup.blocks))}
        notes: dict[str, Any] = {"ablation": self.setup.ablation} if self.setup.ablation else {}
        if directions:
            chosen, how = choose_directions(self.setup, self.view, probe, validation, directions)
            arrays["direction"], notes = chosen.squeeze(0), notes | how
        if kernel:
            arrays |= fit_svms(self.setup, self.view, probe, validation, kernel == "linear")

        signals = AlignTree(arrays)
        forest = RandomForestClassifier(
            n_estimators=50, max_depth=6, min_samples_split=5, random_state=self.setup.seed
        )
        weights = None if self.setup.paper else forest_rows.weights
        forest.fit(self._features(signals, forest_rows), forest_rows.labels, sample_weight=weights)
        scores = forest.predict_proba(self._features(signals, validation))[:, 1]
        threshold = f_beta_threshold(scores, validation.labels), "best F-beta (0.2) on validation"
        notes |= {
            "SVM rows": len(probe),
            "forest rows": len(forest_rows),
            "support vectors": len(arrays.get("svm.support", ())),
        }
        return Fitted(AlignTree(arrays | export_forest(forest)), notes, threshold)

    @property
    def view(self) -> View:
        return View("slots", tuple(range(len(self.setup.blocks))))

    def parts(self, data: Dataset) -> tuple[Dataset, Dataset, Dataset]:
        return (
            data.part("probe").sample(_SVM_ROWS),
            data.part("forest").sample(FOREST_ROWS),
            data.part("validation").sample(VALIDATION_ROWS),
        )

    def _features(self, signals: AlignTree, data: Dataset) -> np.ndarray:
        return torch.cat(list(map(signals.features, data.batches(self.view)))).numpy()


def export_forest(forest: RandomForestClassifier) -> dict[str, torch.Tensor]:
    trees = [estimator.tree_ for estimator in forest.estimators_]

    def children(nodes: np.ndarray) -> np.ndarray:
        return np.where(nodes < 0, np.arange(len(nodes)), nodes)

    columns = {
        "feature": [tree.feature.clip(0) for tree in trees],
        "threshold": [tree.threshold for tree in trees],
        "left": [children(tree.children_left) for tree in trees],
        "right": [children(tree.children_right) for tree in trees],
        "value": [tree.value[:, 0, 1] for tree in trees],
    }
    arrays = {
        f"tree.{name}": pad_sequence([torch.tensor(nodes) for nodes in column], batch_first=True)
        for name, column in columns.items()
    }
    return {name: t if t.is_floating_point() else t.short() for name, t in arrays.items()} | {
        "tree.depth": torch.tensor(max(tree.max_depth for tree in trees)),
        "tree.importance": torch.tensor(forest.feature_importances_, dtype=torch.float32),
    }
