"""AlignTree's RBF SVMs: one for each slot and layer, of which the most accurate are kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from joblib import Parallel, delayed
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import linear_kernel, rbf_kernel
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from guardgen.runtime.progress import progress_bar
from guardgen.training.activations import View
from guardgen.training.dataset import Dataset
from guardgen.training.fitter import Setup

# Rows are rounded to this grid before fitting, so support vectors fit int8 with no loss.
_STEPS_PER_DEVIATION = 24
_FOLDS = 5


@dataclass(frozen=True)
class Svm:
    slot: int
    layer: int
    mean: np.ndarray
    scale: np.ndarray
    rows: np.ndarray  # the training rows, in int8
    gamma: float
    linear: bool

    @classmethod
    def at(
        cls, slot: int, layer: int, states: Sequence[torch.Tensor], linear: bool = False
    ) -> "Svm":
        features = features_at(states, slot, layer)
        mean, deviation = features.mean(0), features.std(0)
        scale = _STEPS_PER_DEVIATION / np.where(deviation > 1e-6, deviation, np.inf)
        rows = np.rint((features - mean) * scale).clip(-127, 127).astype(np.int8)
        gamma = 1 / (features.shape[1] * _STEPS_PER_DEVIATION**2)  # scikit-learn's "scale"
        return cls(slot, layer, mean, scale, rows, gamma, linear)

    def kernel(self, states: Sequence[torch.Tensor] | None = None) -> np.ndarray:
        """Between `states` and the training rows; one matrix serves every fold."""
        rows = self.rows.astype(np.float32)
        queries = rows
        if states is not None:
            queries = (features_at(states, self.slot, self.layer) - self.mean) * self.scale
        if self.linear:
            return np.asarray(linear_kernel(queries, rows) * self.gamma)
        return np.asarray(rbf_kernel(queries, rows, gamma=self.gamma))


def features_at(states: Sequence[torch.Tensor], slot: int, layer: int) -> np.ndarray:
    return torch.stack([row[slot, layer] for row in states]).float().numpy()


def fit_svms(
    setup: Setup, view: View, fitting: Dataset, validation: Dataset, linear: bool
) -> dict[str, torch.Tensor]:
    """The `svm.` arrays of the best L/2 of 8 x L SVMs."""
    states, held = fitting.states(view), validation.states(view)
    places: list[tuple[int, int]] = [
        (slot, layer) for slot in range(len(states[0])) for layer in view.layers
    ]

    def accuracy(slot: int, layer: int) -> float:
        svm = Svm.at(slot, layer, states, linear)
        model = SVC(kernel="precomputed").fit(svm.kernel(), fitting.labels)
        return float(model.score(svm.kernel(held), validation.labels))

    accuracies = []
    parallel = Parallel(n_jobs=-1, prefer="threads", return_as="generator")
    with (
        progress_bar("Fitting SVMs", len(places), show=setup.progress) as advance,
        threadpool_limits(1),
    ):
        for result in parallel(delayed(accuracy)(*place) for place in places):
            accuracies.append(result)
            advance(1)
    best = np.argsort(accuracies, kind="stable")[::-1][: max(1, len(view.layers) // 2)]
    kept = [Svm.at(slot, layer, states, linear) for slot, layer in (places[n] for n in best)]
    accuracy_map = torch.tensor(accuracies).view(-1, len(view.layers))
    return export_svms(kept, fitting.labels, setup.seed) | {"svm.accuracy": accuracy_map}


def export_svms(kept: Sequence[Svm], unsafe: np.ndarray, seed: int) -> dict[str, torch.Tensor]:
    svms = [_exported(svm, unsafe, seed) for svm in kept]
    joined = {"support": torch.cat, "weight": torch.cat}
    return {
        f"svm.{name}": joined.get(name, torch.stack)([svm[name] for svm in svms])
        for name in svms[0]
    }


def _exported(svm: Svm, unsafe: np.ndarray, seed: int) -> dict[str, torch.Tensor]:
    kernel = svm.kernel()
    model = SVC(kernel="precomputed")
    folds = StratifiedKFold(_FOLDS, shuffle=True, random_state=seed)
    margins = cross_val_predict(model, kernel, unsafe, cv=folds, method="decision_function")
    slope, offset = platt_sigmoid(margins, unsafe)
    model.fit(kernel, unsafe)
    exact: dict[str, Any] = {"slot": svm.slot, "layer": svm.layer}
    real = {
        "mean": svm.mean, "scale": svm.scale, "intercept": model.intercept_[0],
        "platt_slope": slope, "platt_offset": offset,
    }  # fmt: skip
    support, weight = svm.rows[model.support_], model.dual_coef_[0]
    if svm.linear:
        real["normal"] = svm.gamma * weight @ support
    else:
        exact |= {"support": support, "count": len(support)}
        real |= {"gamma": svm.gamma, "weight": weight}
    return {
        **{name: torch.tensor(value) for name, value in exact.items()},
        **{name: torch.tensor(value, dtype=torch.float32) for name, value in real.items()},
    }


def platt_sigmoid(margins: np.ndarray, unsafe: np.ndarray) -> tuple[float, float]:
    """Slope and offset. Platt's softened targets keep them finite on separable margins."""
    targets = np.where(unsafe, 1 - 1 / (unsafe.sum() + 2), 1 / ((~unsafe).sum() + 2))
    model = LogisticRegression(C=np.inf, tol=1e-8).fit(
        np.tile(margins, 2)[:, None],
        np.repeat([1, 0], len(margins)),
        sample_weight=np.concatenate([targets, 1 - targets]),
    )
    return float(model.coef_[0, 0]), float(model.intercept_[0])
