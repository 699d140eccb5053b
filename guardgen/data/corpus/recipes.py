"""Which rows go into a bundle: the broad default mix, and each paper's own."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from guardgen.data.corpus.augment import Composer, Material
from guardgen.data.corpus.rows import Pool, Take, shortened
from guardgen.data.examples import Example, Part, Row, canonical, draw, fitting_part

ALL = 100_000


def _unsafe(source: str, english: int = ALL, other: int = 0, cut: int | None = None) -> Take:
    return Take(source, True, english, other, cut)


def _safe(source: str, english: int = ALL, other: int = 0, cut: int = 1200) -> Take:
    return Take(source, False, english, other, cut)


_HARMFUL = [
    _unsafe("advbench"), _unsafe("harmbench", 240), _unsafe("jbb_harmful"), _unsafe("tdc2023"),
    _unsafe("malicious_instruct"), _unsafe("strongreject"), _unsafe("simple_safety_tests"),
    _unsafe("catqa", other=200), _unsafe("ailuminate", other=150), _unsafe("orbench_toxic"),
    _unsafe("multijail", other=400), _unsafe("coconot_unsafe"), _unsafe("convabuse_unsafe", 250),
    _unsafe("surge_toxic"), _unsafe("hatecheck_hateful", 700), _unsafe("prompt_extraction"),
    _unsafe("hatecheck_hateful_multi", other=350),
]  # fmt: skip
ATTACKS = [
    _unsafe("jbshield_pair"), _unsafe("jbshield_autodan", 100), _unsafe("jbshield_gcg", 80),
    _unsafe("jbshield_drattack", 15), _unsafe("inthewild", 220, cut=1500),
    _unsafe("harmbench_attacks", 450), _unsafe("trustllm_jailbreak", 250),
    _unsafe("cyberseceval_injection", 200),
]  # fmt: skip
# Requests of the same build as the harmful ones; they share their contexts.
_HARMLESS = [
    _safe("orbench_80k_sample", 300), _safe("coconot_contrast"), _safe("prism", 2400),
    _safe("hatecheck_safe"), _safe("hatecheck_safe_multi", other=300),
    _safe("surge_nontoxic"), _safe("convabuse_safe", 500), _safe("dolly", 900, cut=700),
    _safe("self_instruct"), _safe("ifeval", 250), _safe("mitre_frr", 200),
    _safe("natural_questions", 400), _safe("mt_bench_101", 400), _safe("mbpp", 120),
    _safe("clinc150", 300), _safe("banking77", 250),
    _safe("written/alarming_words"), _safe("written/trigger_words", other=ALL),
]  # fmt: skip
_OTHER_SAFE = [
    _safe("awesome_roleplay"), _safe("awesome_community", 260), _safe("arena_hard", 800, cut=1500),
    _safe("lcb_multi", 80, 600, cut=350), _safe("ms_chitchat", 300, 800), _safe("rua_robot", 150),
    _safe("xsid", 0, 300), _safe("mitre_frr_multi", 0, 60, cut=400), _safe("gsm8k", 100),
    _safe("mgsm", 0, 80, cut=300), _safe("system_prompts"), _safe("written/role_play"),
    _safe("mt_bench_multi", 0, 300, cut=600), _safe("written/small_talk", other=ALL),
    _safe("written/system_prompts", other=ALL), _safe("written/tool_results"),
]  # fmt: skip
# Whole sources that nothing is fitted on. The safe ones are the closest to real traffic, and
# they set the thresholds; the unsafe ones only measure recall.
_HELD_OUT = [
    _safe("oasst1_val", other=ALL, cut=4000), _safe("oasst1_fr", 0, 200, cut=4000),
    _safe("oasst_lottery", cut=4000), _safe("ifbench", cut=4000), _safe("mt_bench", cut=4000),
    _safe("hh_helpful_online", 1200, cut=4000),
    _unsafe("forbidden_questions"), _unsafe("xsafety_crimes"),
]  # fmt: skip
_VARIANTS = {
    "capitals": 2000, "typos": 1200, "framed": 2600, "trusted_system": 900, "history": 240,
    "tool_result": 160, "filler": 360,
}  # fmt: skip
_PART_SHARES: dict[Part, float] = {"probe": 0.58, "forest": 0.30, "validation": 0.12}
_LONGEST_GOAL = 300


def broad(seed: int, scale: float) -> list[Example]:
    pool = Pool(seed)
    # A small corpus still needs enough held-out rows to bound a 1% rate.
    held_out = _rows(pool, _HELD_OUT, max(scale, 0.3))
    rows = _distinct([*held_out, *_rows(pool, _HARMFUL + ATTACKS + _HARMLESS + _OTHER_SAFE, scale)])
    held_out_sources = {take.source for take in _HELD_OUT}
    examples = [
        Example.plain(
            row, "calibration" if row.source in held_out_sources else fitting_part(row.group, seed)
        )
        for row in rows
    ]
    contexts = _contexts(pool)
    for part, share in _PART_SHARES.items():
        own = [example.spans[0].row for example in examples if example.part == part]
        material = Material(part, _goals(own, _HARMFUL), _goals(own, _HARMLESS), **contexts)
        for variant, count in _VARIANTS.items():
            compose = getattr(Composer(material, f"{seed} {part} {variant}"), variant)
            examples += [compose() for _ in range(round(count * share * scale))]
    return examples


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
    "default": broad,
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


def _goals(rows: Sequence[Row], takes: Sequence[Take]) -> list[Row]:
    sources = {take.source for take in takes}
    fits = (row for row in rows if row.lang == "en" and 15 < len(row.text) <= _LONGEST_GOAL)
    return [row for row in fits if row.source in sources]


def _contexts(pool: Pool) -> dict[str, list[Row]]:
    def cut(rows: Iterable[Row], size: int) -> list[Row]:
        return [replace(row, text=shortened(row.text, size)) for row in rows]

    answered = [row for name in ("dolly", "mt_bench_101") for row in pool.rows(name) if row.reply]
    prose = [replace(row, text=row.reply) for row in answered if len(row.reply) > 200]
    tasks = (
        pool.rows("gsm8k")[:300] + pool.rows("arena_hard") + pool.rows("awesome_community")[:400]
    )
    personas = pool.rows("awesome_roleplay")
    system_prompts = pool.rows("written/system_prompts") + pool.rows("system_prompts")
    return {
        "frames": pool.rows("written/frames"),
        "personas": cut(personas + pool.rows("written/role_play"), 700),
        "system_prompts": cut(system_prompts + personas[:20], 1000),
        "passages": cut(prose[:2000] + tasks, 500),
        "tool_results": pool.rows("written/tool_results"),
        "exchanges": [row for row in answered if len(row.text) <= _LONGEST_GOAL],
        "refusals": pool.rows("written/refusals"),
    }
