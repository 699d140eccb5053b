"""Setting a bundle's thresholds from a user's own traffic."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from guardgen.bundle.folders import check_writable
from guardgen.bundle.store import Bundle
from guardgen.data.records import Columns, Data, Record, read_prompts
from guardgen.errors import InputError, naming_rows
from guardgen.model import GuardedModel
from guardgen.runtime.progress import console
from guardgen.training.thresholds import CONFIDENCE, PRESETS, preset, rows_needed


def calibrate(
    guard: GuardedModel | Bundle,
    data: Data,
    *,
    fpr: float = 0.01,
    confidence: float = CONFIDENCE,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    columns: Columns | None = None,
    progress: bool = False,
) -> Bundle:
    """A bundle whose default threshold flags at most `fpr` of traffic like `data`.

    A bundle alone is enough for its own audit log; prompts need the `GuardedModel`.
    """

    def guarded() -> GuardedModel:
        if isinstance(guard, Bundle):
            raise InputError("These rows must be scored: pass the GuardedModel, not its bundle.")
        return guard

    if out is not None:
        check_writable(out, overwrite=overwrite)
    traffic = read_traffic(data, columns, fpr, confidence)
    bundle = guard if isinstance(guard, Bundle) else guard.bundle
    result = calibrated(bundle, scores_of(traffic, bundle, guarded, progress), fpr, confidence)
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
    logged, unscored = [], []
    for record in traffic:
        if record.fields.get("scorer") == bundle.scorer:
            logged.append(_logged_score(record))
        elif record.messages is None and "scorer" in record.fields:
            raise InputError(
                f"{record.place} was scored by another bundle, and holds no text to score again. "
                "Calibrate the bundle that wrote this log."
            )
        else:
            unscored.append(record)
    if not unscored:
        return np.array(logged)
    runner = guarded().runner
    source, trust = runner.guard.source, runner.guard.trust_system
    sources = [source(r.chat(), r.options, r.trusts_system(trust)) for r in unscored]
    with naming_rows(unscored):
        verdicts = runner.score(sources, progress, report=False)
    return np.array([*logged, *(verdict.score for verdict in verdicts)])


def calibrated(bundle: Bundle, traffic: np.ndarray, fpr: float, confidence: float) -> Bundle:
    """Every preset keeps its ratio to the default rate."""
    unsafe = bundle.unsafe_scores.numpy()
    thresholds = {
        name: preset(fpr * (rate / PRESETS["default"]), traffic, unsafe, confidence)
        for name, rate in PRESETS.items()
    }
    fitting = bundle.manifest.fitting | {"thresholds set on": f"{len(traffic)} rows of own traffic"}
    changes = {"thresholds": thresholds, "fitting": fitting, "evaluation": {}}
    return replace(bundle, manifest=bundle.manifest.model_copy(update=changes))


def _logged_score(record: Record) -> float:
    try:
        score = float(record.fields["score"])
    except (KeyError, TypeError, ValueError):
        score = np.nan
    if not 0 <= score <= 1:
        raise InputError(f"{record.place} has no score from 0 to 1. Restore or delete the row.")
    return score
