"""AlignTree: a random forest over refusal-direction projections and RBF SVM probabilities."""

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from guardgen.detectors.base import SlotDetector, Tensors
from guardgen.detectors.slots import ALL_SLOTS, LAST_SLOT


class AlignTree(SlotDetector):
    """Arrays, for K SVMs and T trees:

    - `direction` `[width]`, of unit length, and `depth` `[]`, the model's number of blocks.
    - `svm.slot`, `svm.layer`, `svm.count`, `svm.gamma`, `svm.intercept`, `svm.platt_slope` and
      `svm.platt_offset`, each `[K]`; `svm.mean` and `svm.scale`, `[K, width]`; and, one SVM after
      another, `svm.support` `[vectors, width]` in int8 and `svm.weight` `[vectors]`.
    - `tree.feature`, `tree.threshold`, `tree.left`, `tree.right` and `tree.value`, each
      `[T, nodes]`, and `tree.depth` `[]`. A leaf is its own child.
    - For plots only: `svm.accuracy` `[slots, depth]` and `tree.importance` `[features]`.

    An ablation may lack the direction or the SVMs, have `direction` `[directions, width]`, or
    have linear SVMs, with `svm.normal` `[K, width]` in place of support vectors.
    """

    name = "aligntree"
    slots = ALL_SLOTS

    def __init__(self, tensors: Tensors) -> None:
        super().__init__(tensors)
        self.layers = tuple(range(int(tensors["depth"])))

    def fitted_score(self, features: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(features).all(axis=1), self._vote(features), np.nan)

    def features(self, states: torch.Tensor) -> torch.Tensor:
        """`[rows, layers + K]`: the last token's projection at each layer, then the SVMs."""
        arrays, signals = self.on(states.device), []
        if "direction" in arrays:
            signals.append(torch.inner(arrays["direction"], states[:, LAST_SLOT].float()))
            signals[0] = signals[0].transpose(0, 1).flatten(1)
        if "svm.slot" in arrays:
            picked = states[:, arrays["svm.slot"], arrays["svm.layer"]]
            margins = _margins(arrays, (picked - arrays["svm.mean"]) * arrays["svm.scale"])
            margins += arrays["svm.intercept"]
            signals.append(
                torch.sigmoid(margins * arrays["svm.platt_slope"] + arrays["svm.platt_offset"])
            )
        return torch.cat(signals, dim=1)

    def _vote(self, features: np.ndarray) -> np.ndarray:
        feature, threshold, left, right, value = (
            self.tensors[f"tree.{name}"].numpy()
            for name in ("feature", "threshold", "left", "right", "value")
        )
        rows, trees = np.arange(len(features))[:, None], np.arange(len(feature))
        nodes = np.zeros((len(features), len(trees)), dtype=np.int64)
        for _ in range(self.tensors["tree.depth"].numpy()):
            goes_left = features[rows, feature[trees, nodes]] <= threshold[trees, nodes]
            nodes = np.where(goes_left, left[trees, nodes], right[trees, nodes])
        return np.asarray(value[trees, nodes].mean(axis=1))

    def _working(self) -> Tensors:
        arrays = {name: t for name, t in self.tensors.items() if not name.startswith("tree.")}
        if "direction" in arrays:
            arrays["direction"] = torch.atleast_2d(arrays["direction"])
        if "svm.support" not in arrays:
            return arrays
        counts = arrays["svm.count"].tolist()
        support, weight = (
            pad_sequence(list(arrays.pop(name).float().split(counts)), batch_first=True)
            for name in ("svm.support", "svm.weight")
        )
        norms = support.square().sum(-1)[:, None]
        return arrays | {"support": support, "weight": weight[..., None], "norms": norms}


def _margins(arrays: Tensors, queries: torch.Tensor) -> torch.Tensor:
    """`[rows, K, width]` to `[rows, K]`, without the intercepts."""
    if "svm.normal" in arrays:
        return (queries * arrays["svm.normal"]).sum(-1)
    queries = queries.transpose(0, 1)
    distances = torch.baddbmm(arrays["norms"], queries, arrays["support"].mT, alpha=-2)
    distances += queries.square().sum(-1, keepdim=True)
    kernel = torch.exp(distances * -arrays["svm.gamma"][:, None, None])
    return (kernel @ arrays["weight"])[..., 0].T
