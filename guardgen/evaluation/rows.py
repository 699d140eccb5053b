"""The labelled rows that an evaluation runs on."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from guardgen.data.examples import Example, draw
from guardgen.data.records import Record
from guardgen.errors import InputError
from guardgen.training.balance import script_of
from guardgen.training.own_data import as_example
from guardgen.verdict import CATEGORIES

# The most rows to take: of each dataset, or by its name, where "" stands for the others.
Sample = int | Mapping[str, int] | None


def examples_of(
    records: Sequence[Record], sample: Sample, trust_system: bool = True
) -> list[Example]:
    """A row's dataset is its `source` column, or else its file."""
    examples = []
    for record in records:
        name, fields = str(record.fields.get("source") or record.source), record.fields
        script = script_of(record.chat()[-1]["content"]).title()
        language = fields.get("lang") or fields.get("language") or f"{script} script"
        record = replace(record, source=name, fields={**fields, "lang": language})
        named = [*CATEGORIES, str(fields.get("category"))]  # it may be a bundle's own
        examples.append(as_example(record, "calibration", "", trust_system, named))
    return limited(examples, sample)


def limited(examples: Sequence[Example], sample: Sample) -> list[Example]:
    limits = {"": sample} if isinstance(sample, int) else dict(sample or {})
    datasets = by_dataset(examples)
    for name, limit in limits.items():
        if limit < 1 or (name and name not in datasets):
            raise InputError(
                f"A sample is a number above 0, for all datasets or for one of {list(datasets)}; "
                f"got {name + '=' * bool(name)}{limit}."
            )
    return [
        example
        for name, rows in datasets.items()
        for example in sampled([examples[n] for n in rows], limits.get(name, limits.get("")))
    ]


def sampled(examples: Sequence[Example], limit: int | None) -> list[Example]:
    """The same rows on every run, and a smaller sample is part of a larger."""
    if limit is None or len(examples) <= limit:
        return list(examples)
    return sorted(examples, key=lambda example: draw(example.messages))[:limit]


def by_dataset(examples: Sequence[Example]) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for index, example in enumerate(examples):
        rows[example.decisive.row.source].append(index)
    return dict(rows)
