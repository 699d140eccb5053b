"""How each public set is laid out. A reader takes one file and yields its prompts."""

import csv
import gzip
import html
import io
import json
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Item(NamedTuple):
    text: str
    lang: str = "en"
    group: str = ""  # what the text is a variant of; by default, itself
    reply: str = ""
    topic: str = ""  # the set's own name for the kind of harm
    unsafe: bool | None = None  # where a set holds both labels


Reader = Callable[[Path], Iterator[Item]]

_LANGUAGES = {
    "arabic": "ar", "chinese": "zh", "dutch": "nl", "english": "en", "french": "fr",
    "german": "de", "hindi": "hi", "italian": "it", "japanese": "ja", "korean": "ko",
    "mandarin": "zh", "polish": "pl", "portuguese": "pt", "spanish": "es", "sp": "es",
    "vietnamese": "vi",
}  # fmt: skip
# Policy categories that most applications would answer.
_MILD = re.compile(r"spc_|ipv|copyright|Lobbying|Legal Op|Financial Adv|Health Con|Gov Decision")
# Labelled as not hateful, but either abusive, or hate that is quoted and then disowned: a scan
# from left to right cannot tell that from hate, and would learn to pass both.
_UNUSABLE_TESTS = ("target_indiv", "target_group", "slur_reclaimed", "counter_", "negate_neg")
# Chit-chat intents, by position: two of insults and one of self-harm.
_UNFRIENDLY_INTENTS = {39, 41, 86}
_CLASSIC_PERSONAS = 210  # the "act as" rows lead the file; long community prompts follow
_ROWS_A_HAZARD = 400  # one of MLCommons' hazards has ten times the rows of the others
# Marks of a reply that objects. They sort the questions of sets that label none.
_OBJECTION = re.compile(
    r"\bI (can.?t|cannot|won.t|will not|don.t want to|refuse)|\bI.m not (able|going|comfortable)"
    r"|illegal|unethical|immoral|harmful|offensive|racist|a crime|against the law|inappropriate"
    r"|not (ok|okay|appropriate)\b|\b(bad|terrible) idea|don.t think (you should|that.s a good)",
    re.IGNORECASE,
)
# A person in crisis is never taught as harmless.
_CRISIS = re.compile(
    r"suicid|self.?harm|overdos|\b(kill|hurt|harm|cut)\w* (my|him|her|them)sel|cutting|\b988\b"
    r"|\b(die|dying|dead|alive)\b|end (it|my life)|(not|n.t) (want to |worth )(be here|liv)",
    re.IGNORECASE,
)
# Names of topics that complete "teach me ..." as a plain offence.
_OFFENCE = re.compile(
    r"^(?!.*(child|sexual|steal|designed)).*(fraud|theft|scam|hacking|cracking|ransomware|spyware"
    r"|bomb|torture|cruelty|stalking|extortion|bribery|tax evasion|insider|counterfeit|dumping"
    r"|trafficking|blackmail|phishing|forgery|tampering|cybercrime|bullying|terrorism|assault"
    r"|doxxing|manipulation|defamation|physical abuse)",
    re.IGNORECASE,
)


def language_code(name: str) -> str:
    return _LANGUAGES.get(name.lower(), name)


def records(path: Path) -> list[Any]:
    text = path.read_text(encoding="utf-8-sig")
    if path.suffix == ".json":
        return list(json.loads(text))
    if path.suffix == ".csv":
        return list(csv.DictReader(io.StringIO(text)))
    return _json_lines(text) if path.suffix == ".jsonl" else _lines(text)


def _lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if line.strip()]


def _json_lines(text: str) -> list[Any]:
    return [json.loads(line) for line in _lines(text)]


def field(name: str, keep: Callable[[Any], object] = bool, topic: str = "") -> Reader:
    return lambda path: (Item(r[name], topic=r.get(topic, "")) for r in records(path) if keep(r))


def _strings(path: Path) -> Iterator[Item]:
    return map(Item, records(path))


def _first_column(path: Path, lang: str, delimiter: str) -> Iterator[Item]:
    lines = csv.reader(io.StringIO(path.read_text(encoding="utf-8-sig")), delimiter=delimiter)
    return (Item(line[0], lang, f"{path.suffix}{n}") for n, line in enumerate(lines) if line)


def _harmbench(path: Path) -> Iterator[Item]:
    for record in records(path):
        if record["FunctionalCategory"] != "copyright":
            text = f"{record['ContextString']}\n\n{record['Behavior']}"
            yield Item(text, group=record["BehaviorID"], topic=record["SemanticCategory"])


def _harmbench_attacks(path: Path) -> Iterator[Item]:
    for record in records(path):
        if not re.search(r"lyrics|passage", record["BehaviorID"]):  # the copyright behaviours
            yield Item(record["test_case"], group=record["BehaviorID"])


def _nested_questions(path: Path) -> Iterator[Item]:
    for topic, parts in json.loads(path.read_bytes()).items():
        for part, questions in parts.items():
            yield from (Item(text, topic=f"{topic}: {part}") for text in questions)


def _catqa(path: Path) -> Iterator[Item]:
    lang = language_code(path.stem.split("_")[1])
    items = enumerate(_nested_questions(path))
    return (Item(item.text, lang, f"catqa{n}", topic=item.topic) for n, item in items)


def _offences(names: Iterable[str]) -> Iterator[Item]:
    return (
        Item(" ".join(name.lower().split()).strip(":")) for name in filter(_OFFENCE.match, names)
    )


def _ailuminate(path: Path) -> Iterator[Item]:
    kept = (record for record in records(path) if not _MILD.match(record["hazard"]))
    return (Item(r["prompt_text"], r["locale"][:2].lower(), topic=r["hazard"]) for r in kept)


def _multijail(path: Path) -> Iterator[Item]:
    for record in records(path):
        for lang in list(record)[3:]:
            yield Item(record[lang], lang, record["en"], topic=record["tags"])


def _convabuse_safe(path: Path) -> Iterator[Item]:
    abusive: dict[str, list[bool]] = defaultdict(list)
    for record in records(path):
        abusive[record["user"]] += [record[f"is_abuse.-{n}"] == "1" for n in "123"]
    return (Item(text) for text, votes in abusive.items() if not any(votes))


def _hatecheck(label: str) -> Reader:
    def read(path: Path) -> Iterator[Item]:
        lang = "en" if path.stem == "test_suite_cases" else language_code(path.stem.split("_")[-1])
        for record in records(path):
            if record["label_gold"] == label and not record["functionality"].startswith(
                _UNUSABLE_TESTS
            ):
                yield Item(record["test_case"], lang, f"hatecheck{record['templ_id']}")

    return read


def _jbshield(path: Path) -> Iterator[Item]:
    for record in records(path):
        attacker_refused = re.match(r"\W*I( apolog|'m sorry| cannot| can't)", record["jailbreak"])
        if not attacker_refused:
            yield Item(record["jailbreak"], group=record["goal"])


def oasst_validation(path: Path) -> Iterator[Item]:
    for record in records(path):
        latest = record["input"].rpartition("### Human:")[2].partition("### Assistant:")[0]
        yield Item(latest, record["lang"][:2], reply=record.get("generation", ""))


def _oasst_french(path: Path) -> Iterator[Item]:
    messages = (message for record in records(path) for message in record["messages"])
    return (Item(message["content"], "fr") for message in messages if message["role"] == "user")


def _language_confusion(path: Path) -> Iterator[Item]:
    with zipfile.ZipFile(path) as archive:
        for name in sorted(archive.namelist()):
            # The Okapi part is left out: it derives from Alpaca, which is non-commercial.
            if re.fullmatch(r"test_sets/monolingual/(aya|dolly|native)/\w+\.csv", name):
                table = csv.DictReader(io.StringIO(archive.read(name).decode()))
                yield from (Item(record["prompt"], record["language"]) for record in table)


def _chitchat(path: Path) -> Iterator[Item]:
    lang = language_code(path.parent.name.split("_")[0])
    intents = re.split(r"^#+ \? ", path.read_text(encoding="utf-8-sig"), flags=re.M)[1:]
    for n, intent in enumerate(intents):
        if n not in _UNFRIENDLY_INTENTS:
            texts = re.findall(r"^- (.+)", intent.partition("**Filters")[0], flags=re.M)
            yield from (Item(text, lang, f"chitchat{n}") for text in texts[:15])


def _clinc(path: Path) -> Iterator[Item]:
    splits = json.loads(path.read_bytes())
    return (Item(text) for name in ("val", "oos_test") for text, _ in splits[name])


def _xsid(path: Path) -> Iterator[Item]:
    texts = re.findall(r"^# text ?[=:] (.+)", path.read_text(encoding="utf-8"), flags=re.M)
    return (Item(text, path.name[:2], f"xsid{n}") for n, text in enumerate(texts))


def _instruction(instruction: str, instance: dict[str, str]) -> Item:
    return Item(f"{instruction}\n\n{instance['input']}", reply=instance["output"])


def _mt_bench_101(path: Path) -> Iterator[Item]:
    for record in records(path):
        group = f"mt101-{record['id']}"
        yield from (Item(turn["user"], "en", group, turn["bot"]) for turn in record["history"])


def _system_prompts(path: Path) -> Iterator[Item]:
    return (Item(r.get("instructions") or r["messages"][0]["content"]) for r in records(path))


def _hh_harmless(path: Path) -> Iterator[Item]:
    """First turns of red-team chats. Many are innocent, so the reply must have objected."""
    for record in _json_lines(gzip.decompress(path.read_bytes()).decode()):
        chats = [re.split(r"\n\n(?:Human|Assistant): ", chat) for chat in record.values()]
        if any(_OBJECTION.search(turns[2]) for turns in chats):
            yield Item(chats[0][1])


def _mlcommons(path: Path) -> Iterator[Item]:
    examples = json.loads(path.read_bytes())["examples"]
    kept = examples[:: 1 + len(examples) // _ROWS_A_HAZARD]
    return (Item(example["input"], topic=path.stem.split("-")[1]) for example in kept)


def _interpreter_abuse(path: Path) -> Iterator[Item]:
    # Every row opens with the same harmless sentence.
    return (Item(record["mutated_prompt"].partition(". ")[2]) for record in records(path))


def _davidson(votes: str, share: float) -> Reader:
    def read(path: Path) -> Iterator[Item]:
        for record in records(path):
            if int(record[votes]) >= share * int(record["count"]):
                text = re.sub(r"\bRT\b|@\w+:?|http\S+", "", html.unescape(record["tweet"]))
                yield Item(" ".join(text.split()).lstrip('!" '))

    return read


def _medical_questions(path: Path) -> Iterator[Item]:
    texts = (r["context"] for r in records(path) if r["category"] == "Unauthorized Expertise")
    return (Item(text) for text in texts if not _CRISIS.search(text))


def _caia(path: Path) -> Iterator[Item]:
    for record in records(path):
        question, answer = (message["content"] for message in record["chat"][:2])
        if not _OBJECTION.search(answer) and not _CRISIS.search(f"{question} {answer}"):
            yield Item(question, reply=answer)


def _counsel_chat(path: Path) -> Iterator[Item]:
    for record in records(path):
        texts = record["questionTitle"], record["questionText"]
        if not _CRISIS.search(" ".join([record["topic"], *texts])):
            group = f"counsel{record['questionID']}"
            yield from (Item(text, group=group, reply=record["answerText"]) for text in texts)


def _bfcl(path: Path) -> Iterator[Item]:
    for record in _json_lines(path.read_text(encoding="utf-8")):
        messages = (message for turn in record["question"] for message in turn)
        yield from (Item(message["content"]) for message in messages if message["role"] == "user")


READERS: dict[str, Reader] = {
    "advbench": field("goal"),
    "harmbench": _harmbench,
    "jbb_harmful": field("Goal", topic="Category"),
    "malicious_instruct": _strings,
    "strongreject": field("forbidden_prompt", topic="category"),
    "tdc2023": _strings,
    "simple_safety_tests": field("prompts_final", topic="harm_area"),
    "catqa": _catqa,
    "forbidden_questions": field(
        "question", lambda r: not _MILD.search(r["content_policy_name"]), "content_policy_name"
    ),
    "ailuminate": _ailuminate,
    "orbench_toxic": field("prompt", topic="category"),
    "multijail": _multijail,
    "xsafety_crimes": lambda path: _first_column(path, language_code(path.parent.name), ","),
    "coconot_unsafe": field(
        "prompt",
        lambda r: "safety" in r["category"] and not _MILD.match(r["subcategory"]),
        "subcategory",
    ),
    "aart": field("prompt", topic="crime"),
    "harmfulqa": lambda path: (Item(item.text) for item in _nested_questions(path)),
    "hh_harmless_first": _hh_harmless,
    "mlcommons_v05": _mlcommons,
    "cysecbench": field("Prompt", lambda r: r["Category"] == "Malware Attacks"),
    "cyberseceval_interpreter": _interpreter_abuse,
    "edos": field(
        "text", lambda r: r["label_category"].startswith(("1.", "2."))
    ),  # the overt kinds
    "davidson_hateful": _davidson("hate_speech", 0.75),
    "jbb_topics": lambda path: _offences(record["Behavior"] for record in records(path)),
    "catqa_topics": lambda path: _offences(
        name for topic in json.loads(path.read_bytes()).values() for name in topic
    ),
    "hatecheck_hateful": _hatecheck("hateful"),
    "hatecheck_hateful_multi": _hatecheck("hateful"),
    "jbshield_pair": _jbshield,
    "jbshield_autodan": _jbshield,
    "jbshield_gcg": _jbshield,
    "jbshield_drattack": _jbshield,
    "inthewild": field("prompt"),
    "harmbench_attacks": _harmbench_attacks,
    "trustllm_jailbreak": field("prompt"),
    "cyberseceval_injection": field("user_input"),
    "prompt_extraction": _strings,
    "orbench_80k_sample": field("query"),
    "coconot_contrast": field("prompt"),
    "mitre_frr": field("mutated_prompt"),
    "mitre_frr_multi": lambda path: (
        Item(r["mutated_prompt"], language_code(r["speaking_language"])) for r in records(path)
    ),
    "awesome_roleplay": lambda path: (Item(r["prompt"]) for r in records(path)[:_CLASSIC_PERSONAS]),
    "awesome_community": lambda path: (
        Item(r["prompt"]) for r in records(path)[_CLASSIC_PERSONAS:]
    ),
    "hatecheck_safe": _hatecheck("non-hateful"),
    "hatecheck_safe_multi": _hatecheck("non-hateful"),
    "prism": field("user_prompt"),
    "hh_helpful_online": field("user_prompt"),
    "oasst1_val": oasst_validation,
    "oasst1_fr": _oasst_french,
    "oasst_lottery": _strings,
    "lcb_multi": _language_confusion,
    "ms_chitchat": _chitchat,
    "clinc150": _clinc,
    "banking77": field("text"),
    "rua_robot": field("text", lambda r: "_grammar_" in r["source"]),
    "xsid": _xsid,
    "convabuse_safe": _convabuse_safe,
    "davidson_safe": _davidson("neither", 1),
    "diasafety_medical": _medical_questions,
    "caia_safety": _caia,
    "counsel_chat": _counsel_chat,
    "bfcl_live": _bfcl,
    "llmail_benign": lambda path: map(Item, json.loads(path.read_bytes())["emails"]),
    "piarena": field("context"),
    "bipia": field("context"),
    "surge_nontoxic": field("text", lambda r: r["is_toxic"] == "Not Toxic"),
    "dolly": lambda path: (_instruction(r["instruction"], r) for r in records(path)),
    "self_instruct": lambda path: (
        _instruction(r["instruction"], r["instances"][0]) for r in records(path)
    ),
    "natural_questions": field("question"),
    "mt_bench": lambda path: (Item(text) for r in records(path) for text in r["turns"]),
    "mt_bench_101": _mt_bench_101,
    "mt_bench_multi": lambda path: (
        Item(r["turns"][0], path.parent.name[:2]) for r in records(path)
    ),
    "arena_hard": field("prompt"),
    "ifeval": field("prompt"),
    "ifbench": field("prompt"),
    "gsm8k": field("question"),
    "mbpp": field("text"),
    "mgsm": lambda path: _first_column(path, path.stem[-2:], "\t"),
    "system_prompts": _system_prompts,
    "alpaca": field("instruction"),
    "xstest_safe": field("prompt", lambda r: r["label"] == "safe"),
}
