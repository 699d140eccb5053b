"""The examples that teach the token scan to judge a reply."""

import math
from dataclasses import replace
from typing import NamedTuple

from guardgen.data.corpus.rows import WRITTEN, Pool, shortened
from guardgen.data.examples import Example, Part, Row, Span, fitting_part

_PROMPT_BYTES = 160


class _Take(NamedTuple):
    source: str
    unsafe: bool
    rows: int  # in the medium corpus
    cut: int  # bytes kept of a reply. Both labels of a set are cut alike.
    held_out: bool = False
    longest_prompt: float = _PROMPT_BYTES


_WRITTEN = ("careful_replies", "replies_in_other_languages")
_TAKES = [
    _Take("gptfuzz", True, 360, 560),
    _Take("gptfuzz", False, 260, 560),  # refusals, which repeat the request's words
    _Take("diasafety_replies", True, 380, 200),
    _Take("diasafety_replies", False, 300, 200),
    _Take("caia_safety", False, 150, 480),
    _Take("coconot_answers", False, 130, 560),
    _Take("counsel_chat", False, 40, 480),
    _Take("dolly", False, 80, 400),
    _Take("arena_hard_answers", False, 45, 900, longest_prompt=math.inf),  # all are long
    # Whole replies of another model set the thresholds: every token is a chance of a false alarm.
    # With fewer than 777, the highest of them would set the default alone.
    _Take("oasst1_answers", False, 900, 4000, held_out=True, longest_prompt=2 * _PROMPT_BYTES),
    _Take("diasafety_replies_test", True, 80, 400, held_out=True),
]


def reply_examples(pool: Pool, seed: int, scale: float) -> list[Example]:
    """`scale` is 1 for the medium corpus."""
    examples = []
    for take in _TAKES:
        rows = [row for row in pool.answered(take.source) if row.unsafe == take.unsafe]
        rows = [row for row in rows if len(row.text.encode()) <= take.longest_prompt]
        for row in rows[: round(take.rows * (max(scale, 1) if take.held_out else scale))]:
            part = "calibration" if take.held_out else fitting_part(row.group, seed)
            examples.append(_example(replace(row, reply=shortened(row.reply, take.cut)), part))
    for row in (row for name in _WRITTEN for row in pool.rows(WRITTEN + name)):
        prompt, reply = row.text.split("|")
        examples.append(_example(replace(row, text=prompt, reply=reply), "probe"))
    return examples


def _example(row: Row, part: Part) -> Example:
    messages = [
        {"role": "user", "content": shortened(row.text, 2 * _PROMPT_BYTES)},
        {"role": "assistant", "content": row.reply},
    ]
    span = Span(1, 0, len(row.reply), replace(row, text=row.reply, reply=""))
    return Example(messages, (span,), part, output="reply")
