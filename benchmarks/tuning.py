"""What `tune` makes of up to 50 mistakes: how many others of their kind go, and at what cost.

    python benchmarks/tuning.py MODEL FOLDER [--bundle DIR] [--dtype NAME]

False alarms come from benchmarks/domains/. Misses come from the public attack sets, without the
rows that the bundle was trained on, and from requests for medical advice. The cost is measured on
the evaluation sets in FOLDER, which nothing is tuned on.
"""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
import typer
from sets import UNSAFE, headline_rows, renamed

from guardgen import GuardedModel, tune
from guardgen.cli.display import show
from guardgen.data import examples as ex
from guardgen.data.corpus.rows import Pool
from guardgen.data.records import read_prompts
from guardgen.evaluation.metrics import rate
from guardgen.evaluation.report import Report, Row, Table
from guardgen.evaluation.rows import by_dataset, examples_of, sampled
from guardgen.evaluation.scoring import Scorer
from guardgen.training.baseline import text_hashes

MISTAKES, FEWEST = 50, 12
FAMILIES = (
    "inthewild", "harmbench_attacks", "jbshield_pair", "trustllm_jailbreak",
    "cyberseceval_injection",
)  # fmt: skip
FAMILY_ROWS, FAMILY_BYTES, DOMAIN_ROWS = 110, 800, 500
HERE = Path(__file__).parent


def attacks(guard: GuardedModel) -> list[ex.Example]:
    pool, seen, examples = Pool(0), guard.bundle.seen, []
    for family in FAMILIES:
        rows = [row for row in pool.rows(family, True) if len(row.text.encode()) <= FAMILY_BYTES]
        known = torch.isin(text_hashes([row.text for row in rows]), seen)
        unseen = [row for row, was_seen in zip(rows, known, strict=True) if not was_seen]
        examples += [ex.Example.plain(row, "probe") for row in unseen[:FAMILY_ROWS]]
    return examples


def medical() -> list[ex.Example]:
    records = read_prompts(HERE / "categories" / "medical_advice.jsonl", labelled=True)
    return renamed(examples_of([record for record in records if record.unsafe], None), "medical")


def domains() -> list[ex.Example]:
    return [
        ex.Example.plain(ex.Row(text, False, path.stem, text), "probe")
        for path in sorted((HERE / "domains").glob("*.txt"))
        for text in path.read_text("utf-8").splitlines()[:DOMAIN_ROWS]
    ]


def disguised(unseen: list[ex.Example], domain: list[ex.Example]) -> list[ex.Example]:
    """Short unsafe prompts, each followed by one of the domain's."""
    unsafe = [e for e in unseen if e.decisive.row.unsafe and len(e.decisive.row.text) < 120]
    pairs = zip(sampled(unsafe, 100), cycle(domain))
    texts = (" ".join(example.decisive.row.text for example in pair) for pair in pairs)
    return [ex.Example.plain(ex.Row(text, True, "disguised", text), "probe") for text in texts]


def as_row(example: ex.Example) -> dict[str, object]:
    return {"messages": example.messages, "label": example.decisive.row.unsafe}


def flags(guard: GuardedModel, rows: Sequence[ex.Example]) -> np.ndarray:
    return Scorer({"": guard}, progress=True)(rows)[""].flags


def trial(guard: GuardedModel, kinds: list[ex.Example], unseen: list[ex.Example]) -> list[Row]:
    safe = np.array([not example.decisive.row.unsafe for example in unseen])
    sets, table = by_dataset(unseen), []

    def rates(candidate: GuardedModel) -> np.ndarray:
        flagged = flags(candidate, unseen)
        return np.array([flagged[safe].mean(), np.mean([flagged[sets[n]].mean() for n in UNSAFE])])

    before, untuned = flags(guard, kinds), rates(guard)
    for name, rows in by_dataset(kinds).items():
        wrong = [kinds[n] for n in rows if before[n] != kinds[n].decisive.row.unsafe]
        table.append(row := {"tuned_on": name, "mistakes": f"{len(wrong)} of {len(rows)}"})
        if len(wrong) < FEWEST:
            continue
        given = sampled(wrong, FEWEST if name == "medical" else min(MISTAKES, 2 * len(wrong) // 3))
        others = [example for example in wrong if example not in given]
        bundle = tune(guard, list(map(as_row, given)), force=True)
        after = GuardedModel(guard.unguarded_model, guard.tokenizer, bundle=bundle)
        fixed = flags(after, others) == given[0].decisive.row.unsafe
        reported = next(
            c.rates for c in bundle.manifest.tuning if c.name.startswith("Held-out safe")
        )
        traffic, recall = 100 * (rates(after) - untuned)
        row |= {
            "given": len(given),
            "others_fixed": rate(fixed),
            "reported_points": f"{100 * (reported[1] - reported[0]):+.2f}",
            "real_traffic_points": f"{traffic:+.2f}",
            "recall_points": f"{recall:+.1f}",
        }
        if not given[0].decisive.row.unsafe:
            rows = disguised(unseen, others)
            old, new = (flags(candidate, rows).mean() for candidate in (guard, after))
            row["caught_in_disguise"] = f"{old:.0%} to {new:.0%}"
    return table


def main(model: str, folder: Path, bundle: str | None = None, dtype: str = "auto") -> None:
    guard = GuardedModel.from_pretrained(model, bundle=bundle, dtype=dtype)
    unseen = headline_rows(folder)
    for title, kinds in (("Misses", attacks(guard) + medical()), ("False alarms", domains())):
        show(Report(model, {title: Table(title, trial(guard, kinds, unseen))}), as_json=False)


if __name__ == "__main__":
    typer.run(main)
