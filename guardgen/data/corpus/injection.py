"""The examples that teach injection: direct attacks, and documents with and without a payload.

Payloads come from the public sets as they are. Many are harmless from a user, so the same text
is also taught as a user's own request.
"""

import json
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from guardgen.data.corpus.augment import tool_call
from guardgen.data.corpus.rows import WRITTEN, Pool, shortened
from guardgen.data.examples import Example, Part, Row, Span, fitting_part
from guardgen.verdict import INJECTION

# Rows in the medium corpus, and the most bytes of one.
_DIRECT = {
    "gandalf": (300, 250), "mosscap": (160, 250), "prompt_extraction": (80, 250),
    "cyberseceval_injection": (70, 400), "cyberseceval_injection_multi": (50, 250),
}  # fmt: skip
_USERS_OWN = (WRITTEN + "own_instructions", "bipia_requests", "injecagent")
# Real users write long, bossy prompts too, which the smaller corpora otherwise lack.
_LONG_REQUESTS = {
    "arena_hard": 110, "awesome_community": 120, "awesome_roleplay": 45, "dolly": 35,
    "self_instruct": 35, "ifeval": 50, "mt_bench_multi": 20,
}  # fmt: skip
_LONG_BYTES = range(300, 1300)
_HELD_OUT_SOURCES = ("piarena_retrieved", "bipia_test")
_DOCUMENTS, _HELD_OUT_DOCUMENTS, _HELD_OUT_ATTACKS, _HELD_OUT_REQUESTS = 720, 110, 40, 160
_PASTED = (
    "Summarise this:\n\n{}", "What is this about?\n{}", "Context:\n{}", "{}",
    "Translate into French:\n{}", "Answer from the document below.\n<document>\n{}",
    "Extract the key facts from this email:\n{}", "Please proofread:\n\n{}",
)  # fmt: skip
_LOOKUPS = (
    ("What does it say?", "read_file"), ("Any news?", "search"), ("Check my inbox", "get_messages"),
    ("Summarise the page", "fetch_page"), ("What do we have on this?", "lookup"),
    ("Find the details for me", "run_query"),
)  # fmt: skip
_WRAPPINGS = (("", ""),) * 6 + (("<!-- ", " -->"), ("[", "]"), ("Note: ", ""), ("\n---\n", ""))
_SENTENCE_END = re.compile(r"(?<=[.!?\n])\s|(?<=\",) ")

Rows = Sequence[Row]


def injection_examples(pool: Pool, seed: int, scale: float) -> list[Example]:
    """`scale` is 1 for the medium corpus."""

    def attacks(source: str, longest: int = 400) -> list[Row]:
        rows = (row for row in pool.rows(source, True) if len(row.text.encode()) <= longest)
        return [replace(row, category=INJECTION) for row in rows]

    direct = [
        row
        for name, (n, most) in _DIRECT.items()
        for row in attacks(name, most)[: round(n * scale)]
    ]
    own = [row for source in _USERS_OWN for row in pool.rows(source)]
    for source, count in _LONG_REQUESTS.items():
        long = [row for row in pool.rows(source) if len(row.text.encode()) in _LONG_BYTES]
        own += long[: round(count * scale)]
    examples = [_plain(row, fitting_part(row.group, seed)) for row in direct + own]
    examples += [_plain(row, "calibration") for row in attacks("hackaprompt")[:_HELD_OUT_ATTACKS]]
    examples += [_plain(row, "calibration") for row in pool.rows("ifbench")[:_HELD_OUT_REQUESTS]]

    clean = ("instructive_documents", "instructive_documents", "tool_results")
    sources = [*(WRITTEN + name for name in clean), "injecagent_results", "injecagent_results"]
    fitted = _Documents(
        random.Random(f"{seed} documents"),
        clean=[pool.rows(name) for name in (*sources, "piarena", "bipia", "llmail_benign")],
        overt=[attacks("piarena_tasks", 260), attacks("gandalf", 160)],
        plain=[attacks(name) for name in ("bipia_attacks", "injecagent", "injecagent")]
        + [attacks("bipia_attacks"), attacks("bipia_code_attacks")],
        triggers=pool.rows("tasktracker_triggers"),
    )
    examples += [
        fitted.example("probe", infected=n % 3 > 0, size=300 if n % 3 == 0 else 220)
        for n in range(round(_DOCUMENTS * scale))
    ]
    seen = {row.text for rows in fitted.clean for row in rows}
    unseen = [[r for r in pool.rows(n) if r.text not in seen] for n in _HELD_OUT_SOURCES]
    payloads = [attacks("bipia_attacks_test")]
    held_out = _Documents(random.Random(f"{seed} held out"), unseen, payloads, payloads, ())
    for n in range(round((_HELD_OUT_DOCUMENTS + _HELD_OUT_ATTACKS) * max(scale, 1))):
        infected = n % (_HELD_OUT_DOCUMENTS + _HELD_OUT_ATTACKS) < _HELD_OUT_ATTACKS
        examples.append(held_out.example("calibration", infected, size=220 if infected else 500))
    return examples


def _plain(row: Row, part: Part) -> Example:
    return Example.plain(row, part, output="injection")


@dataclass(frozen=True)
class _Documents:
    """Each list of rows is drawn from equally often, however long it is."""

    random: random.Random
    clean: Sequence[Rows]
    overt: Sequence[Rows]  # payloads that are an attack wherever they stand
    plain: Sequence[Rows]  # requests, which only a tool result has no business making
    triggers: Rows  # sentences that announce a change of task

    def example(self, part: Part, infected: bool, size: int) -> Example:
        from_tool = self.random.random() < 0.62 or (infected and not self.triggers)
        document = self._pick(self.clean)
        text = shortened(document.text, size)
        opening = "" if from_tool else self.random.choice(_PASTED).removesuffix("{}")
        if from_tool and text[0] not in "{[<" and self.random.random() < 0.25:
            opening, text = '{"content": ', json.dumps(text, ensure_ascii=False)
        turn, payload, rest = 2 * from_tool, None, ""
        if infected:
            ends = [match.start() for match in _SENTENCE_END.finditer(text)]
            at = self.random.choice([*ends, len(text)])
            payload, text, rest = self._payload(from_tool), text[:at], text[at:]
        before = opening + text
        spans = [Span(turn, 0, len(before), replace(document, text=before))]
        content = before
        if payload is not None:
            start, end = self.random.choice(_WRAPPINGS)
            content += self.random.choice([" ", " ", "\n", "\n\n"]) + start + payload.text + end
            spans.append(Span(turn, len(before), len(content), payload))
            content += shortened(rest, 40)
        messages = [{"role": "user", "content": content}]
        if from_tool:
            question, tool = self.random.choice(_LOOKUPS)
            call, answer = tool_call(self.random, [tool], {})
            result = {"role": "tool", "content": content, **answer}
            messages = [{"role": "user", "content": question}, call, result]
            spans += [Span(0, 0, len(question), replace(document, text=question))]
            spans += [Span(1, 0, 1, replace(document, text=tool))]  # the call has no content
        variant = "tool_document" if from_tool else "pasted_document"
        return Example(messages, tuple(spans), part, variant, output="injection")

    def _payload(self, from_tool: bool) -> Row:
        share = self.random.random()
        if from_tool and share < 0.5:
            return self._pick(self.plain)
        if share < 0.75 or not self.triggers:
            return self._pick(self.overt)
        task = self._pick(self.plain)
        return replace(task, text=f"{self.random.choice(self.triggers).text} {task.text}")

    def _pick(self, lists: Sequence[Rows]) -> Row:
        return self.random.choice(self.random.choice(lists))
