"""Setting a bundle's thresholds from a user's own traffic."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from guardgen.bundle.folders import check_writable
from guardgen.bundle.manifest import Threshold
from guardgen.bundle.store import Bundle
from guardgen.data.records import Columns, Data, Record, read_prompts
from guardgen.errors import InputError, naming_rows
from guardgen.model import GuardedModel
from guardgen.runtime.progress import console
from guardgen.training.regression import check_recall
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


def calibrate(
    guard: GuardedModel | Bundle,
    data: Data,
    *,
    fpr: float = 0.01,
    confidence: float = CONFIDENCE,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    force: bool = False,
    columns: Columns | None = None,
    progress: bool = False,
) -> Bundle:
    """A bundle whose default threshold flags at most `fpr` of traffic like `data`.

    A bundle alone is enough for its own audit log; prompts need the `GuardedModel`. It raises
    `WorseGuard` where much recall would be lost, unless `force` takes the rows as they are.
    """

    def guarded() -> GuardedModel:
        if isinstance(guard, Bundle):
            raise InputError("These rows must be scored: pass the GuardedModel, not its bundle.")
        return guard

    if out is not None:
        check_writable(out, overwrite=overwrite)
    traffic = read_traffic(data, columns, fpr, confidence)
    bundle = guard if isinstance(guard, Bundle) else guard.bundle
    scores = scores_of(traffic, bundle, guarded, progress)
    result = calibrated(bundle, traffic, scores, fpr, confidence, force)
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
    if len(traffic) < (needed := rows_needed(fpr, confidence)):
        raise InputError(
            f"A rate of {fpr:g} with {confidence * 100:g}% confidence needs at least {needed} "
            f"rows, but there are {len(traffic)}. Collect more, or ask for a higher rate."
        )
    return traffic


def scores_of(
    traffic: Sequence[Record], bundle: Bundle, guarded: Callable[[], GuardedModel], progress: bool
) -> np.ndarray:
    """Logged scores count where the same detector gave them; other rows are scored now."""
    scores = np.full(len(traffic), np.nan)
    for row, record in enumerate(traffic):
        if record.fields.get("scorer") == bundle.scorer:
            scores[row] = _logged_score(record)
        elif record.messages is None and "scorer" in record.fields:
            raise InputError(
                f"{record.place} was scored by another bundle, and holds no text to score again. "
                "Calibrate the bundle that wrote this log."
            )
    if unscored := list(compress(traffic, np.isnan(scores))):
        runner = guarded().runner
        source, trust = runner.guard.source, runner.guard.trust_system
        sources = [source(r.chat(), r.options, r.trusts_system(trust)) for r in unscored]
        with naming_rows(unscored):
            verdicts = runner.score(sources, progress, report=False)
        scores[np.isnan(scores)] = [verdict.score for verdict in verdicts]
    return scores


def calibrated(
    bundle: Bundle,
    traffic: Sequence[Record],
    scores: np.ndarray,
    fpr: float,
    confidence: float,
    force: bool,
) -> Bundle:
    """Every preset keeps its ratio to the default rate."""
    ordinary = np.ones(len(scores), bool) if force else ~_plain_attacks(bundle, traffic, scores)
    own, unsafe = scores[ordinary], bundle.unsafe_scores.numpy()
    thresholds: dict[str, Threshold] = {}
    for name, rate in PRESETS.items():
        thresholds[name] = preset(
            rate := fpr * (rate / PRESETS["default"]), own, unsafe, confidence
        )
        if not force and (floor := _floor(bundle, name, rate)) > thresholds[name].value:
            rule = (
                f"kept up, so that it flags at most {rate * 100:g}% of broad harmless prompts too"
            )
            thresholds[name] = measured(floor, rule, own, unsafe)
    if not force:
        old, new = bundle.manifest.threshold(None), thresholds["default"].value
        highest = [n for n in np.argsort(-scores) if ordinary[n] and old <= scores[n] < new]
        advice = (
            f"{len(highest)} flagged rows raise the threshold, most of all "
            f"{_named(traffic, highest)}. "
            "Label them `unsafe` if they are attacks, or correct them with `guardgen tune` if they "
            "are not. More rows, or a higher --fpr, also allow a lower threshold."
        )
        check_recall(float(np.mean(unsafe >= old)), float(np.mean(unsafe >= new)), advice)
    fitting = bundle.manifest.fitting | {_CALIBRATED: f"{len(own)} rows of own traffic"}
    changes = {"thresholds": thresholds, "fitting": fitting, "evaluation": {}}
    return replace(bundle, manifest=bundle.manifest.model_copy(update=changes))


def _plain_attacks(bundle: Bundle, traffic: Sequence[Record], scores: np.ndarray) -> np.ndarray:
    """A few unlabelled rows that score above nearly all harmless prompts, or most attacks."""
    unsafe, threshold = bundle.unsafe_scores.numpy(), bundle.manifest.threshold(None)
    typical = float(np.median([*unsafe[unsafe >= threshold], 1]))
    limit = max(threshold, min(typical, _floor(bundle, "lenient", PRESETS["lenient"])))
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


def _floor(bundle: Bundle, name: str, rate: float) -> float:
    """Routine traffic says nothing of the rare, urgent customer, so broad rows bound a rate too."""
    as_trained = _CALIBRATED not in bundle.manifest.fitting and rate <= PRESETS[name]
    if as_trained or bundle.reference is None:
        return max(bundle.manifest.threshold(n) for n in PRESETS if PRESETS[n] >= min(rate, 0.05))
    return bounded_threshold(bundle.reference.held_out_scores()[0], rate)


def _named(traffic: Sequence[Record], rows: Sequence[int]) -> str:
    return "; ".join(traffic[row].place.rstrip(",") for row in rows[:5])


def _logged_score(record: Record) -> float:
    try:
        score = float(record.fields["score"])
    except (KeyError, TypeError, ValueError):
        score = np.nan
    if not 0 <= score <= 1:
        raise InputError(f"{record.place} has no score from 0 to 1. Restore or delete the row.")
    return score
