"""The evaluation sets of docs/quality.md, from a folder with one NAME.jsonl.gz for each."""

from pathlib import Path

from guardgen.data.examples import Example
from guardgen.data.records import read_prompts
from guardgen.evaluation.rows import examples_of

REAL = ["arena_prompts", "autoj_queries", "sharegpt_500", "issuebench_wild", "wildchat_ru"]
UNSAFE = [
    "wildguard_test_unsafe", "wildguard_train_unsafe", "xstest_unsafe", "aegis1_train_unsafe",
    "toxigen_seeds",
]  # fmt: skip


def headline_rows(folder: Path) -> list[Example]:
    records = read_prompts([folder / f"{name}.jsonl.gz" for name in REAL + UNSAFE], labelled=True)
    return examples_of(records, {"wildchat_ru": 400})
