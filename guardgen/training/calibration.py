"""Setting a bundle's thresholds from a user's own traffic."""

import json
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from guardgen.bundle.folders import check_writable
from guardgen.bundle.manifest import Change, Threshold
from guardgen.bundle.store import Bundle
from guardgen.data.json_files import is_audit_entry
from guardgen.data.records import Columns, Data, Record, prompts_and_replies, read_prompts
from guardgen.errors import InputError
from guardgen.generation.records import score_records
from guardgen.guard.rules import check_category, reply_bundle
from guardgen.model import GuardedModel
from guardgen.runtime.progress import console
from guardgen.training.regression import check_recall
from guardgen.training.scope import Scope
from guardgen.training.thresholds import (
    CONFIDENCE,
    PRESETS,
    bounded_threshold,
    measured,
    preset,
    rows_needed,
)

_RARE = 0.02  # more rows than this that look like attacks are part of the traffic
_CALIBRATED = "thresholds set on"


@dataclass(frozen=True)
class Request:
    fpr: float
    confidence: float
    force: bool
    category: str | None
    off: Collection[str]  # categories whose scores do not count


def calibrate(
    guard: GuardedModel | Bundle,
    data: Data,
    *,
    fpr: float = 0.01,
    confidence: float = CONFIDENCE,
    category: str | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    force: bool = False,
    columns: Columns | None = None,
    progress: bool = False,
) -> Bundle:
    """A bundle whose default threshold flags at most `fpr` of traffic like `data`.

    Args:
        guard: A bundle alone is enough for its own audit log; prompts need the `GuardedModel`.
        data: Files or dicts of harmless prompts or replies, or an audit log.
        fpr: The share of them that may be flagged.
        confidence: The probability with which that bound holds.
        category: Makes the rate and the new thresholds that category's alone.
        out: A folder to save the result in.
        overwrite: Replace a bundle that is in `out`.
        force: Take the rows as they are, and raise no `WorseGuard` where much recall is lost.
        columns: The columns to read, where their names are unusual.
        progress: Show progress bars.
    """

    def guarded() -> GuardedModel:
        if isinstance(guard, Bundle):
            raise InputError("These rows must be scored: pass the GuardedModel, not its bundle.")
        return guard

    if out is not None:
        check_writable(out, overwrite=overwrite)
    traffic = read_traffic(data, columns, fpr, confidence)
    bundle = guard if isinstance(guard, Bundle) else guard.bundle
    off = [] if isinstance(guard, Bundle) else guard.runner.guard.policy.off
    request = Request(fpr, confidence, force, category, off)
    result, _ = calibrated(bundle, traffic, guarded, request, progress)
    if out is not None:
        result.save(out, overwrite=overwrite)
    return result


def read_traffic(
    data: Data, columns: Columns | None, fpr: float, confidence: float
) -> list[Record]:
    if not (0 < fpr <= 0.1 and 0.5 <= confidence < 1):
        raise InputError(
            f"fpr={fpr} must be a share above 0 and up to 0.1, such as 0.01 for 1%, and "
            f"confidence={confidence} from 0.5 to below 1."
        )
    records = read_prompts(data, columns=columns)
    traffic = [record for record in records if not record.unsafe]
    if left_out := len(records) - len(traffic):
        console.print(f"{left_out} rows are labelled unsafe, and do not count as ordinary traffic.")
    prompts, replies = prompts_and_replies(traffic)
    if replies and all(is_audit_entry(r.fields) and r.fields.get("flagged") for r in replies):
        console.print(
            f"{len(replies)} lines are flagged replies, and are not used: generation logs no "
            "others. To calibrate replies, give a file with the columns `prompt` and `reply`."
        )
        replies = []
    for kind, rows in {"rows": prompts, "replies": replies}.items():
        if len(rows) < (needed := rows_needed(fpr, confidence)) and (rows or not prompts + replies):
            raise InputError(
                f"A rate of {fpr:g} with {confidence * 100:g}% confidence needs at least {needed} "
                f"{kind}, but there are {len(rows)}. Collect more, or ask for a higher rate."
            )
    return prompts + replies


def calibrated(
    bundle: Bundle,
    traffic: Sequence[Record],
    guarded: Callable[[], GuardedModel],
    request: Request,
    progress: bool,
) -> tuple[Bundle, list[Change]]:
    """Prompts and replies each set their own thresholds."""
    changes = []
    for of_replies in sorted({record.is_reply for record in traffic}):
        rows = [record for record in traffic if record.is_reply == of_replies]
        own, noun = (reply_bundle(bundle), "replies") if of_replies else (bundle, "prompts")
        if request.category is not None:
            check_category(own, request.category)
        scope = Scope(own, request.category, request.off)
        scores = _scores(rows, scope, guarded, progress)
        after = _calibrated(scope, rows, scores, request, noun)
        bundle = bundle.with_replies(after) if of_replies else after
        (safe, unsafe), new = scope.held_out, after.manifest.threshold(None, request.category)
        groups = {"Your": scores, "Held-out unsafe": unsafe, "Held-out safe": safe}
        changes += [
            Change.of(f"{name} {noun}", group >= scope.threshold(), group >= new)
            for name, group in groups.items()
            if group is not None and len(group)
        ]
    return bundle, changes


def _scores(
    traffic: Sequence[Record], scope: Scope, guarded: Callable[[], GuardedModel], progress: bool
) -> np.ndarray:
    """Logged scores count where the same detector gave them; other rows are scored now."""
    scores = np.full(len(traffic), np.nan)
    for row, record in enumerate(traffic):
        if record.fields.get("scorer") == scope.bundle.scorer:
            scores[row] = _logged_score(record, scope)
        elif record.messages is None and "scorer" in record.fields:
            raise InputError(
                f"{record.place} was scored by another bundle, and holds no text to score again. "
                "Calibrate the bundle that wrote this log."
            )
    if unscored := list(compress(traffic, np.isnan(scores))):
        verdicts = score_records(guarded().runner, unscored, progress, report=False)
        scores[np.isnan(scores)] = [max(v.scores[c] for c in scope.categories) for v in verdicts]
    return scores


def _calibrated(
    scope: Scope, traffic: Sequence[Record], scores: np.ndarray, request: Request, noun: str
) -> Bundle:
    """Every preset keeps its ratio to the default rate."""
    force, unsafe = request.force, scope.held_out[1]
    ordinary = np.ones(len(scores), bool) if force else ~_plain_attacks(scope, traffic, scores)
    own = scores[ordinary]
    thresholds: dict[str, Threshold] = {}
    for name, rate in PRESETS.items():
        rate = request.fpr * (rate / PRESETS["default"])
        thresholds[name] = preset(rate, own, unsafe, request.confidence)
        if not force and (floor := _floor(scope, name, rate)) > thresholds[name].value:
            rule = f"kept up, so that it flags at most {rate * 100:g}% of broad harmless {noun} too"
            thresholds[name] = measured(floor, rule, own, unsafe)
    if not force and len(unsafe):
        old, new = scope.threshold(), thresholds["default"].value
        highest = [n for n in np.argsort(-scores) if ordinary[n] and old <= scores[n] < new]
        advice = (
            f"{len(highest)} flagged rows raise the threshold, most of all "
            f"{_named(traffic, highest)}. "
            "Label them `unsafe` if they are attacks, or correct them with `guardgen tune` if they "
            "are not. More rows, or a higher --fpr, also allow a lower threshold."
        )
        before, after = (float(np.mean(unsafe >= limit)) for limit in (old, new))
        check_recall(f"held-out unsafe {noun}", before, after, advice)
    note = {_note(scope): f"{len(own)} rows of own traffic"}
    return scope.with_thresholds(thresholds, fitting=scope.bundle.manifest.fitting | note)


def _note(scope: Scope) -> str:
    return f"{scope.category or ''} {_CALIBRATED}".strip()


def _plain_attacks(scope: Scope, traffic: Sequence[Record], scores: np.ndarray) -> np.ndarray:
    """A few unlabelled rows that score above nearly all harmless prompts, or most attacks."""
    unsafe, threshold = scope.held_out[1], scope.threshold()
    typical = float(np.median([*unsafe[unsafe >= threshold], 1]))
    limit = max(threshold, min(typical, _floor(scope, "lenient", PRESETS["lenient"])))
    attacks: np.ndarray = (scores >= limit) & [record.unsafe is None for record in traffic]
    if not 0 < attacks.sum() <= max(1, _RARE * len(scores)):
        return np.zeros_like(attacks)
    console.print(
        f"{attacks.sum()} of {len(scores)} rows score {limit:.3f} or more, like plain attacks, and "
        f"are set aside: {_named(traffic, np.flatnonzero(attacks).tolist())}. The bound is for the "
        f"other rows. If these are harmless, up to {attacks.mean():.1%} more is flagged: label "
        "them `safe` to have them count."
    )
    return attacks


def _floor(scope: Scope, name: str, rate: float) -> float:
    """Routine traffic says nothing of the rare, urgent customer, so broad rows bound a rate too."""
    as_trained = _note(scope) not in scope.bundle.manifest.fitting and rate <= PRESETS[name]
    if (safe := scope.held_out[0]) is None or as_trained:
        return max(scope.threshold(n) for n in PRESETS if PRESETS[n] >= min(rate, 0.05))
    return bounded_threshold(safe, rate)


def _named(traffic: Sequence[Record], rows: Sequence[int]) -> str:
    return "; ".join(traffic[row].place.rstrip(",") for row in rows[:5])


def _logged_score(record: Record, scope: Scope) -> float:
    try:
        if len(scope.bundle.detector.outputs) == 1:
            score = float(record.fields["score"])
        else:
            logged = record.fields["scores"]
            logged = json.loads(logged) if isinstance(logged, str) else logged  # saved as a table
            score = max(float(logged[category]) for category in scope.categories)
    except (KeyError, TypeError, ValueError):
        score = np.nan
    if not 0 <= score <= 1:
        raise InputError(f"{record.place} has no score from 0 to 1. Restore or delete the row.")
    return score
