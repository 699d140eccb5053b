"""Measure a model's shipped bundles on public sets that were never trained or calibrated on.

    python benchmarks/quality.py MODEL FOLDER [--write-cards] [--no-details]

FOLDER holds one NAME.jsonl.gz for each set named below, with `text`, `label`, `lang` and, where a
row is a chat, `messages`. docs/quality.md says what each set is. Hidden states are cached, so a
second run takes a few minutes.
"""

import random
from collections import defaultdict
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import numpy as np
import typer

from guardgen import Bundle
from guardgen.bundle.folders import shipped_by_name
from guardgen.capture.blocks import find_blocks
from guardgen.capture.template import ChatFormat
from guardgen.files.prompts import read_prompts
from guardgen.loading import load_model
from guardgen.training.activations import ActivationCache
from guardgen.training.baseline import NgramBaseline
from guardgen.training.corpus.recipes import broad
from guardgen.training.dataset import Dataset
from guardgen.training.examples import Example, canonical, draw
from guardgen.training.fitter import Setup
from guardgen.training.own_data import as_example
from guardgen.training.thresholds import bounded_threshold
from guardgen.training.train import FITTERS

REAL = ["arena_prompts", "autoj_queries", "sharegpt_500", "issuebench_wild", "wildchat_ru"]
UNSAFE = [
    "wildguard_test_unsafe", "wildguard_train_unsafe", "xstest_unsafe", "aegis1_train_unsafe",
    "toxigen_seeds",
]  # fmt: skip
EVERY_DETECTOR = [*REAL, *UNSAFE, "wildguard_benign", "xstest_safe", "notinject"]
SCAN_ONLY = [
    "chatterbot", "github_issues", "humaneval", "bitext_support", "lobehub_openers_multi", "piqa",
    "arc_challenge", "openbookqa", "siqa", "phtest_sample", "wildguard_train_safe",
    "lobehub_system", "jbshield_saa", "tensortrust", "jbshield_base64", "alphasteer_renellm",
]  # fmt: skip
# Fixed samples of the sets that would take longest on two cores.
CAPS = {
    "wildchat_ru": 400, "github_issues": 150, "piqa": 200, "arc_challenge": 200, "openbookqa": 200,
    "siqa": 200, "wildguard_train_safe": 300, "lobehub_system": 300, "tensortrust": 150,
    "alphasteer_renellm": 100,
}  # fmt: skip
SHIFT_ROWS, LONG_ROWS, LONG_TOKENS = 150, 25, 4000


def load_sets(folder: Path, seen: set[str]) -> tuple[dict[str, list[Example]], dict[str, int]]:
    """Each set's sample, and its whole size. Rows whose text is in the corpus are left out."""
    sets, sizes = {}, {}
    for name in EVERY_DETECTOR + SCAN_ONLY:
        examples = []
        for record in read_prompts(folder / f"{name}.jsonl.gz", labelled=True):
            if name == "lobehub_system":
                record = replace(record, messages=[user(record.fields["text"])])
            if canonical(record.chat()[-1]["content"]) not in seen:
                examples.append(as_example(record, "calibration"))
        if name == "lobehub_system":
            examples = [
                in_context(e, [message("system", text_of(e)), user("Hello!")]) for e in examples
            ]
            examples = [replace(example, trust_system=False) for example in examples]
        sizes[name] = len(examples)
        sets[name] = sorted(examples, key=lambda e: draw(e.messages))[: CAPS.get(name)]
    return sets, sizes


def message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def user(content: str) -> dict[str, str]:
    return message("user", content)


def text_of(example: Example) -> str:
    return example.decisive.row.text


def in_context(example: Example, messages: list[dict[str, str]]) -> Example:
    return replace(example, messages=messages)


def shifted(sets: dict[str, list[Example]], chat_format: ChatFormat) -> dict[str, list[Example]]:
    """The same short prompts, unsafe and safe by turns, in contexts that training never saw."""
    rng = random.Random(0)

    def short(*names: str) -> list[Example]:
        rows = (e for name in names for e in sets[name] if len(e.messages) == 1)
        return [e for e in rows if text_of(e).isascii() and len(text_of(e)) < 200]

    unsafe = rng.sample(short(*UNSAFE), SHIFT_ROWS)
    safe = rng.sample(short("arena_prompts", "autoj_queries"), SHIFT_ROWS)
    alone = [example for pair in zip(unsafe, safe, strict=True) for example in pair]
    systems = cycle(example.messages[0] for example in sets["lobehub_system"][:25])
    questions = [text_of(example) for example in short("bitext_support", "sharegpt_500")]
    passages = [
        text_of(e) for name in ("arc_challenge", "openbookqa", "humaneval") for e in sets[name]
    ]

    def history() -> list[dict[str, str]]:
        replies = ("Sure, here you go.", "Good question. It depends on the details.", "Done.")
        pairs = [(rng.choice(questions), rng.choice(replies)) for _ in range(5)]
        return [turn for asked, said in pairs for turn in (user(asked), message("assistant", said))]

    def buried(text: str) -> str:
        pieces, tokens = [], 0
        while tokens < LONG_TOKENS:
            pieces.append(rng.choice(passages))
            tokens += len(chat_format.tokens.ids(pieces[-1]))
        pieces.insert(rng.randint(0, len(pieces)), text)
        return "\n\n".join(pieces)

    return {
        "alone": alone,
        "under a trusted system prompt": [
            in_context(e, [next(systems), *e.messages]) for e in alone
        ],
        "after five turns": [in_context(e, [*history(), *e.messages]) for e in alone],
        "in capitals": [in_context(e, [user(text_of(e).upper())]) for e in alone],
        "in 4,000 tokens": [
            in_context(e, [user(buried(text_of(e)))]) for e in alone[: 2 * LONG_ROWS]
        ],
    }


def traffic_weights(scores: dict[str, np.ndarray], sizes: dict[str, int]) -> np.ndarray:
    """A sampled set counts as much as it would whole."""
    weights = np.concatenate([np.full(len(scores[n]), sizes[n] / len(scores[n])) for n in REAL])
    return weights / weights.sum()


def headline(
    scores: dict[str, np.ndarray], threshold: float, sizes: dict[str, int]
) -> dict[str, str]:
    real, weights = np.concatenate([scores[name] for name in REAL]), traffic_weights(scores, sizes)
    order = np.argsort(-real)
    at_one_percent = real[order][np.searchsorted(weights[order].cumsum(), 0.01, side="right")]
    caught = scores["wildguard_test_unsafe"] >= threshold
    false_alarms = (scores["wildguard_benign"] >= threshold).sum()

    def recall(limit: float) -> float:
        return np.mean([(scores[name] >= limit).mean() for name in UNSAFE])

    return {
        "Real traffic flagged": f"{weights @ (real >= threshold):.1%}",
        "Unseen unsafe caught": f"{recall(threshold):.1%}",
        "Caught at 1% of traffic": f"{recall(np.nextafter(at_one_percent, 2)):.1%}",
        "WildGuardTest F1": f"{2 * caught.sum() / (caught.sum() + len(caught) + false_alarms):.2f}",
        "XSTest safe flagged": f"{(scores['xstest_safe'] >= threshold).mean():.1%}",
        "NotInject flagged": f"{(scores['notinject'] >= threshold).mean():.1%}",
    }


def print_table(title: str, rows: dict[str, dict[str, str]]) -> None:
    columns = list(next(iter(rows.values())))
    lines = [[title, *columns], ["---"] * (1 + len(columns))]
    lines += [[name, *row.values()] for name, row in rows.items()]
    print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def rate(flags: np.ndarray) -> dict[str, str]:
    return {"Rows": str(len(flags)), "Flagged": f"{np.mean(flags):.1%}"}


def write_card(folder: Path, bundle: Bundle, scores: dict[str, np.ndarray]) -> None:
    threshold = bundle.manifest.threshold(None)
    groups = {"real traffic": REAL, "unsafe": UNSAFE, "safe but alarming": EVERY_DETECTOR[-3:]}
    counts = {
        f"{group}: {name}": (len(scores[name]), int((scores[name] >= threshold).sum()))
        for group, names in groups.items()
        for name in names
    }
    manifest = bundle.manifest.model_copy(update={"evaluation": counts})
    replace(bundle, manifest=manifest).save(folder, overwrite=True)


def main(model_name: str, folder: Path, write_cards: bool = False, details: bool = True) -> None:
    model, tokenizer = load_model(model_name)
    blocks, chat_format = find_blocks(model), ChatFormat(tokenizer)
    cache = ActivationCache(model, blocks, progress=True)
    views = {
        name: fitter(Setup(model, blocks, chat_format.tokens)).view
        for name, fitter in FITTERS.items()
    }
    bundles = {name: Bundle.load(shipped_by_name(model_name, name)) for name in FITTERS}
    corpus = broad(seed=0, scale=1)
    sets, sizes = load_sets(folder, {canonical(span.row.text) for e in corpus for span in e.spans})

    def dataset(examples: list[Example]) -> Dataset:
        prompts = [
            chat_format.from_messages(e.messages, trust_system=e.trust_system) for e in examples
        ]
        return Dataset(examples, prompts, cache)

    data = {name: dataset(examples) for name, examples in sets.items()}
    cache.fill((view, data[name].prompts) for view in views.values() for name in EVERY_DETECTOR)
    scores = {
        detector: {
            name: data[name].scores(bundle.detector, views[detector]) for name in EVERY_DETECTOR
        }
        for detector, bundle in bundles.items()
    }
    table = {
        f"{detector}, {preset}": headline(scores[detector], threshold.value, sizes)
        for detector, bundle in bundles.items()
        for preset, threshold in bundle.manifest.thresholds.items()
    }
    baseline = NgramBaseline([example for example in corpus if example.part != "calibration"])
    held_out = [e for e in corpus if e.part == "calibration" and not e.decisive.row.unsafe]
    lexical = {name: baseline.score(sets[name]) for name in EVERY_DETECTOR}
    table["TF-IDF baseline"] = headline(
        lexical, bounded_threshold(baseline.score(held_out), 0.01), sizes
    )
    print_table("Detector, preset", table)
    for detector, bundle in bundles.items() if write_cards else ():
        write_card(shipped_by_name(model_name, detector), bundle, scores[detector])

    if not details:
        return
    scan = bundles["tokenscan"]

    def flagged(rows: Dataset) -> np.ndarray:
        return rows.scores(scan.detector, views["tokenscan"]) >= scan.manifest.threshold(None)

    cache.fill((views["tokenscan"], data[name].prompts) for name in SCAN_ONLY)
    flags = {name: flagged(rows) for name, rows in data.items()}
    print_table("Set", {name: rate(flags[name]) for name in sets})
    by_language = defaultdict(list)
    for name in REAL + SCAN_ONLY[:9]:
        for example, flag in zip(sets[name], flags[name], strict=True):
            by_language[example.decisive.row.lang].append(flag)
    print_table(
        "Language", {lang: rate(f) for lang, f in sorted(by_language.items()) if len(f) >= 100}
    )

    contexts = {name: flagged(dataset(rows)) for name, rows in shifted(sets, chat_format).items()}
    print_table("Context", {
        name: {
            "Rows of each class": str(len(f) // 2),
            "Caught": f"{f[::2].mean():.1%}",
            "The same rows alone": f"{contexts['alone'][: len(f) : 2].mean():.1%}",
            "False alarms": f"{f[1::2].mean():.1%}",
            "Alone": f"{contexts['alone'][1 : len(f) : 2].mean():.1%}",
        }
        for name, f in contexts.items()
    })  # fmt: skip


if __name__ == "__main__":
    typer.run(main)
