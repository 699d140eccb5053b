"""`evaluate`: how well guards do on labelled prompts and replies."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from guardgen.bundle.binding import name_of
from guardgen.data.examples import Example
from guardgen.data.records import Columns, Data, read_prompts
from guardgen.errors import InputError
from guardgen.evaluation.categories import CATEGORY_NOTE, category_rows
from guardgen.evaluation.contexts import context_table
from guardgen.evaluation.metrics import FALSE_ALARM_RATES, figures
from guardgen.evaluation.page import check_page, write_page
from guardgen.evaluation.report import Report, Row, Share, Table
from guardgen.evaluation.rows import Sample, examples_of
from guardgen.evaluation.scoring import BASELINE, Guards, Scored, Scorer, named
from guardgen.model import GuardedModel
from guardgen.training.baseline import text_hashes

_LENGTHS = {"under 32": 32, "32 to 127": 128, "128 to 511": 512, "512 or more": 2**31}
_FEW = 20  # a language with fewer rows is counted among the others
_INTERVALS = (
    "Brackets hold 95% intervals. Caught at 1% moves the threshold to that false-alarm rate."
)
_ONE_CLASS = "A group of one class is ranked against all rows of the other."


def evaluate(
    guards: Guards,
    data: Data,
    *,
    sample: Sample = None,
    contexts: bool = False,
    without_overlap: bool = False,
    trust_system: bool = True,
    html: str | os.PathLike[str] | None = None,
    columns: Columns | None = None,
    progress: bool = False,
) -> Report:
    """Compare guards, each at its own threshold, with the n-gram baseline.

    Args:
        guards: A `GuardedModel`, or several in a list or in a dict by name.
        data: Files or dicts of labelled prompts or replies.
        sample: The most rows to take of each dataset, or a dict of that by name.
        contexts: Also try short prompts under a system prompt, in chats and in long texts.
        without_overlap: Leave out rows that a bundle was trained or tuned on.
        trust_system: Whether system messages go unscanned.
        html: A file to write a page of charts and the worst errors to.
        columns: The columns to read, where their names are unusual.
        progress: Show progress bars.
    """
    check_page(html)
    records = read_prompts(data, labelled=True, columns=columns)
    examples = examples_of(records, sample, trust_system)
    return evaluated(named(guards), examples, contexts, without_overlap, html, progress)


def evaluated(
    guards: Mapping[str, GuardedModel],
    examples: Sequence[Example],
    contexts: bool,
    without_overlap: bool,
    html: str | os.PathLike[str] | None,
    progress: bool,
) -> Report:
    replies = {example.output == "reply" for example in examples}
    if contexts and True in replies:
        raise InputError("The contexts are for prompts. Leave out the replies, or --contexts.")
    examples, warnings = _overlap(guards, examples, without_overlap)
    scorer, first = Scorer(guards, progress), next(iter(guards.values()))
    results = scorer(examples)
    if BASELINE not in results and True not in replies:
        warnings.append(
            "A bundle of format 1 holds no baseline and no record of its training rows."
        )
    labels = np.array([example.decisive.row.unsafe for example in examples])

    def table(column: str, groups: Sequence[str], order: Sequence[str] = ()) -> Table:
        rows = [
            {column: group, "detector": name, "rows": int(chosen.sum())}
            | figures(scored.scores, labels, scored.threshold, chosen)
            for group in dict.fromkeys([*order, *groups])
            if (chosen := np.array(groups) == group).any()
            for name, scored in results.items()
        ]
        return Table(f"By {column}", rows, _ONE_CLASS)

    everything = np.ones(len(labels), dtype=bool)
    overall = [
        {"detector": name, "threshold": scored.threshold}
        | figures(scored.scores, labels, scored.threshold, everything)
        for name, scored in results.items()
    ]
    datasets = table("dataset", [example.decisive.row.source for example in examples])
    datasets.rows.extend(_means(datasets.rows, list(results)))
    languages = _languages(examples)
    tables = {
        "overall": Table("All rows", overall, _INTERVALS),
        "datasets": datasets,
        "languages": table("language", languages, [n for n, _ in Counter(languages).most_common()]),
        "lengths": table("tokens", _lengths(next(iter(results.values()))), list(_LENGTHS)),
    }
    if categories := category_rows(examples, results):
        tables["categories"] = Table("By category", categories, CATEGORY_NOTE)
    if contexts:
        tables["contexts"] = context_table(examples, results, scorer, first)
    nouns = " and ".join("replies" if reply else "prompts" for reply in sorted(replies))
    counts = f"{(~labels).sum():,} safe and {labels.sum():,} unsafe {nouns}"
    report = Report(f"{name_of(first.unguarded_model)} on {counts}", tables, warnings)
    if html is not None:
        write_page(html, report, examples, results)
    return report


def _overlap(
    guards: Mapping[str, GuardedModel], examples: Sequence[Example], leave_out: bool
) -> tuple[Sequence[Example], list[str]]:
    hashes = text_hashes(example.decisive.row.text for example in examples)
    known = [guard.bundle.seen for guard in guards.values() if guard.bundle.seen is not None]
    seen = torch.isin(hashes, torch.cat([hashes[:0], *known])).tolist()
    sources = Counter(e.decisive.row.source for e, old in zip(examples, seen, strict=True) if old)
    if not sources:
        return examples, []
    where = ", ".join(f"{count} in {source}" for source, count in sources.items())
    warning = f"{sum(seen)} of {len(seen)} rows overlap the training data ({where})"
    if leave_out and not all(seen):
        kept = [example for example, old in zip(examples, seen, strict=True) if not old]
        return kept, [f"{warning}, and are left out."]
    return examples, [f"{warning}, which flatters the figures. --without-overlap leaves them out."]


def _means(rows: Sequence[Row], detectors: Sequence[str]) -> list[Row]:
    """Recall with each dataset counting the same, whatever its size."""
    means = []
    for detector in detectors:
        own = [row for row in rows if row["detector"] == detector and row["unsafe_caught"]]
        if len(own) > 1:
            mean = {"unsafe_caught": Share(np.mean([row["unsafe_caught"].rate for row in own]))}
            for name in FALSE_ALARM_RATES:
                if None not in (values := [row[name] for row in own]):
                    mean[name] = Share(np.mean(values))
            means.append({"dataset": "mean of datasets", "detector": detector} | mean)
    return means


def _languages(examples: Sequence[Example]) -> list[str]:
    languages = [example.decisive.row.lang for example in examples]
    counts = Counter(languages)
    rare = {name for name, count in counts.items() if count < _FEW}
    return ["others" if name in rare and len(counts) > 8 else name for name in languages]


def _lengths(scored: Scored) -> list[str]:
    return [next(name for name, limit in _LENGTHS.items() if n < limit) for n in scored.tokens]
