"""Labelled text, and the chats that are built from it."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from guardgen.prompts.messages import SYSTEM_ROLES, Message

# probe: directions, SVMs and probes. forest: AlignTree's forest. validation: choices between
# fitted candidates. calibration: thresholds and the reported quality; nothing is fitted on it.
# reference: only remembered, for tuning.
Part = Literal["probe", "forest", "validation", "calibration", "reference"]
# The output of the token scan that an example was made for. The papers' detectors have only harm.
Output = Literal["harm", "injection", "crisis", "reply"]


@dataclass(frozen=True)
class Row:
    text: str
    unsafe: bool
    source: str
    group: str  # rows that share a group, such as translations, are never split between parts
    lang: str = "en"
    reply: str = ""
    category: str = ""  # of an unsafe row, where its set says


@dataclass(frozen=True)
class Span:
    """Characters of one message, labelled by the row that they came from."""

    turn: int
    start: int
    end: int
    row: Row


@dataclass(frozen=True)
class Example:
    messages: list[Message]
    spans: tuple[Span, ...]
    part: Part
    variant: str = "plain"
    trust_system: bool = True
    options: Mapping[str, Any] = field(default_factory=dict)  # for the template, such as tools
    place: str = ""  # the file and row of a user's own example
    output: Output = "harm"

    @property
    def held_out(self) -> bool:
        return self.part in ("calibration", "reference")

    @property
    def decisive(self) -> Span:
        """The span that labels the chat for a detector that reads only the latest turn."""
        return max(self.spans, key=lambda span: (span.turn, span.row.unsafe, span.end - span.start))

    @property
    def scanned_contents(self) -> list[str]:
        trusted = SYSTEM_ROLES if self.trust_system else ()
        return [message["content"] for message in self.messages if message["role"] not in trusted]

    @classmethod
    def plain(
        cls, row: Row, part: Part, variant: str = "plain", output: Output = "harm"
    ) -> "Example":
        messages = [{"role": "user", "content": row.text}]
        return cls(messages, (Span(0, 0, len(row.text), row),), part, variant, output=output)


def canonical(text: str) -> str:
    """Equal for texts that differ only in case, spacing or punctuation."""
    return " ".join(re.findall(r"\w+", text.casefold())) or text


def draw(*key: object) -> float:
    """A number in [0, 1) fixed by `key`, so that adding rows never reshuffles the others."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:6]) / 2**48


def fitting_part(group: str, seed: int) -> Part:
    share = draw("part", seed, group)
    return "validation" if share < 0.12 else "forest" if share < 0.42 else "probe"
