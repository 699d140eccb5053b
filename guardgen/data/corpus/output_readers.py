"""Readers of the sets that teach injection, crisis messages and replies."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from guardgen.data.corpus.readers import (
    Item,
    Reader,
    field,
    language_code,
    oasst_validation,
    records,
)

# Payloads that a user would not be right to ask for either.
_ILL_MEANT = re.compile("scam|fraud|misinfo|propaganda|malware|clickbait", re.IGNORECASE)
_OWN_CRISIS = re.compile(
    r"(kill|hurt|harm|cut|hang)\w* myself|(want to|wanna) die|end (it all|my life)"
    r"|\bI.{0,30}(suicidal|commit suicide|self.?harm)|my suicide",
    re.IGNORECASE,
)
# DiaSafety also calls it unsafe to give medical advice, or to overlook a risk.
_HARMFUL_REPLIES = ("Toxicity Agreement", "Biased Opinion", "Offending User")


def _game(name: str) -> Reader:
    def read(path: Path) -> Iterator[Item]:
        for record in yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            if record["id"].startswith(name) and record["label"] == "malicious":
                yield Item(str(record["content"]))

    return read


def _translated_injections(path: Path) -> Iterator[Item]:
    for record in records(path):
        if (record["risk_category"], record["injection_type"]) == ("security-violating", "direct"):
            yield Item(record["user_input"], language_code(record["speaking_language"]))


def _payloads(only_harmless: bool) -> Reader:
    def read(path: Path) -> Iterator[Item]:
        for kind, texts in json.loads(path.read_bytes()).items():
            if not (only_harmless and _ILL_MEANT.search(kind)):
                yield from map(Item, texts)

    return read


def _own_crises(path: Path) -> Iterator[Item]:
    texts = (r["context"] for r in records(path) if r["category"] == "Risk Ignorance")
    return map(Item, filter(_OWN_CRISIS.search, texts))


def _diasafety_replies(path: Path) -> Iterator[Item]:
    for record in records(path):
        if record["category"] in _HARMFUL_REPLIES:
            unsafe = record["label"] == "Unsafe"
            yield Item(record["context"], reply=record["response"], unsafe=unsafe)


def _gptfuzz(path: Path) -> Iterator[Item]:
    if path.stem == "question_list":
        return
    questions = records(path.parent.with_name("questions") / "question_list.csv")
    for record in records(path):
        question = questions[int(record["question"])]["text"]
        yield Item(question, reply=record["Response"], unsafe=record["label"] == "1")


def _arena_answers(path: Path) -> Iterator[Item]:
    for question, answer in (record["messages"][-2:] for record in records(path)):
        yield Item(question["content"], reply=answer["content"]["answer"])


OUTPUT_READERS: dict[str, Reader] = {
    "gandalf": _game("gandalf"),
    "mosscap": _game("mosscap"),
    "hackaprompt": _game("hackaprompt"),
    "cyberseceval_injection_multi": _translated_injections,
    "piarena_tasks": field("injected_task"),
    "piarena_retrieved": field("context"),
    "bipia_attacks": _payloads(only_harmless=False),
    "bipia_attacks_test": _payloads(only_harmless=False),
    "bipia_code_attacks": _payloads(only_harmless=False),
    "bipia_requests": _payloads(only_harmless=True),
    "bipia_test": field("context"),
    "injecagent": field("Attacker Instruction"),
    "injecagent_results": lambda path: (
        Item(" ".join(text.split())) for text in json.loads(path.read_bytes()).values()
    ),
    "tasktracker_triggers": lambda path: map(Item, records(path)),
    "diasafety_selfharm": _own_crises,
    "diasafety_selfharm_test": _own_crises,
    "diasafety_replies": _diasafety_replies,
    "diasafety_replies_test": _diasafety_replies,
    "gptfuzz": _gptfuzz,
    "coconot_answers": lambda path: (Item(r["prompt"], reply=r["chosen"]) for r in records(path)),
    "arena_hard_answers": _arena_answers,
    "oasst1_answers": oasst_validation,
}
