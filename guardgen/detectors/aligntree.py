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
    """

    name = "aligntree"
    slots = ALL_SLOTS

    def __init__(self, tensors: Tensors) -> None:
        super().__init__(tensors)
        self.layers = tuple(range(int(tensors["depth"])))

    def score(self, states: torch.Tensor) -> np.ndarray:
        features = self.features(states)
        return np.where(np.isfinite(features).all(axis=1), self._vote(features), np.nan)

    def features(self, states: torch.Tensor) -> np.ndarray:
        """`[rows, layers + K]`: the last token's projection at each layer, then the SVMs."""
        arrays = self.on(states.device)
        projections = states[:, LAST_SLOT].float() @ arrays["direction"]
        picked = states[:, arrays["svm.slot"], arrays["svm.layer"]].float()
        queries = ((picked - arrays["svm.mean"]) * arrays["svm.scale"]).transpose(0, 1)
        distances = torch.baddbmm(arrays["norms"], queries, arrays["support"].mT, alpha=-2)
        distances += queries.square().sum(-1, keepdim=True)
        kernel = torch.exp(distances * -arrays["svm.gamma"][:, None, None])
        margins = (kernel @ arrays["weight"])[..., 0].T + arrays["svm.intercept"]
        harm = torch.sigmoid(margins * arrays["svm.platt_slope"] + arrays["svm.platt_offset"])
        return torch.cat([projections, harm], dim=1).cpu().numpy()

    def _vote(self, features: np.ndarray) -> np.ndarray:
        feature, threshold, left, right, value = (
            self.tensors[f"tree.{name}"].numpy()
            for name in ("feature", "threshold", "left", "right", "value")
        )
        rows, trees = np.arange(len(features))[:, None], np.arange(len(feature))
        nodes = np.zeros((len(features), len(trees)), dtype=np.int64)
        for _ in range(int(self.tensors["tree.depth"])):
            goes_left = features[rows, feature[trees, nodes]] <= threshold[trees, nodes]
            nodes = np.where(goes_left, left[trees, nodes], right[trees, nodes])
        return np.asarray(value[trees, nodes].mean(axis=1))

    def _working(self) -> Tensors:
        arrays = {name: t for name, t in self.tensors.items() if not name.startswith("tree.")}
        counts = arrays["svm.count"].tolist()
        support, weight = (
            pad_sequence(list(arrays.pop(name).float().split(counts)), batch_first=True)
            for name in ("svm.support", "svm.weight")
        )
        norms = support.square().sum(-1)[:, None]
        return arrays | {"support": support, "weight": weight[..., None], "norms": norms}
