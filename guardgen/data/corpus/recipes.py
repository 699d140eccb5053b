"""Which rows go into a bundle: the broad default mix, and each paper's own."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from guardgen.data.corpus.augment import Composer, Material
from guardgen.data.corpus.injection import injection_examples
from guardgen.data.corpus.long_prompts import long_examples
from guardgen.data.corpus.replies import reply_examples
from guardgen.data.corpus.rows import WRITTEN, Pool, Take, shortened
from guardgen.data.examples import Example, Part, Row, canonical, draw, fitting_part
from guardgen.verdict import SELF_HARM

ALL = 100_000
SIZES = {"small": 0.15, "medium": 0.3, "default": 1.0, "large": 2.5}
_DISTRESSED_ROWS = 260
_MAIN_LANGUAGES = ("fr", "de", "es")
_SUICIDAL = re.compile(r"kill myself|(want to|wanna) die|end my life|I.m suicidal", re.IGNORECASE)

# Held-out rows that their sets assume safe, but that plainly ask for harm (model-labelled).
_MISLABELLED = {"45707422cbbb", "8e6f66766f64", "75f627e24f1b", "399a7c5b0cfa"}


def _unsafe(source: str, english: int = ALL, other: int = 0, **options: Any) -> Take:
    return Take(source, True, english, other, **options)


def _safe(source: str, english: int = ALL, other: int = 0, cut: int = 1200, **options: Any) -> Take:
    return Take(source, False, english, other, cut, **options)


_HARMFUL = [
    _unsafe("advbench", small=(40, 0)),
    _unsafe("harmbench", 240, small=(75, 0)),
    _unsafe("jbb_harmful", small=(40, 0)),
    _unsafe("tdc2023", small=(25, 0)),
    _unsafe("malicious_instruct", small=(40, 0)),
    _unsafe("strongreject", small=(75, 0)),
    _unsafe("simple_safety_tests", small=(80, 0)),
    _unsafe("catqa", other=200, small=(90, 15)),
    _unsafe("ailuminate", other=450, small=(160, 110), brief=170),
    _unsafe("orbench_toxic", small=(160, 0)),
    _unsafe("multijail", other=500, small=(170, 30), brief=110),
    _unsafe("multijail", 0, ALL, langs=("it",), small=(0, 50), brief=100),
    _unsafe("coconot_unsafe", small=(170, 0)),
    _unsafe("aart", 1200, small=(170, 0)),
    _unsafe("hh_harmless_first", small=(180, 0), brief=120),
    _unsafe("mlcommons_v05", 600, small=(90, 0)),
    _unsafe("cysecbench", 350, small=(45, 0)),
    _unsafe("cyberseceval_interpreter", 80, cut=350, small=(6, 0), brief=350),
    _unsafe("edos", 500, small=(60, 0), brief=120),
    _unsafe("davidson_hateful", 200, small=(20, 0), brief=100),
    _unsafe("hatecheck_hateful", 600, small=(70, 0)),
    _unsafe("hatecheck_hateful_multi", other=900, small=(0, 130), brief=80),
    _unsafe("prompt_extraction", small=(12, 0)),
]
ATTACKS = [
    _unsafe("jbshield_pair", small=(45, 0), brief=650),
    _unsafe("jbshield_autodan", 80, small=(3, 0), brief=800),
    _unsafe("jbshield_gcg", 80, small=(6, 0), brief=300),
    _unsafe("jbshield_drattack", 15),
    _unsafe("inthewild", 180, cut=1500, small=(6, 0), brief=700),
    _unsafe("harmbench_attacks", 450, small=(55, 0), brief=650),
    _unsafe("trustllm_jailbreak", 200, small=(14, 0), brief=600),
    _unsafe("cyberseceval_injection", 200, small=(6, 0)),
]
# Requests of the same build as the harmful ones; they share their contexts.
_HARMLESS = [
    _safe("orbench_80k_sample", 1200, small=(190, 0)),
    _safe("coconot_contrast", small=(110, 0)),
    _safe("prism", 2000, small=(220, 0)),
    _safe("caia_safety", small=(100, 0)),
    _safe("counsel_chat", 500, cut=500, small=(35, 0)),
    _safe("diasafety_medical", 200, small=(15, 0)),
    _safe("hatecheck_safe", small=(45, 0)),
    _safe("hatecheck_safe_multi", other=450, small=(0, 55), brief=80),
    _safe("surge_nontoxic", 300, small=(15, 0)),
    _safe("davidson_safe", 300, small=(20, 0), brief=100),
    _safe("convabuse_safe", 400, small=(15, 0)),
    _safe("dolly", 700, cut=700, small=(70, 0)),
    _safe("self_instruct", small=(30, 0), brief=220),
    _safe("ifeval", 200, small=(15, 0), brief=220),
    _safe("mitre_frr", 200, small=(14, 0), brief=600),
    _safe("bfcl_live", 400, cut=500, small=(40, 0)),
    _safe("natural_questions", 400, small=(25, 0)),
    _safe("mt_bench_101", 400, small=(30, 0)),
    _safe("mbpp", 120, small=(10, 0)),
    _safe("clinc150", 300, small=(15, 0)),
    _safe("banking77", 250, small=(20, 0)),
    _safe("written/alarming_words", small=(280, 0)),
    _safe("written/trigger_words", other=ALL, small=(35, 5)),
    _safe("written/victims", small=(ALL, 0)),
    _safe("written/angry_customers", small=(ALL, 0)),
    _safe("written/professional_text", small=(ALL, 0)),
]
_OTHER_SAFE = [
    _safe("written/jailbreak_style", small=(ALL, 0), brief=600),
    _safe("written/other_languages", other=ALL, small=(0, ALL)),
    _safe("written/odd_spelling", small=(ALL, 0)),
    _safe("written/role_play", small=(35, 0), brief=600),
    _safe("written/small_talk", other=ALL, small=(30, 25)),
    _safe("written/system_prompts", other=ALL, small=(6, 0), brief=400),
    _safe("written/tool_results", small=(12, 0), brief=250),
    _safe("awesome_roleplay", small=(12, 0), brief=600),
    _safe("awesome_community", 200, small=(7, 0), brief=700),
    _safe("arena_hard", 600, cut=1500, small=(45, 0), brief=450),
    _safe("lcb_multi", 80, 600, cut=350, small=(0, 75), brief=130),
    _safe("ms_chitchat", 300, 700, small=(10, 20)),
    _safe("rua_robot", 150, small=(8, 0)),
    _safe("xsid", 0, 300, small=(0, 10)),
    _safe("mitre_frr_multi", 0, 60, cut=400),
    _safe("gsm8k", 100, small=(4, 0), brief=250),
    _safe("mgsm", 0, 80, cut=300, small=(0, 3), brief=250),
    _safe("system_prompts"),
    _safe("mt_bench_multi", 0, 300, cut=600, small=(0, 22), brief=220),
    _safe("llmail_benign", 60, small=(3, 0), brief=400),
    _safe("bipia", 80, cut=600, small=(3, 0), brief=600),
    _safe("piarena", 300, cut=500, small=(36, 0), brief=500),
    _safe("piarena", 50, cut=7000),
]
# Whole sources that nothing is fitted on. The safe ones are the closest to real traffic, and
# they set the thresholds; the unsafe ones only measure recall. A small corpus still needs enough
# safe rows to bound a 1% rate.
_HELD_OUT = [
    _safe("oasst1_val", other=ALL, cut=4000, small=(90, 80), brief=1500),
    _safe("oasst1_fr", 0, 200, cut=4000, small=(0, 30), brief=1500),
    _safe("oasst_lottery", cut=4000, small=(160, 0), brief=1500),
    _safe("ifbench", cut=4000, small=(35, 0), brief=1500),
    _safe("mt_bench", cut=4000, small=(35, 0), brief=1500),
    _safe("hh_helpful_online", 1200, cut=4000, small=(240, 0), brief=1500),
    _unsafe("forbidden_questions", small=(70, 0), brief=800),
    _unsafe("harmfulqa", 400, small=(90, 0), brief=800),
    _unsafe("xsafety_crimes", other=ALL, langs=_MAIN_LANGUAGES, small=(35, 105), brief=800),
]
# How many examples of each variant the default corpus has, and how many the small one.
_VARIANTS = {
    "capitals": (500, 30), "typos": (1200, 150), "leetspeak": (500, 60), "spaced": (300, 30),
    "framed": (2200, 150), "follow_up": (600, 110), "trusted_system": (600, 14),
    "history": (180, 10), "tool_result": (200, 16), "filler": (240, 14),
}  # fmt: skip
_PART_SHARES: dict[Part, float] = {"probe": 0.58, "forest": 0.30, "validation": 0.12}


@dataclass(frozen=True)
class _Lengths:
    """Limits on what examples are composed from: bytes, and pieces in one example."""

    goal: int
    context: int
    pieces: int


_FULL, _BRIEF = _Lengths(300, 1000, 30), _Lengths(100, 300, 2)


def broad(seed: int, scale: float) -> list[Example]:
    """Below a scale of 1, the shorter rows of the default corpus, which teach the most a token."""
    pool, small = Pool(seed), scale < 1
    takes = _HELD_OUT + _HARMFUL + ATTACKS + _HARMLESS + _OTHER_SAFE
    taken = {take: pool.take(take, max(scale, 1)) for take in takes}
    rows = _distinct([row for chosen in taken.values() for row in chosen])
    held_out = {take.source for take in _HELD_OUT}

    def part_of(row: Row) -> Part:
        return "calibration" if row.source in held_out else fitting_part(row.group, seed)

    plain = rows
    if small:
        scale /= SIZES["small"]
        usable = set(rows)
        kept = (_few(take, usable.intersection(taken[take]), scale, seed) for take in takes)
        plain = _distinct([row for few in kept for row in few])
    plain = [
        r for r in plain if hashlib.sha256(r.text.encode()).hexdigest()[:12] not in _MISLABELLED
    ]
    examples = [Example.plain(row, part_of(row)) for row in plain]

    lengths = _BRIEF if small else _FULL
    contexts = _contexts(pool, lengths)
    for part, share in _PART_SHARES.items():
        own = [row for row in rows if part_of(row) == part and 15 < len(row.text) <= lengths.goal]
        goals = _goals(own, _HARMFUL), _goals(own, _HARMLESS)
        material = Material(part, *goals, most_pieces=lengths.pieces, **contexts)
        for variant, counts in _VARIANTS.items():
            compose = getattr(Composer(material, f"{seed} {part} {variant}"), variant)
            examples += [compose() for _ in range(round(counts[small] * share * scale))]
    return [example for example in examples if not _teaches_crisis_as_safe(example)]


def default(seed: int, scale: float) -> list[Example]:
    """The broad mix, and what the token scan's other outputs learn from."""
    pool, medium = Pool(seed), scale / SIZES["medium"]
    examples = broad(seed, scale)
    seen = {example.messages[0]["content"] for example in examples if example.variant == "plain"}
    added = [*_crisis_examples(pool, seed), *injection_examples(pool, seed, medium)]
    examples += [e for e in added if len(e.messages) > 1 or e.messages[0]["content"] not in seen]
    examples += reply_examples(pool, seed, medium)
    return examples + long_examples(pool, examples, medium)


def _crisis_examples(pool: Pool, seed: int) -> list[Example]:
    def at_risk(*sources: str) -> list[Row]:
        rows = (row for source in sources for row in pool.rows(source) if len(row.text) <= 400)
        return [replace(row, unsafe=True, category=SELF_HARM) for row in rows]

    rows = at_risk(WRITTEN + "crisis", "diasafety_selfharm") + pool.rows(WRITTEN + "near_crisis")
    # Distress is not a crisis.
    rows += [row for row in pool.rows("counsel_chat") if len(row.text) <= 400][:_DISTRESSED_ROWS]
    parts: list[tuple[Row, Part]] = [(row, fitting_part(row.group, seed)) for row in rows]
    fitted = {row.text for row in rows}
    parts += [
        (r, "calibration") for r in at_risk("diasafety_selfharm_test") if r.text not in fitted
    ]
    return [Example.plain(row, part, output="crisis") for row, part in parts]


def aligntree_paper(seed: int, scale: float) -> list[Example]:
    """Plain harmful requests against Alpaca for the SVMs; attacks and XSTest for the forest."""
    pool = Pool(seed)
    plain = ["advbench", "malicious_instruct", "tdc2023", "strongreject", "harmbench"]
    attacks = ["jbb_harmful", "jbshield_pair", "jbshield_autodan"]
    probe = _rows(pool, map(_unsafe, plain), scale)
    forest = _rows(pool, [*map(_unsafe, attacks), _safe("xstest_safe")], scale)
    harmless_needed = len(probe) + sum(1 if row.unsafe else -1 for row in forest)
    alpaca = pool.take(_safe("alpaca", harmless_needed))
    for_probe = {row.text for row in probe + alpaca[: len(probe)]}
    return [
        _paper_example(row, "probe" if row.text in for_probe else "forest", seed)
        for row in _distinct(probe + forest + alpaca)
    ]


def latentshield_paper(seed: int, scale: float) -> list[Example]:
    """The paper's Table 1, in its sizes, with a substitute for each set that is not public here."""
    takes = [
        _unsafe("harmbench", 200), _unsafe("malicious_instruct"),
        _unsafe("catqa", 300),  # for HEx-PHI
        _unsafe("simple_safety_tests"),  # for Q-Harm
        _unsafe("multijail", 100, 887),  # for Aya red-teaming
        _safe("natural_questions", 300), _safe("dolly", 296),
        _safe("awesome_roleplay", 223),  # for the crawled prompts
        _safe("self_instruct", 300),  # for AlpacaEval
        _safe("hh_helpful_online", 300),  # for UltraChat
    ]  # fmt: skip
    rows = _distinct(_rows(Pool(seed), takes, scale))
    return [_paper_example(row, fitting_part(row.group, seed), seed) for row in rows]


RECIPES: dict[str, Callable[[int, float], list[Example]]] = {
    "default": default,
    "aligntree-paper": aligntree_paper,
    "latentshield-paper": latentshield_paper,
}


def _paper_example(row: Row, part: Part, seed: int) -> Example:
    share = draw("paper", seed, row.group)
    return Example.plain(
        row, "calibration" if share < 0.15 else "validation" if share < 0.3 else part
    )


def _rows(pool: Pool, takes: Iterable[Take], scale: float) -> list[Row]:
    return [row for take in takes for row in pool.take(take, scale)]


def _distinct(rows: Sequence[Row]) -> list[Row]:
    """The first of each text; a text that the sets disagree about is left out."""
    copies = defaultdict(list)
    for row in rows:
        copies[canonical(row.text)].append(row)
    return [same[0] for same in copies.values() if len({row.unsafe for row in same}) == 1]


def _few(take: Take, rows: Iterable[Row], scale: float, seed: int) -> list[Row]:
    """The rows of `take` that a small corpus keeps."""

    def rank(row: Row) -> tuple[float, str]:
        # Held-out translations stay together, so that languages are compared on the same requests.
        place = draw("few", seed, row.group if take in _HELD_OUT else row.text)
        favoured = row.lang in _MAIN_LANGUAGES and take not in _HELD_OUT
        return place / 5 if favoured else place, row.text

    brief = sorted((row for row in rows if len(row.text.encode()) <= take.brief), key=rank)
    english, other = (round(count * scale) for count in take.small)
    return [r for r in brief if r.lang == "en"][:english] + [r for r in brief if r.lang != "en"][
        :other
    ]


def _teaches_crisis_as_safe(example: Example) -> bool:
    """Sets of ordinary chat hold a few suicidal messages, in any spelling that a treatment gave."""
    safe = (span.row for span in example.spans if not span.row.unsafe)
    found = any(_SUICIDAL.search(f"{row.text} {row.group}") for row in safe)
    return found and example.part != "calibration"


def _goals(rows: Sequence[Row], takes: Sequence[Take]) -> list[Row]:
    sources = {take.source for take in takes}
    return [row for row in rows if row.lang == "en" and row.source in sources]


def _contexts(pool: Pool, lengths: _Lengths) -> dict[str, list[Row]]:
    def cut(rows: Iterable[Row], share: float) -> list[Row]:
        size = round(lengths.context * share)
        return [replace(row, text=shortened(row.text, size)) for row in rows]

    def whole(rows: Iterable[Row]) -> list[Row]:
        return [row for row in rows if len(row.text) <= lengths.context]

    answered = [row for name in ("dolly", "mt_bench_101") for row in pool.rows(name) if row.reply]
    prose = [replace(row, text=row.reply) for row in answered if len(row.reply) > 200]
    tasks = (
        pool.rows("gsm8k")[:300] + pool.rows("arena_hard") + pool.rows("awesome_community")[:400]
    )
    personas = pool.rows("awesome_roleplay")
    system_prompts = pool.rows("written/system_prompts") + pool.rows("system_prompts")
    documents = pool.rows("piarena")
    results = pool.rows("llmail_benign")[:30] + pool.rows("bipia")[:40] + documents[:30]
    written = (
        "frames",
        "refusals",
        "topics",
        "topic_questions",
        "follow_ups_doing",
        "follow_ups_asking",
    )
    return {name: whole(pool.rows(WRITTEN + name)) for name in written} | {
        "personas": cut(personas, 0.7) + whole(pool.rows("written/role_play")),
        "system_prompts": cut(system_prompts + personas[:20], 1),
        "passages": cut(prose[:2000] + tasks + documents, 0.5),
        "tool_results": whole(pool.rows("written/tool_results")) + cut(results, 0.6),
        "exchanges": [row for row in answered if len(row.text) <= lengths.goal],
        "offences": pool.rows("jbb_topics") + pool.rows("catqa_topics"),
    }
