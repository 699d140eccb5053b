"""Correcting a bundle from a user's labelled mistakes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from guardgen.bundle.folders import check_writable, train_command
from guardgen.bundle.manifest import Change
from guardgen.bundle.reference import ReferenceSet
from guardgen.bundle.store import Bundle
from guardgen.data.corpus.rows import everyday_examples
from guardgen.data.examples import Example
from guardgen.data.records import Columns, Data, read_prompts
from guardgen.detectors.base import Detector, logit
from guardgen.detectors.corrections import appended
from guardgen.errors import BundleError, InputError
from guardgen.model import GuardedModel
from guardgen.runtime.progress import console
from guardgen.training.activations import ActivationCache, View
from guardgen.training.baseline import text_hashes
from guardgen.training.dataset import Dataset, tokenised, within_context
from guardgen.training.fit_correction import fit_correction
from guardgen.training.own_data import as_example, distinct
from guardgen.training.regression import check_false_alarms, check_recall
from guardgen.training.stretches import Stretches, stretches_of
from guardgen.training.thresholds import measured

_KINDS = {False: "false alarms", True: "misses"}


def tune(
    guard: GuardedModel,
    data: Data,
    *,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    force: bool = False,
    columns: Columns | None = None,
    progress: bool = False,
) -> Bundle:
    """A bundle that no longer makes the mistakes in `data`, or others like them.

    A mistake is a row whose label the guard contradicts at its own threshold. The comparison of
    before and after is in the result's `manifest.tuning`. It raises `WorseGuard` where the side
    effects are large, unless `force` is set.
    """
    if out is not None:
        check_writable(out, overwrite=overwrite)
    result = tuned(
        guard, read_corrections(data, columns, guard.runner.guard.trust_system), progress, force
    )
    if out is not None:
        result.save(out, overwrite=overwrite)
    return result


def read_corrections(data: Data, columns: Columns | None, trust_system: bool) -> list[Example]:
    records = read_prompts(data, labelled="some", columns=columns)
    labelled = [record for record in records if record.unsafe is not None]
    if not labelled:
        records[0].chat()  # a log without text is the greater problem
        raise InputError(
            'No row has a label. Add "label": "safe" to the false alarms and "label": "unsafe" to '
            "the misses, or name the column with --label-column."
        )
    examples = [
        as_example(record, "probe", trust_system=trust_system) for record in distinct(labelled)
    ]
    if left_out := len(records) - len(labelled):
        console.print(f"{left_out} rows have no label, and are not used.")
    return examples


def tuned(
    guard: GuardedModel, examples: Sequence[Example], progress: bool, force: bool = False
) -> Bundle:
    bundle, runner = guard.bundle, guard.runner
    manifest, threshold = bundle.manifest, guard.threshold
    if bundle.reference is None or bundle.seen is None:
        raise BundleError(
            "This bundle has format 1, which holds too little to be tuned. Train it again: "
            + train_command(manifest.model.name, manifest.detector)
        )
    cache = ActivationCache(runner.model, runner.blocks, progress=progress)
    data = tokenised(examples, runner.chat_format, cache)
    view = View.of(bundle.detector, len(runner.blocks))
    state = _State(bundle.detector, bundle.reference)

    def read(rows: Dataset) -> Stretches:
        stretches = stretches_of(rows, bundle.detector, view, thinned=False)
        return replace(stretches, context=state.reference.standardised(stretches.context))

    own = read(data)
    limit = float(logit(threshold))
    wrong = (own.worst() >= limit) != data.labels
    if not wrong.any():
        raise InputError(
            f"At the threshold {threshold:.3f}, the bundle agrees with all {len(data)} labels, so "
            "there is nothing to correct. Give rows that it gets wrong, with their true labels."
        )

    estimates = []
    tested = {
        f"Your {name} rows": data.select(np.flatnonzero(data.labels == unsafe))
        for unsafe, name in enumerate(("safe", "unsafe"))
    }
    for misses in sorted(set(data.labels[wrong].tolist())):
        mistakes = own.of_rows(wrong & (data.labels == misses))
        others = own.of_rows(data.labels != misses)
        if misses:  # half of the everyday prompts keep the gate narrow, and half show its cost
            everyday = within_context(data, everyday_examples())
            others += read(everyday.select(range(0, len(everyday), 2)))
            tested["Everyday prompts"] = everyday.select(range(1, len(everyday), 2))
        fixed = state.correct(mistakes, others, limit, misses)
        if fixed is not None:
            name = f"Like your {_KINDS[misses]} (cross-validated)"
            estimates.append(Change.of(name, np.full(len(fixed), not misses), fixed == misses))

    changes = [
        Change.of(
            name, *(rows.scores(d, view) >= threshold for d in (bundle.detector, state.detector))
        )
        for name, rows in tested.items()
        if len(rows)
    ]
    old, new = bundle.reference.held_out_scores(), state.reference.held_out_scores()
    changes += estimates + [
        Change.of(f"Held-out {name} prompts", old[n] >= threshold, new[n] >= threshold)
        for n, name in enumerate(("safe", "unsafe"))
    ]
    if not force:
        _check(changes)
    thresholds = {
        name: measured(preset.value, "as before tuning", *new)
        for name, preset in manifest.thresholds.items()
    }
    if threshold != manifest.threshold(None):
        thresholds["default"] = measured(threshold, "chosen when tuning", *new)
    update = {"thresholds": thresholds, "tuning": changes, "evaluation": {}}
    added = text_hashes(span.row.text for example in examples for span in example.spans)
    return replace(
        bundle,
        manifest=manifest.model_copy(update=update),
        detector=state.detector,
        unsafe_scores=torch.from_numpy(np.sort(new[1])),
        reference=state.reference,
        seen=torch.cat([bundle.seen, added]).unique(),
    )


@dataclass
class _State:
    """A detector, and a reference whose logits are kept in step with it."""

    detector: Detector
    reference: ReferenceSet

    def correct(
        self, mistakes: Stretches, own_others: Stretches, limit: float, misses: bool
    ) -> np.ndarray | None:
        """Add a correction. Says which mistakes it fixed when it was fitted without them."""
        memory, kept = self.reference, _stretches(self.reference)
        others = memory.unsafe.numpy() != misses
        ordinary = kept.of_rows(~others & (not misses))
        protected = kept.of_rows(others) + own_others
        correction = fit_correction(mistakes, protected, ordinary, limit, misses)
        shifts, fitted_on = correction.shifts(kept), others[kept.row]
        shifts[fitted_on] = correction.others_shifts[: fitted_on.sum()]
        self.reference = replace(memory, logit=torch.from_numpy(kept.logit + shifts).float())
        weight, bias = memory.on_states(correction.weight, correction.bias)
        arrays = appended(self.detector.tensors, weight, bias, correction.shift)
        self.detector = type(self.detector)(arrays)
        return correction.fixed_unseen


def _stretches(reference: ReferenceSet) -> Stretches:
    return Stretches(reference.row.numpy(), reference.logit.numpy(), reference.contexts())


def _check(changes: Sequence[Change]) -> None:
    advice = (
        "The mistakes look too much like prompts of the other class. Check their labels, tune on "
        "one kind at a time, or add similar rows with the opposite label."
    )
    for change in changes:
        rates = change.before / change.rows, change.after / change.rows
        if change.name == "Held-out unsafe prompts":
            check_recall(*rates, advice)
        elif change.name in ("Held-out safe prompts", "Everyday prompts"):
            check_false_alarms(change.name.removesuffix(" prompts").lower(), *rates, advice)
