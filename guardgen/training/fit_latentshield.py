"""Fitting LatentShield: elastic-net logistic regression, with the layer chosen on validation."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from joblib import Parallel, delayed
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from guardgen.detectors.latentshield import LatentShield
from guardgen.training.activations import View
from guardgen.training.dataset import Dataset
from guardgen.training.fitter import FOREST_ROWS, VALIDATION_ROWS, Fitted, Fitter

T = TypeVar("T")

PAPER_LAMBDA = 0.1
_LAMBDAS = (1.0, 5.0)
_RIDGE = 50.0
_PROBE_ROWS = 5000


def paper_layer(depth: int) -> int:
    """The paper reads the middle of the model."""
    return max(0, depth // 2 - 1)


def elastic_net(l1: float, l2: float, seed: int) -> Pipeline:
    """Minimises the paper's summed log loss + l1 |w|_1 + l2 |w|_2^2, on standardised states."""
    strength = l1 + 2 * l2
    solver = "saga" if l1 else "lbfgs"
    model = LogisticRegression(
        C=1 / strength, l1_ratio=l1 / strength, solver=solver, tol=3e-3, max_iter=150
    )
    return make_pipeline(StandardScaler(), model.set_params(random_state=seed))


def export(pipeline: Pipeline, layer: int) -> LatentShield:
    scaler, model = pipeline[0], pipeline[-1]
    weight = model.coef_[0].astype(np.float64) / scaler.scale_
    bias = model.intercept_[0] - weight @ scaler.mean_
    arrays = {"weight": torch.tensor(weight).float(), "bias": torch.tensor(bias).float()}
    return LatentShield(arrays | {"layer": torch.tensor(layer)})


class LatentShieldFitter(Fitter):
    @property
    def view(self) -> View:
        depth = len(self.setup.blocks)
        return View("last", (paper_layer(depth),) if self.setup.paper else tuple(range(depth)))

    def fit(self, data: Dataset) -> Fitted:
        fitting, validation = self.parts(data)
        if self.setup.paper:
            best = self._try(
                fitting, validation, [(self.view.layers[0], PAPER_LAMBDA, PAPER_LAMBDA)]
            )
        else:
            # Ridge fits, which are far quicker, rank the layers.
            layer = self._try(fitting, validation, [(n, 0, _RIDGE) for n in self.view.layers]).layer
            best = self._try(fitting, validation, [(layer, n, n) for n in _LAMBDAS])
        notes = {
            "layer": best.layer,
            "layer chosen by": "the paper: the middle" if self.setup.paper else "validation AUROC",
            "both lambdas": best.strength,
            "rows": len(fitting),
        }
        return Fitted(export(best.pipeline, best.layer), notes, (0.5, "the more likely class"))

    def parts(self, data: Dataset) -> tuple[Dataset, Dataset]:
        probe, forest = (
            data.part("probe").sample(_PROBE_ROWS),
            data.part("forest").sample(FOREST_ROWS),
        )
        return probe + forest, data.part("validation").sample(VALIDATION_ROWS)

    def _try(
        self, fitting: Dataset, validation: Dataset, settings: list[tuple[int, float, float]]
    ) -> "_Trial":
        """The best of one fit for each (layer, l1, l2)."""
        view = self.view
        weights = None if self.setup.paper else fitting.weights
        states, held = fitting.states(view), validation.states(view)

        def at(rows: Sequence[torch.Tensor], layer: int) -> np.ndarray:
            index = view.layers.index(layer)
            return torch.stack([row[0, index] for row in rows]).float().numpy()

        def trial(layer: int, l1: float, l2: float) -> _Trial:
            pipeline = elastic_net(l1, l2, self.setup.seed)
            pipeline.fit(
                at(states, layer), fitting.labels, logisticregression__sample_weight=weights
            )
            auroc = roc_auc_score(validation.labels, pipeline.decision_function(at(held, layer)))
            return _Trial(layer, l2, pipeline, auroc)

        return max(fitted_side_by_side(trial, settings), key=lambda result: result.auroc)


def fitted_side_by_side(fit: Callable[..., T], settings: Sequence[Sequence[Any]]) -> list[T]:
    with warnings.catch_warnings(), threadpool_limits(1):
        # Separable data never converges under a weak penalty; the ranking settles far sooner.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return list(Parallel(n_jobs=-1, prefer="threads")(delayed(fit)(*s) for s in settings))


@dataclass(frozen=True)
class _Trial:
    layer: int
    strength: float
    pipeline: Pipeline
    auroc: float
