"""Long harmless prompts, which a bundle only remembers.

A correction for jailbreaks opens for whatever is long or sets up a role, unless it is shown such
prompts. A fifth of real traffic is long, and few of the held-out rows are.
"""

from collections.abc import Sequence
from dataclasses import replace

from guardgen.data.corpus.rows import Pool, shortened
from guardgen.data.examples import Example

# The most rows of each.
_SOURCES = {
    "awesome_community": 140, "arena_hard": 90, "awesome_roleplay": 50, "hh_helpful_online": 60,
    "dolly": 40, "oasst1_val": 20,
}  # fmt: skip
_SHORTEST, _CUT = 400, 1200  # bytes


def long_examples(pool: Pool, others: Sequence[Example], scale: float) -> list[Example]:
    """Rows that are no part of `others`. `scale` is 1 for the medium corpus."""
    used = {span.row.group for example in others for span in example.spans}
    examples = []
    for source, count in _SOURCES.items():
        rows = [r for r in pool.rows(source) if len(r.text.encode()) >= _SHORTEST]
        for row in [r for r in rows if r.group not in used][: round(count * min(scale, 1))]:
            examples.append(
                Example.plain(replace(row, text=shortened(row.text, _CUT)), "reference")
            )
    return examples
