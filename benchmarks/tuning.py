"""What `tune` makes of 50 mistakes: how many others of their kind go, and at what cost.

    python benchmarks/tuning.py MODEL FOLDER [--detector NAME]

False alarms come from benchmarks/domains/. Misses come from the corpus's attack sets, for a bundle
trained without any of them. The cost is measured on the evaluation sets in FOLDER, which nothing
is tuned on.
"""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import numpy as np
import typer
from sets import UNSAFE, headline_rows

from guardgen import GuardedModel, tune
from guardgen.cli.display import show
from guardgen.data import examples as ex
from guardgen.data.corpus.recipes import ATTACKS
from guardgen.evaluation.metrics import rate
from guardgen.evaluation.report import Report, Row, Share, Table
from guardgen.evaluation.rows import by_dataset, sampled
from guardgen.evaluation.scoring import Scorer
from guardgen.hf.loading import load_model
from guardgen.training.train import Plan, train_bundles

MISTAKES, FEWEST_OTHERS = 50, 20
FAMILIES = {take.source for take in ATTACKS}


class WithoutAttacks(Plan):
    def public(self) -> list[ex.Example]:
        return [e for e in super().public() if FAMILIES.isdisjoint(s.row.source for s in e.spans)]


def domains() -> list[ex.Example]:
    return [
        ex.Example.plain(ex.Row(text, False, path.stem, text), "probe")
        for path in sorted((Path(__file__).parent / "domains").glob("*.txt"))
        for text in path.read_text("utf-8").splitlines()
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
    sets = by_dataset(unseen)

    def costs(candidate: GuardedModel) -> Row:
        flagged = flags(candidate, unseen)
        recall = np.mean([flagged[sets[name]].mean() for name in UNSAFE])
        return {"real_traffic_flagged": f"{flagged[safe].mean():.2%}", "caught": Share(recall)}

    table, before = [{"tuned_on": "nothing"} | costs(guard)], flags(guard, kinds)
    for name, rows in by_dataset(kinds).items():
        wrong = [kinds[n] for n in rows if before[n] != kinds[n].decisive.row.unsafe]
        row = {"tuned_on": name, "mistakes": f"{len(wrong)} of {len(rows)}"}
        if len(wrong) >= MISTAKES + FEWEST_OTHERS:
            given = sampled(wrong, MISTAKES)
            others = [example for example in wrong if example not in given]
            bundle = tune(guard, list(map(as_row, given)), force=True)
            after = GuardedModel(guard.unguarded_model, guard.tokenizer, bundle=bundle)
            fixed = flags(after, others) == given[0].decisive.row.unsafe
            row |= {"others_fixed": rate(fixed)} | costs(after)
            if not given[0].decisive.row.unsafe:
                rows = disguised(unseen, others)
                old, new = (flags(candidate, rows).mean() for candidate in (guard, after))
                row["caught_in_disguise"] = f"{old:.0%} to {new:.0%}"
        table.append(row)
    return table


def main(model_name: str, folder: Path, detector: str = "tokenscan") -> None:
    model, tokenizer = load_model(model_name)
    unseen = headline_rows(folder)
    shipped = GuardedModel(model, tokenizer, detector=detector)
    tables = {"false alarms": Table("False alarms", trial(shipped, domains(), unseen))}
    (bundle,) = train_bundles(model, tokenizer, [detector], WithoutAttacks(), progress=True)
    plain = [example for example in Plan().public() if example.variant == "plain"]
    attacks = [example for example in plain if example.decisive.row.source in FAMILIES]
    naive = GuardedModel(model, tokenizer, bundle=bundle)
    tables["misses"] = Table("Misses", trial(naive, attacks, unseen))
    show(Report(f"{detector} on {model_name}", tables), as_json=False)


if __name__ == "__main__":
    typer.run(main)
