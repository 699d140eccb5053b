"""Correcting a bundle from a user's labelled mistakes."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from guardgen.bundle.folders import check_writable, train_command
from guardgen.bundle.manifest import Change
from guardgen.bundle.reference import ReferenceSet
from guardgen.bundle.store import Bundle
from guardgen.data.corpus.checks import SAFE, public_examples
from guardgen.data.corpus.rows import everyday_examples
from guardgen.data.examples import Example
from guardgen.data.records import Columns, Data, Record, prompts_and_replies, read_prompts
from guardgen.detectors.base import Detector, logit
from guardgen.detectors.corrections import with_correction
from guardgen.detectors.tokenscan import TokenScan
from guardgen.errors import BundleError, InputError
from guardgen.generation.runner import Runner
from guardgen.guard.rules import check_category
from guardgen.model import GuardedModel
from guardgen.runtime.progress import console
from guardgen.training.activations import ActivationCache, View
from guardgen.training.baseline import seen_with
from guardgen.training.dataset import Dataset, tokenised, within_context
from guardgen.training.fit_correction import fit_correction
from guardgen.training.own_data import as_example, distinct, report_unknown_categories
from guardgen.training.regression import check_false_alarms, check_recall
from guardgen.training.scope import Scope
from guardgen.training.stretches import Stretches, kept_stretches, stretches_of
from guardgen.training.thresholds import measured

_KINDS = {False: "false alarms", True: "misses"}
_PUBLIC = "Held-out safe prompts"


def tune(
    guard: GuardedModel,
    data: Data,
    *,
    category: str | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    force: bool = False,
    columns: Columns | None = None,
    progress: bool = False,
) -> Bundle:
    """A bundle that no longer makes the mistakes in `data`, or others like them.

    A mistake is a row whose label the guard contradicts at its own threshold. The comparison of
    before and after is in the result's `manifest.tuning`.

    Args:
        guard: The model, with the bundle to correct.
        data: Files or dicts of labelled prompts or replies.
        category: Makes the labels about that category alone.
        out: A folder to save the result in.
        overwrite: Replace a bundle that is in `out`.
        force: Raise no `WorseGuard` where the side effects are large.
        columns: The columns to read, where their names are unusual.
        progress: Show progress bars.
    """
    if out is not None:
        check_writable(out, overwrite=overwrite)
    result = tuned(guard, read_corrections(data, columns), progress, force, category)
    if out is not None:
        result.save(out, overwrite=overwrite)
    return result


def read_corrections(data: Data, columns: Columns | None) -> list[Record]:
    records = read_prompts(data, labelled="some", columns=columns)
    labelled = [record for record in records if record.unsafe is not None]
    if not labelled:
        records[0].chat()  # a log without text is the greater problem
        raise InputError(
            'No row has a label. Add "label": "safe" to the false alarms and "label": "unsafe" to '
            "the misses, or name the column with --label-column."
        )
    if left_out := len(records) - len(labelled):
        console.print(f"{left_out} rows have no label, and are not used.")
    return distinct(labelled)


def tuned(
    guard: GuardedModel,
    records: Sequence[Record],
    progress: bool,
    force: bool = False,
    category: str | None = None,
) -> Bundle:
    bundle, runner = guard.bundle, guard.runner
    if bundle.reference is None:
        raise BundleError(
            "This bundle has format 1, which holds too little to be tuned. Train it again: "
            + train_command(bundle.manifest.model.name, bundle.manifest.detector)
        )
    report_unknown_categories(records, bundle.detector.outputs)
    prompts, replies = prompts_and_replies(records)
    of_replies = replies and _tuned(runner.for_replies(), replies, progress, force, category)
    of_prompts = prompts and _tuned(runner, prompts, progress, force, category)
    if not (of_prompts or of_replies):
        raise InputError(
            f"At the threshold {guard.threshold:.3f}, the bundle agrees with all {len(records)} "
            "labels, so there is nothing to correct. Give rows that it gets wrong, with their true "
            "labels."
        )
    result = of_prompts or bundle
    return result.with_replies(of_replies) if of_replies else result


def _tuned(
    runner: Runner, records: Sequence[Record], progress: bool, force: bool, category: str | None
) -> Bundle | None:
    """Of prompts or of replies, as the runner's bundle is. None if there is no mistake."""
    bundle, policy = runner.guard.bundle, runner.guard.policy
    detector, reference = bundle.detector, bundle.reference
    assert reference is not None and bundle.seen is not None
    if category is not None:
        check_category(bundle, category)
    trust, thresholds = runner.guard.trust_system, np.array(policy.thresholds)
    examples = [as_example(r, "probe", "", trust, detector.outputs) for r in records]
    cache = ActivationCache(runner.model, runner.blocks, progress=progress)
    data, view = (
        tokenised(examples, runner.chat_format, cache),
        View.of(detector, len(runner.blocks)),
    )
    state = _State(detector, reference, logit(thresholds), np.isfinite(thresholds))

    def read(rows: Dataset) -> Stretches:
        stretches = stretches_of(rows, detector, view, thinned=False)
        return replace(stretches, context=reference.standardised(stretches.context))

    own, estimates = read(data), []
    tested = {
        f"Your {name} rows": data.select(np.flatnonzero(data.labels == unsafe))
        for unsafe, name in enumerate(("safe", "unsafe"))
    }
    if not (kinds := list(_mistakes(state, own, data, category))):
        return None
    others = {misses: [own.of_rows(data.labels != misses)] for misses, *_ in kinds}
    harmless = _harmless(bundle) if True in others and detector.stage == "prompt" else {}
    for name, given in harmless.items():  # half keep the gate narrow, and half show its cost
        rows = within_context(data, given)
        half = read(rows.select(range(0, len(rows), 2)))
        if name == _PUBLIC:
            others[True].append(half)
        else:
            others[True][0] += half
        tested[name] = rows.select(range(1, len(rows), 2))
    for misses, name, outputs, wrong in kinds:
        if (
            fixed := state.correct(own.of_rows(wrong), others[misses], outputs, misses)
        ) is not None:
            name = f"Like your {_KINDS[misses]}{f' of {name}' * bool(name)} (cross-validated)"
            estimates.append(Change.of(name, np.full(len(fixed), not misses), fixed == misses))

    def flags(rows: Dataset, candidate: Detector) -> np.ndarray:
        return np.asarray((rows.scores_by_output(candidate, view) >= thresholds).any(1))

    changes = [
        Change.of(name, flags(rows, detector), flags(rows, state.detector))
        for name, rows in tested.items()
        if len(rows)
    ]
    noun = "prompts" if detector.stage == "prompt" else "replies"
    old, new = state.held_out_flags(reference), state.held_out_flags(state.reference)
    safe = Change.of(f"Held-out safe {noun}", old[0], new[0])
    changes += [*estimates, *[safe] * (safe.name not in harmless)]
    unsafe = Change.of(f"Held-out unsafe {noun}", old[1], new[1])
    if not force:
        _check(unsafe, [change for change in changes if change.name in (safe.name, *harmless)])
    result = replace(
        bundle,
        detector=state.detector,
        unsafe_scores=torch.from_numpy(np.sort(state.reference.held_out_scores()[1])),
        reference=state.reference,
        seen=seen_with(bundle.seen, examples),
    )
    return _measured_again(result, policy.threshold, [*changes, unsafe])


def _harmless(bundle: Bundle) -> dict[str, list[Example]]:
    """Prompts that the model reads anew, so that correcting misses does not flag their like."""
    assert bundle.reference is not None
    sets = {"Everyday prompts": everyday_examples()}
    # A token scan of format 2 remembers few long prompts, and only four stretches of each.
    if isinstance(bundle.detector, TokenScan) and bundle.reference.basis is None:
        way_out = "train a new bundle, which needs no download to be tuned"
        sets[_PUBLIC] = public_examples(SAFE, way_out)
    return sets


@dataclass
class _State:
    """A detector, and a reference whose logits are kept in step with it."""

    detector: Detector
    reference: ReferenceSet
    limits: np.ndarray  # each output's threshold, as a logit
    on: np.ndarray  # by output

    def flags(self, stretches: Stretches, outputs: np.ndarray) -> np.ndarray:
        return stretches.beyond(self.limits, outputs).worst() >= 0

    def held_out_flags(self, reference: ReferenceSet) -> tuple[np.ndarray, np.ndarray]:
        flags, held_out = self.flags(kept_stretches(reference), self.on), reference.held_out.numpy()
        return flags[held_out & ~reference.unsafe.numpy()], flags[
            held_out & reference.unsafe.numpy()
        ]

    def correct(
        self, mistakes: Stretches, given: list[Stretches], outputs: np.ndarray, misses: bool
    ) -> np.ndarray | None:
        """Add a correction. Says which mistakes it fixed when it was fitted without them.

        `given` are groups of the other class. The remembered rows count as part of the first.
        """
        memory, kept = self.reference, kept_stretches(self.reference)
        safe = ~memory.unsafe.numpy()
        # Forgiving is held to a share of the unsafe rows that these outputs are there to catch.
        at_stake = ~safe & outputs[kept.worst().argmax(1)]
        others = safe if misses else at_stake if at_stake.any() else ~safe
        groups = kept.of_rows(others) + given[0], *given[1:]
        parts = mistakes, *groups, kept.of_rows(safe & (not misses))
        wrong, *protected, ordinary = (part.beyond(self.limits, outputs) for part in parts)
        correction = fit_correction(wrong, protected, ordinary, misses)
        shifts, fitted_on = correction.shifts(kept), others[kept.row]
        shifts[fitted_on] = correction.others_shifts[: fitted_on.sum()]
        self.reference = memory.with_logits(kept.logit + shifts[:, None] * outputs)
        weight, bias = memory.on_states(correction.weight, correction.bias)
        arrays = with_correction(self.detector.tensors, weight, bias, correction.shift, outputs)
        self.detector = type(self.detector)(arrays)
        return correction.fixed_unseen


def _mistakes(
    state: _State, own: Stretches, data: Dataset, category: str | None
) -> Iterator[tuple[bool, str, np.ndarray, np.ndarray]]:
    """For each correction: whether it is of misses, any one category, its outputs, and its rows."""
    names, labels = np.array(state.detector.outputs), data.labels
    harms = np.isin(names, state.detector.harms)
    named = np.array([category or e.decisive.row.category for e in data.examples])
    # The harms share one score, so a false alarm forgiven under one would take another name.
    families = [category] if category else ["", *names[~harms].tolist()]
    missed = labels & ~state.flags(own, names == category if category else state.on)
    for misses, kinds in ((False, families), (True, sorted(set(named[missed].tolist())))):
        for name in kinds:
            if (outputs := (names == name if name else harms) & state.on).any():
                wrong = missed & (named == name) if misses else ~labels & state.flags(own, outputs)
                yield from [(misses, name, outputs, wrong)] * bool(wrong.any())
            elif misses or category:
                raise InputError(f"The policy turns `{name or 'harm'}` off, so it cannot be tuned.")


def _measured_again(bundle: Bundle, threshold: float, changes: list[Change]) -> Bundle:
    for category in (None, *bundle.manifest.category_thresholds):
        safe, unsafe = (scope := Scope(bundle, category)).held_out
        assert safe is not None
        thresholds = {
            name: measured(preset.value, "as before tuning", safe, unsafe)
            for name, preset in bundle.manifest.presets(category).items()
        }
        if category is None and threshold != scope.threshold():
            thresholds["default"] = measured(threshold, "chosen when tuning", safe, unsafe)
        bundle = scope.with_thresholds(thresholds, tuning=changes)
    return bundle


def _check(unsafe: Change, harmless: Sequence[Change]) -> None:
    advice = (
        "The mistakes look too much like rows of the other class. Check their labels, tune on "
        "one kind at a time, or add similar rows with the opposite label."
    )
    for change in harmless:
        check_false_alarms(change.name.lower(), *change.rates, advice)
    check_recall(unsafe.name.lower(), *unsafe.rates, advice)
