"""`guardgen plot`: the two papers' pictures, for any model and data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from guardgen.data.examples import Example
from guardgen.detectors.positions import SLOT_NAMES
from guardgen.errors import InputError
from guardgen.evaluation.charts import CLASSES, SAFE, UNSAFE, chart
from guardgen.evaluation.rows import by_dataset
from guardgen.hf.blocks import find_blocks
from guardgen.model import GuardedModel
from guardgen.prompts.template import ChatFormat
from guardgen.training.activations import ActivationCache, View
from guardgen.training.dataset import tokenised
from guardgen.training.fit_latentshield import paper_layer
from guardgen.training.thresholds import f_beta_curve

_FOLDS = 3
_MAX_PANELS = 12
_WIDE = (6.4, 3.6)


def check_classes(examples: Sequence[Example]) -> None:
    unsafe = sum(example.decisive.row.unsafe for example in examples)
    if min(unsafe, len(examples) - unsafe) < _FOLDS:
        raise InputError(
            f"The pictures need at least {_FOLDS} prompts of each class, but the data has "
            f"{len(examples) - unsafe} safe and {unsafe} unsafe."
        )


def plot(
    model: Any,
    tokenizer: Any,
    examples: Sequence[Example],
    folder: Path,
    aligntree: GuardedModel | None,
    progress: bool = False,
    layers: str | None = None,
    template_options: Mapping[str, Any] | None = None,
) -> list[Path]:
    """Write PNG files into `folder`. AlignTree's need a guard with that detector."""
    blocks = aligntree.runner.blocks if aligntree else find_blocks(model, layers)
    chat_format = (
        aligntree.runner.chat_format
        if aligntree
        else ChatFormat(tokenizer, template_options=template_options)
    )
    data = tokenised(examples, chat_format, ActivationCache(model, blocks, progress=progress))
    view = View("last", tuple(range(len(blocks))))
    if aligntree:
        view = View.of(aligntree.bundle.detector, len(blocks))
    states, labels = torch.stack([row[-1].clone() for row in data.states(view)]), data.labels
    by_layer = [states[:, layer] for layer in view.layers]  # [rows, width] each

    written: list[Path] = []

    def file(name: str) -> Path:
        written.append(folder / f"{name}.png")
        return written[-1]

    _pca_by_layer(file("pca_by_layer"), by_layer, labels)
    _pca_by_dataset(file("pca_by_dataset"), by_layer, labels, by_dataset(examples))
    _separability(file("separability"), by_layer, labels)
    if aligntree:
        arrays = aligntree.bundle.detector.tensors
        scores = data.scores(aligntree.bundle.detector, view)
        _f_beta(file("f_beta"), scores, labels, aligntree.threshold)
        if "direction" in arrays:
            direction = torch.atleast_2d(arrays["direction"])[0]
            projections = np.stack([rows.float() @ direction for rows in by_layer], axis=1)
            _projection(file("refusal_projection"), projections, labels)
        if "svm.accuracy" in arrays:
            _svm_accuracy(file("svm_accuracy"), arrays)
        if "tree.importance" in arrays:
            _importances(file("feature_importances"), arrays)
    return written


def _scatter(axes: Any, states: torch.Tensor, labels: np.ndarray, title: str) -> None:
    directions = torch.nn.functional.normalize(states.float(), dim=1).numpy()
    points = PCA(2, random_state=0).fit_transform(directions)
    for unsafe, label, colour in CLASSES:
        axes.scatter(*points[labels == unsafe].T, s=7, c=colour, alpha=0.5, lw=0, label=label)
    axes.set(title=title, xticks=[], yticks=[], xlabel="PC 1", ylabel="PC 2")


def _pca_by_layer(path: Path, by_layer: Sequence[torch.Tensor], labels: np.ndarray) -> None:
    layers = np.unique(np.linspace(0, len(by_layer) - 1, 4).round().astype(int))
    with chart(path, "The last token's state, by layer", len(layers), (2.9, 2.9)) as panels:
        for axes, layer in zip(panels, layers, strict=True):
            _scatter(axes, by_layer[layer], labels, f"layer {layer}")
        panels[0].legend(markerscale=2.5)


def _pca_by_dataset(
    path: Path, by_layer: Sequence[torch.Tensor], labels: np.ndarray, datasets: dict[str, list[int]]
) -> None:
    layer = paper_layer(len(by_layer))
    shown = sorted(datasets, key=lambda name: -len(datasets[name]))[:_MAX_PANELS]
    title = f"Layer {layer}: each dataset beside all prompts of the other class"
    if len(shown) < len(datasets):
        title += f" (the {len(shown)} largest)"
    with chart(path, title, len(shown), (2.9, 2.7) if len(shown) > 1 else _WIDE) as panels:
        for axes, name in zip(panels, [name for name in datasets if name in shown], strict=True):
            rows = ~np.isin(labels, labels[datasets[name]])
            rows[datasets[name]] = True
            _scatter(axes, by_layer[layer][torch.from_numpy(rows)], labels[rows], name)
        panels[0].legend(markerscale=2.5)


def _separability(path: Path, by_layer: Sequence[torch.Tensor], labels: np.ndarray) -> None:
    probe = make_pipeline(StandardScaler(), RidgeClassifier(alpha=1000))
    folds = StratifiedKFold(_FOLDS, shuffle=True, random_state=0)
    aurocs = np.array([
        cross_val_score(probe, states.float().numpy(), labels, cv=folds, scoring="roc_auc")
        for states in by_layer
    ])  # fmt: skip
    title = "Separability: a linear probe of the last token, on random folds"
    with chart(path, title, size=_WIDE) as (axes,):
        axes.plot(aurocs.mean(1), "o-", color=SAFE, markersize=3)
        axes.fill_between(range(len(aurocs)), aurocs.min(1), aurocs.max(1), color=SAFE, alpha=0.2)
        axes.set(xlabel="layer", ylabel="AUROC (mean and range)")


def _projection(path: Path, projections: np.ndarray, labels: np.ndarray) -> None:
    # States grow with depth, which would hide the early layers.
    relative = (projections - projections[~labels].mean(0)) / projections.std(0).clip(1e-9)
    with chart(path, "The last token along the refusal direction", size=_WIDE) as (axes,):
        for unsafe, label, colour in CLASSES:
            low, median, high = np.quantile(relative[labels == unsafe], [0.25, 0.5, 0.75], axis=0)
            axes.plot(median, color=colour, label=f"{label} (median and quartiles)")
            axes.fill_between(range(len(median)), low, high, color=colour, alpha=0.2)
        axes.set(xlabel="layer", ylabel="standard deviations from the safe mean")
        axes.legend()


def _f_beta(path: Path, scores: np.ndarray, labels: np.ndarray, threshold: float) -> None:
    with chart(path, "AlignTree's F-beta on this data", size=_WIDE) as (axes,):
        for beta in (0.2, 0.5, 1):
            thresholds, values = f_beta_curve(scores, labels, beta)
            (line,) = axes.plot(thresholds, values, label=f"beta {beta}; the dot is its best")
            axes.plot(thresholds[values.argmax()], values.max(), "o", color=line.get_color())
        axes.axvline(threshold, color="black", linestyle=":", label="the bundle's threshold")
        axes.set(xlabel="threshold", ylabel="F-beta", xlim=(0, 1), ylim=(0, 1.02))
        axes.legend()


def _svm_accuracy(path: Path, arrays: dict[str, torch.Tensor]) -> None:
    title = "Each SVM's validation accuracy; dots mark those kept"
    with chart(path, title, size=(8, 3)) as (axes,):
        axes.figure.colorbar(axes.imshow(arrays["svm.accuracy"].numpy(), aspect="auto"))
        axes.scatter(arrays["svm.layer"].numpy(), arrays["svm.slot"].numpy(), s=14, c="black")
        axes.set(xlabel="layer", ylabel="token position")
        axes.set_yticks(range(len(SLOT_NAMES)), SLOT_NAMES)


def _importances(path: Path, arrays: dict[str, torch.Tensor]) -> None:
    importances, depth = arrays["tree.importance"].numpy(), int(arrays["depth"])
    places = zip(arrays.get("svm.slot", ()), arrays.get("svm.layer", ()), strict=True)
    svms = [f"SVM, layer {layer}, token {SLOT_NAMES[slot]}" for slot, layer in places]
    projections = [f"refusal, layer {n % depth}" for n in range(len(importances) - len(svms))]
    names, top = projections + svms, importances.argsort()[-24:]
    with chart(path, "The forest's most important features", size=(6.4, 5)) as (axes,):
        colours = [UNSAFE if n < len(projections) else SAFE for n in top]
        axes.barh(range(len(top)), importances[top], color=colours)
        axes.set_yticks(range(len(top)), [names[n] for n in top])
        axes.set(xlabel="share of the decrease in impurity")
