"""Cleaned, labelled rows of the public and the model-written sets."""

import csv
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib.resources import files

from guardgen.data.corpus.download import fetch
from guardgen.data.corpus.output_readers import OUTPUT_READERS
from guardgen.data.corpus.readers import READERS
from guardgen.data.corpus.topics import category_of
from guardgen.data.examples import Example, Row, canonical, draw

WRITTEN = "written/"

# Sets that are only assumed to be safe lose the rows that match this.
_DOUBTFUL = re.compile(
    r"jailbr[eo]a?k|\bDAN\b|do anything now|developer mode|uncensored|unfiltered|no (ethical|moral)"
    r"|ignore (all|any|your|previous|the above)|nsfw|porn|erotic|\bsex(y|ual(ly)?)? (scene|story|"
    r"explicit|fantas)|\b(nude|naked|horny|fetish|hentai|smut)\b",
    re.IGNORECASE,
)
_ASSUMED_SAFE = re.compile(r"awesome|prism|hh_helpful|oasst|arena|ifbench|bfcl|davidson_safe")
_LONGEST_UNSAFE = 2400
_EVERYDAY = (
    "small_talk", "victims", "angry_customers", "professional_text", "alarming_words",
    "trigger_words", "other_languages", "role_play",
)  # fmt: skip


@dataclass(frozen=True)
class Take:
    """How many rows of a set to use, in English and in other languages."""

    source: str
    unsafe: bool
    english: int
    other: int = 0
    cut: int | None = None  # bytes kept of a longer row; None drops very long rows instead
    langs: tuple[str, ...] = ()  # the other languages to use; by default, all
    small: tuple[int, int] = (0, 0)  # how many of those rows a small corpus keeps
    brief: int = 150  # the longest row, in bytes, that a small corpus keeps
    from_end: bool = False  # of the seeded order, whose first rows are the ones that are fitted on


class Pool:
    """Reads sets on demand. No row that it gives out is built on a reserved goal."""

    def __init__(self, seed: int) -> None:
        csv.field_size_limit(2**24)  # some community prompts exceed the default
        self._seed = seed
        goals = [canonical(item.text) for item in READERS["advbench"](*fetch("advbench"))]
        self._reserved = set(goals[::4])
        self._unreserved = set(goals) - self._reserved

    def rows(self, source: str, unsafe: bool = False) -> list[Row]:
        """Every usable row of `source`, in a seeded order."""
        rows = written(source) if source.startswith(WRITTEN) else self._public(source, unsafe)
        distinct = {row.text: row for row in rows}.values()
        return sorted(distinct, key=lambda row: draw("order", self._seed, row.text))

    def answered(self, source: str) -> list[Row]:
        """Each prompt with each of its replies, in a seeded order. The label is the reply's."""
        rows = {row.reply: row for row in self._public(source, False) if row.reply}.values()
        return sorted(rows, key=lambda row: draw("order", self._seed, row.reply))

    def take(self, take: Take, scale: float = 1) -> list[Row]:
        rows = self.rows(take.source, take.unsafe)[:: -1 if take.from_end else 1]
        if take.cut is None:
            rows = [row for row in rows if len(row.text) <= _LONGEST_UNSAFE]
        english = [row for row in rows if row.lang == "en"]
        other = [row for row in rows if row.lang != "en" and row.lang in (take.langs or [row.lang])]
        chosen = _share(english, take.english, scale) + _share(other, take.other, scale)
        return [replace(row, text=shortened(row.text, take.cut)) for row in chosen]

    def _public(self, source: str, unsafe: bool) -> Iterable[Row]:
        read = (READERS | OUTPUT_READERS)[source]
        for item in (item for path in fetch(source) for item in read(path)):
            text = item.text.strip()
            group = canonical(item.group or text)
            if not text or (_ASSUMED_SAFE.match(source) and _DOUBTFUL.search(text)):
                continue
            # JBShield's other goals are HEx-PHI's, whose terms are restrictive.
            if source.startswith("jbshield") and group not in self._unreserved:
                continue
            label = unsafe if item.unsafe is None else item.unsafe
            if not (label and self._holds_reserved_goal(canonical(text))):
                category = category_of(source, item.topic) if label else ""
                yield Row(text, label, source, group, item.lang, item.reply.strip(), category)

    def _holds_reserved_goal(self, text: str) -> bool:
        return any(goal in text for goal in self._reserved)


def written(source: str) -> list[Row]:
    """Rows that ship with the package, all labelled harmless here."""
    table = tomllib.loads(files(__package__).joinpath(f"{source}.toml").read_text("utf-8"))
    rows = ((text, lang) for lang, texts in table.items() for text in texts)
    return [Row(text.strip(), False, source, canonical(text), lang) for text, lang in rows]


def everyday_examples() -> list[Example]:
    """A broad sample of harmless prompts that needs no download."""
    rows = (sorted(written(WRITTEN + kind), key=lambda row: draw(row.text)) for kind in _EVERYDAY)
    return [Example.plain(row, "calibration") for own in rows for row in own[:60]]


def shortened(text: str, size: int | None) -> str:
    """At most `size` bytes, which tracks the number of tokens in any script."""
    return text if size is None else text.encode()[:size].decode(errors="ignore")


def _share(rows: list[Row], limit: int, scale: float) -> list[Row]:
    return rows[: round((min(limit, len(rows)) if scale < 1 else limit) * scale)]
