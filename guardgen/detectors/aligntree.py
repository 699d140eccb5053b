"""AlignTree: a random forest over refusal-direction projections and RBF SVM probabilities."""

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from guardgen.detectors.base import SlotDetector, Tensors


class Signals(nn.Module):
    """What the forest is fitted on and votes on.

    `[rows, slots, layers, width]` to `[rows, layers + K]`: the last token's projection at each
    layer, then the SVMs' probabilities.
    """

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        arrays = {name[4:]: t for name, t in tensors.items() if name.startswith("svm.")}
        if "support" in arrays:
            counts = arrays["count"].tolist()
            support, weight = (
                pad_sequence(list(arrays[name].float().split(counts)), batch_first=True)
                for name in ("support", "weight")
            )
            norms = support.square().sum(-1)[:, None]
            arrays |= {"support": support, "weight": weight[..., None], "norms": norms}
        if "direction" in tensors:
            arrays["direction"] = torch.atleast_2d(tensors["direction"])
        for name, tensor in arrays.items():
            self.register_buffer(name, tensor)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        arrays, signals = dict(self.named_buffers(remove_duplicate=False)), []
        if "direction" in arrays:
            along = torch.inner(arrays["direction"], states[:, -1].float())
            signals.append(along.transpose(0, 1).flatten(1))
        if "slot" in arrays:
            picked = states[:, arrays["slot"], arrays["layer"]]
            margins = _margins(arrays, (picked - arrays["mean"]) * arrays["scale"])
            margins += arrays["intercept"]
            signals.append(torch.sigmoid(margins * arrays["platt_slope"] + arrays["platt_offset"]))
        return torch.cat(signals, dim=1)


def _margins(arrays: Tensors, queries: torch.Tensor) -> torch.Tensor:
    """`[rows, K, width]` to `[rows, K]`, without the intercepts."""
    if "normal" in arrays:
        return (queries * arrays["normal"]).sum(-1)
    queries = queries.transpose(0, 1)
    distances = torch.baddbmm(arrays["norms"], queries, arrays["support"].mT, alpha=-2)
    distances += queries.square().sum(-1, keepdim=True)
    kernel = torch.exp(distances * -arrays["gamma"][:, None, None])
    return (kernel @ arrays["weight"])[..., 0].T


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
    reads = "slots"

    def __init__(self, tensors: Tensors) -> None:
        super().__init__(tensors)
        self.layers = tuple(range(int(tensors["depth"])))

    def fitted_score(self, features: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(features).all(axis=1), self._vote(features), np.nan)

    def _network(self) -> Signals:
        return Signals(self.tensors)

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
