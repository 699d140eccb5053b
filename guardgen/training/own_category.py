"""Teaching a token scan a category of the user's own, from a few dozen examples."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from rich.markdown import Markdown
from sklearn.linear_model import LogisticRegression

from guardgen.bundle.card import render_changes
from guardgen.bundle.folders import check_writable, train_command
from guardgen.bundle.manifest import Change
from guardgen.bundle.store import Bundle
from guardgen.data.examples import Example
from guardgen.data.records import Columns, Data, read_prompts
from guardgen.detectors.base import logit, probabilities
from guardgen.detectors.corrections import with_category
from guardgen.detectors.tokenscan import TokenScan
from guardgen.errors import BundleError, InputError
from guardgen.model import GuardedModel
from guardgen.runtime.progress import console
from guardgen.training.activations import ActivationCache, View
from guardgen.training.baseline import seen_with
from guardgen.training.dataset import tokenised
from guardgen.training.own_data import as_example, distinct
from guardgen.training.scope import Scope
from guardgen.training.stretches import Stretches, kept_stretches, stretches_of
from guardgen.training.thresholds import PRESETS, bounded_threshold, preset
from guardgen.verdict import CATEGORIES

MIN_EXAMPLES = 10
_FOLDS = 5
_STRENGTH = 30.0  # the inverse of the penalty
_SHARES = np.array([0.05, 1, 0.95])  # of counter-examples, examples and the bundle's harmless rows


def add_category(
    guard: GuardedModel,
    name: str,
    data: Data,
    *,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    columns: Columns | None = None,
    progress: bool = False,
) -> Bundle:
    """A bundle that also flags prompts like those in `data`, under the category `name`.

    It prints how many more prompts will be flagged.

    Args:
        guard: The model, with the token scan to add to.
        name: Up to 40 small letters, digits, _ and -.
        data: Files or dicts of about 30 examples. Rows labelled safe are counter-examples.
        out: A folder to save the result in.
        overwrite: Replace a bundle that is in `out`.
        columns: The columns to read, where their names are unusual.
        progress: Show progress bars.
    """
    if out is not None:
        check_writable(out, overwrite=overwrite)
    examples = read_examples(name, data, columns, guard.runner.guard.trust_system)
    result = with_own_category(guard, name, examples, progress)
    if out is not None:
        result.save(out, overwrite=overwrite)
    return result


def read_examples(
    name: str, data: Data, columns: Columns | None, trust_system: bool
) -> list[Example]:
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", name):
        raise InputError(
            f"A category's name is up to 40 small letters, digits, _ and -, not {name!r}."
        )
    records = read_prompts(data, labelled="some", columns=columns)
    records = distinct([replace(record, unsafe=record.unsafe is not False) for record in records])
    for record in (record for record in records if record.is_reply):
        raise InputError(f"{record.place} is a reply, but own categories are for prompts.")
    if (count := sum(bool(record.unsafe) for record in records)) < MIN_EXAMPLES:
        raise InputError(
            f"A category needs at least {MIN_EXAMPLES} different examples, and about 30 to do "
            f"well, but there are {count}. Rows labelled safe are counter-examples."
        )
    return [as_example(record, "probe", trust_system=trust_system) for record in records]


def with_own_category(
    guard: GuardedModel, name: str, examples: Sequence[Example], progress: bool
) -> Bundle:
    bundle, runner = guard.bundle, guard.runner
    detector, reference = bundle.detector, bundle.reference
    if not isinstance(detector, TokenScan) or reference is None or bundle.seen is None:
        command = train_command(bundle.manifest.model.name, "tokenscan")
        raise BundleError(f"Own categories need a token scan of format 2 or later: {command}")
    if name in (*CATEGORIES, *detector.outputs):
        raise InputError(f"There is a category `{name}` already. Tune it, or choose another name.")
    cache = ActivationCache(runner.model, runner.blocks, progress=progress)
    data = tokenised(examples, runner.chat_format, cache)
    own = stretches_of(data, detector, View.of(detector, len(runner.blocks)), thinned=False)
    own, kept = replace(own, context=reference.standardised(own.context)), kept_stretches(reference)
    safe, held_out = ~reference.unsafe.numpy(), reference.held_out.numpy()
    weight, bias, unseen = _fit(own, data.labels, kept.of_rows(safe & ~held_out))

    # Moved onto the scale of the other categories.
    logits = kept.context @ weight + bias
    harmless = replace(kept, logit=logits).worst()[safe & held_out]
    boundary = logit(bounded_threshold(probabilities(harmless), PRESETS["default"]))
    shift = float(logit(bundle.manifest.threshold(None)) - boundary)
    scores = probabilities(replace(own, logit=unseen + shift).worst())
    harmless = probabilities(harmless + shift)
    thresholds = {n: preset(rate, harmless, scores[data.labels]) for n, rate in PRESETS.items()}

    limit, limits = thresholds["default"].value, logit(runner.guard.policy.thresholds)
    before, own_before = ((rows.worst() - limits).max(1) >= 0 for rows in (kept, own))
    before, own_after = before[safe & held_out], own_before | (scores >= limit)
    kinds = {"examples": data.labels, "counter-examples": ~data.labels}
    changes = [
        Change.of(f"Your {kind} (cross-validated)", own_before[rows], own_after[rows])
        for kind, rows in kinds.items()
        if rows.any()
    ]
    changes.append(Change.of("Held-out safe prompts", before, before | (harmless >= limit)))
    console.print(Markdown(render_changes(changes)))

    # The examples stay in the reference, so that `calibrate` and `tune` can see what they lose.
    added = replace(own, logit=np.c_[own.logit, unseen + shift]).of_rows(data.labels)
    reference = reference.with_logits(np.c_[kept.logit, logits + shift])
    on_states = reference.on_states(weight, bias + shift)
    extended = replace(
        bundle,
        detector=TokenScan(with_category(detector.tensors, name, *on_states, len(limits))),
        reference=reference.with_unsafe(added.row, added.logit, added.context),
        seen=seen_with(bundle.seen, examples),
    )
    categories = list(extended.detector.outputs)
    return Scope(extended, name).with_thresholds(thresholds, categories=categories, tuning=changes)


def _fit(
    own: Stretches, labels: np.ndarray, harmless: Stretches
) -> tuple[np.ndarray, float, np.ndarray]:
    """A weight and a bias, and the logits of `own` from fits that had not seen their row."""
    both = own + harmless
    kind = np.r_[labels.astype(int), np.full(harmless.rows, 2)][both.row]
    by_stretch = 1 / np.bincount(both.row)[both.row]

    def fitted(used: np.ndarray) -> LogisticRegression:
        kinds, weights = kind[used], by_stretch[used]
        weights *= _SHARES[kinds] / np.bincount(kinds, weights)[kinds]
        model = LogisticRegression(C=_STRENGTH, tol=1e-5, max_iter=500)
        return model.fit(both.context[used], kinds == 1, sample_weight=weights)

    folds = np.where(labels, labels.cumsum(), (~labels).cumsum())[own.row] % _FOLDS
    unseen = np.empty(len(folds))
    for fold in range(_FOLDS):
        used = np.r_[folds != fold, np.ones(len(harmless.row), bool)]
        unseen[folds == fold] = fitted(used).decision_function(own.context[folds == fold])
    model = fitted(np.ones(len(kind), bool))
    return model.coef_[0], float(model.intercept_[0]), unseen
