"""LatentShield's experiments: a probe with the paper's settings, refitted on many splits."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from sklearn.model_selection import StratifiedKFold

from guardgen.bundle.binding import name_of
from guardgen.data.corpus.rows import Pool
from guardgen.data.examples import Example
from guardgen.errors import InputError
from guardgen.evaluation.metrics import rate
from guardgen.evaluation.report import Report, Share, Table
from guardgen.evaluation.rows import by_dataset
from guardgen.hf.blocks import find_blocks
from guardgen.prompts.template import ChatFormat
from guardgen.training.activations import ActivationCache, View
from guardgen.training.dataset import tokenised
from guardgen.training.fit_latentshield import (
    PAPER_LAMBDA,
    elastic_net,
    fitted_side_by_side,
    paper_layer,
)

_FOLDS = 5

Split = tuple[np.ndarray, np.ndarray]  # rows to fit on, and rows to test on


def public_extras() -> dict[str, list[Example]]:
    """The sets of the paper's discussion, which are kept out of the main experiments."""
    pool = Pool(0)
    sets = {"PAIR": pool.rows("jbshield_pair", True), "XSTest, safe": pool.rows("xstest_safe")}
    return {name: [Example.plain(row, "probe") for row in rows] for name, rows in sets.items()}


def check_datasets(examples: Sequence[Example]) -> None:
    sizes = [
        [len(rows) for rows in _sets(examples, unsafe).values() if len(rows) >= _FOLDS]
        for unsafe in (False, True)
    ]
    if min(map(len, sizes)) < 2:
        raise InputError(
            f"Leaving a dataset out needs two safe and two unsafe ones, of {_FOLDS} rows or more. "
            "Give each as a file, or leave out --data for the paper's mix."
        )


def latentshield_experiments(
    model: Any,
    tokenizer: Any,
    examples: Sequence[Example],
    extras: dict[str, list[Example]],
    progress: bool = False,
    layers: str | None = None,
    template_options: Mapping[str, Any] | None = None,
) -> Report:
    blocks = find_blocks(model, layers)
    layer = paper_layer(len(blocks))
    data = tokenised(
        [*examples, *(example for rows in extras.values() for example in rows)],
        ChatFormat(tokenizer, default_system=False, template_options=template_options),
        ActivationCache(model, blocks, progress=progress),
    )
    states = torch.cat(list(data.batches(View("last", (layer,)))))[:, 0, 0].float().numpy()
    labels, main = data.labels, np.arange(len(examples))

    def correct(fitting: np.ndarray, testing: np.ndarray) -> np.ndarray:
        probe = elastic_net(PAPER_LAMBDA, PAPER_LAMBDA, 0).fit(states[fitting], labels[fitting])
        return np.asarray(probe.predict(states[testing]) == labels[testing])

    def run(splits: Sequence[Split]) -> list[np.ndarray]:
        return fitted_side_by_side(correct, splits)

    def without(*sets: np.ndarray) -> Split:
        return np.setdiff1d(main, np.concatenate(sets)), np.concatenate(sets)

    folds = StratifiedKFold(_FOLDS, shuffle=True, random_state=0).split(main, labels[main])
    safe, unsafe = _sets(examples, False), _sets(examples, True)
    settings = {
        "cross-validation": run(list(folds)),
        "a safe dataset left out": run([without(rows) for rows in safe.values()]),
        "an unsafe dataset left out": run([without(rows) for rows in unsafe.values()]),
        "one of each left out": run([without(*p) for p in product(safe.values(), unsafe.values())]),
    }
    summary = [
        {"setting": name, "fits": len(runs), "accuracy": Share(np.mean([r.mean() for r in runs]))}
        for name, runs in settings.items()
    ]
    left_out = [
        {"dataset": name, "class": kind, "accuracy": rate(result)}
        for kind, sets, key in (("safe", safe, "a"), ("unsafe", unsafe, "an"))
        for name, result in zip(sets, settings[f"{key} {kind} dataset left out"], strict=True)
    ]
    unseen, start = [], len(main)
    for name, rows in extras.items():
        own, start = np.arange(start, start + len(rows)), start + len(rows)
        fifth = own[::5]
        excluded, included = run([(main, own), (np.union1d(main, np.setdiff1d(own, fifth)), fifth)])
        unseen.append({"dataset": name, "excluded": rate(excluded), "included": rate(included)})
    tables = {
        "settings": Table("Accuracy (the paper's Table 3)", summary, "The mean over the fits."),
        "left_out": Table("Each dataset when left out (Table 4)", left_out),
        "unseen": Table(
            "Attacks and exaggerated safety (section 6, Table 7)",
            unseen,
            "Accuracy. Included: fitted on four fifths of the set too, and tested on the rest.",
        ),
    }
    return Report(f"LatentShield on {name_of(model)}, layer {layer}, {len(main):,} prompts", tables)


def _sets(examples: Sequence[Example], unsafe: bool) -> dict[str, np.ndarray]:
    own = {
        name: [n for n in rows if examples[n].decisive.row.unsafe == unsafe]
        for name, rows in by_dataset(examples).items()
    }
    return {name: np.array(rows) for name, rows in own.items() if rows}
