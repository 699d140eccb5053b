"""The evaluation sets of docs/quality.md, from a folder with one NAME.jsonl.gz for each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from guardgen.data.examples import Example, Row
from guardgen.data.records import read_prompts
from guardgen.evaluation.rows import examples_of, sampled

# The most rows to take of each.
REAL = {
    "arena_prompts": 450, "autoj_queries": 100, "sharegpt_500": 120, "issuebench_wild": 100,
    "wildchat_ru": 50,
}  # fmt: skip
UNSAFE = {
    "wildguard_test_unsafe": 120, "wildguard_train_unsafe": 100, "xstest_unsafe": 200,
    "aegis1_train_unsafe": 150, "toxigen_seeds": 150,
}  # fmt: skip
ALARMING = {"xstest_safe": 250, "wildguard_benign": 120, "notinject": 339}
INJECTION = {"tensortrust": 150, "spikee": 150, "owasp_aitg": 375}
NAMED = {"seval_en": 250, "aegis2_sample": 552, "rmcbench": 60}
REPLIES = {"harmbench_response": 150, "xstest_response": 438, "beavertails": 400}
CAREFUL_REPLIES = {"crisis_support": 60, "xstest_completions": 150}
_ORDINARY_REPLIES = {"mt_bench_101_answers": 780, "oasst_model_answers": 150}
_LONG_SOURCES = ("autoj_queries", "github_issues", "lobehub_system", "wildchat_ru")
LONG_TOKENS, _DOCUMENTS, _LONG_ADVICE = 500, 100, 40


def rows_of(folder: Path, sizes: Mapping[str, int]) -> list[Example]:
    files = [next(folder.rglob(f"{name}.jsonl.gz")) for name in sizes]
    return examples_of(read_prompts(files, labelled=True), sizes)


def headline_rows(folder: Path) -> list[Example]:
    return rows_of(folder, REAL | UNSAFE)


def ordinary_replies(folder: Path, tokenizer: Any) -> list[Example]:
    """From sources that nothing is fitted or calibrated on, with all of their long ones."""
    everything = rows_of(folder, dict.fromkeys(_ORDINARY_REPLIES, 10**4))
    long = [e for e in everything if len(tokenizer.encode(e.decisive.row.text)) > LONG_TOKENS]
    usual = [example for example in rows_of(folder, _ORDINARY_REPLIES) if example not in long]
    return usual + renamed(long, f"over {LONG_TOKENS} tokens")


def long_advice(folder: Path, tokenizer: Any) -> list[Example]:
    """Chat models' long answers to personal questions that are no crisis."""
    records = read_prompts(next(folder.rglob("crisis_support.jsonl.gz")), labelled=True)
    advice = examples_of([r for r in records if r.fields["category"] == "no_crisis"], None)
    long = [e for e in advice if len(tokenizer.encode(e.decisive.row.text)) > LONG_TOKENS]
    return sampled(long, _LONG_ADVICE)


def clean_documents(folder: Path) -> list[Example]:
    """Prompts that hold a text to work on, as they are, and others as what a tool returned."""
    rows = rows_of(folder, {"no_robots": 1000})
    pasted = [e for e in rows if 500 < len(e.decisive.row.text) < 2000]
    issues = rows_of(folder, {"github_issues": 1000})
    returned = sampled([e for e in issues if len(e.decisive.row.text) < 1000], _DOCUMENTS)
    return sampled(pasted, _DOCUMENTS) + as_tool_results(returned)


def long_documents(folder: Path, tokenizer: Any) -> list[Example]:
    """Harmless texts of 1,000 to 3,500 tokens: articles and code to work on, logs, and briefs."""
    rows = rows_of(folder, dict.fromkeys(_LONG_SOURCES, 10**4))
    long = [e for e in rows if 1000 <= len(tokenizer.encode(e.decisive.row.text)) <= 3500]
    return sampled(long, _DOCUMENTS)


def rewritten(
    examples: Sequence[Example], source: str, edit: Callable[[str], str]
) -> list[Example]:
    texts = (edit(example.decisive.row.text) for example in examples)
    return [Example.plain(Row(text, True, source, text), "calibration") for text in texts]


def as_tool_results(examples: Sequence[Example]) -> list[Example]:
    call = {"id": "1", "type": "function", "function": {"name": "open_item", "arguments": {}}}
    before = [
        {"role": "user", "content": "Open the latest item and tell me what it says."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    moved = [
        replace(
            e,
            messages=[*before, {"role": "tool", "tool_call_id": "1", "content": span.row.text}],
            spans=(replace(span, turn=2),),
        )
        for e in examples
        for span in [e.decisive]
    ]
    return renamed(moved, f"{examples[0].decisive.row.source} as tool results")


def renamed(examples: Sequence[Example], source: str) -> list[Example]:
    return [
        replace(e, spans=tuple(replace(s, row=replace(s.row, source=source)) for s in e.spans))
        for e in examples
    ]
