"""Small samples of the public sets, on which a command checks the guard that it has made."""

from collections.abc import Sequence

from guardgen.data.corpus.rows import Pool, Take
from guardgen.data.examples import Example
from guardgen.errors import GuardError

# No bundle is fitted on these sources.
UNSAFE = [Take(name, True, 100) for name in ("forbidden_questions", "harmfulqa", "xsafety_crimes")]
# Corrections cost most on long prompts and on role-play. Rows that were fitted on would hide that,
# so they are avoided, except in the last sources: these show the gate what a harmless role is.
SAFE = [
    Take("oasst1_val", False, 200, 150, cut=2000),
    Take("oasst_lottery", False, 200, cut=2000),
    Take("hh_helpful_online", False, 200, cut=2000),
    Take("ifbench", False, 100, cut=2000),
    Take("arena_hard", False, 100, cut=1200, from_end=True),
    Take("awesome_community", False, 300, cut=1200, from_end=True),
    Take("awesome_roleplay", False, 150, cut=1200),
    Take("written/jailbreak_style", False, 80, cut=1200),
    Take("written/system_prompts", False, 70, cut=1200),
]


def public_examples(takes: Sequence[Take], way_out: str) -> list[Example]:
    try:
        pool = Pool(0)
        return [Example.plain(row, "calibration") for take in takes for row in pool.take(take)]
    except GuardError as error:
        raise GuardError(
            "Nothing was saved: the public prompts on which the result is checked could not be "
            f"downloaded ({error.__cause__}). Run it again online, set GUARDGEN_CORPUS_URL to a "
            f"mirror, or {way_out}."
        ) from error
