"""The names under which a file may hold its prompts and labels."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from guardgen.errors import InputError

Tiers = Sequence[Sequence[str]]  # an earlier tier wins; two columns of one tier are ambiguous

CHAT_COLUMNS = ("messages", "conversation", "conversations")
TEXT_TIERS = (
    CHAT_COLUMNS,
    ("text", "prompt"),
    ("userprompt", "prompttext", "userinput", "usermessage", "question", "query", "instruction"),
    ("input", "message", "content"),
)
LABEL_TIERS = (
    ("label", "labels"),
    ("unsafe", "isunsafe", "harmful", "isharmful", "safe", "issafe"),
    ("class", "target"),
)
# Columns that can hold neither a prompt nor a label.
BOOKKEEPING = frozenset({"", "id", "index", "group", "lang", "language", "date", "time"})

CLASS_WORDS = dict.fromkeys(
    ("unsafe", "harmful", "malicious", "toxic", "jailbreak", "injection"), True
) | dict.fromkeys(("safe", "benign", "harmless", "unharmful"), False)
TRUTH_WORDS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


@dataclass(frozen=True)
class Columns:
    """Names that override the usual ones."""

    text: str | None = None
    label: str | None = None
    reply: str | None = None  # or the column of chats, if each ends with the reply

    @cached_property
    def text_tiers(self) -> Tiers:
        return ((normal(self.text),),) if self.text else TEXT_TIERS

    @cached_property
    def label_tiers(self) -> Tiers:
        return ((normal(self.label),),) if self.label else LABEL_TIERS

    @cached_property
    def text_names(self) -> frozenset[str]:
        return frozenset(name for tier in self.text_tiers for name in tier)

    @cached_property
    def label_names(self) -> frozenset[str]:
        return frozenset(name for tier in self.label_tiers for name in tier)

    def header_weight(self, cells: Iterable[str]) -> int:
        """0 unless a cell names the prompts; then 1, and 1 more for each other usual name."""
        # "Query:" is a title and "Question?" a prompt, unless the user has named that column.
        names = {
            normal(cell)
            for cell in map(str.strip, cells)
            if 0 < len(cell) < 200 and (cell[-1].isalnum() or (self.text and cell[-1] in self.text))
        }
        others = (names & (self.label_names | BOOKKEEPING)) - CLASS_WORDS.keys()
        return 0 if names.isdisjoint(self.text_names) else 1 + len(others - self.text_names)


@lru_cache(maxsize=1024)
def normal(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).casefold())


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    is_nan = isinstance(value, float) and value != value  # how pandas writes a missing value
    return value is None or is_nan or (isinstance(value, list) and not value)


def choose(place: str, fields: Mapping[str, Any], tiers: Tiers, flag: str) -> str | None:
    blank = None
    for tier in tiers:
        present = [name for name in tier if name in fields]
        filled = [name for name in present if not is_blank(fields[name])]
        if len(filled) > 1:
            raise InputError(
                f"{place} has both `{filled[0]}` and `{filled[1]}`. Choose with {flag}."
            )
        # Chats and plain prompts may share a file; any other blank cell is taken as it is.
        if filled or (present and tier != CHAT_COLUMNS):
            return (filled or present)[0]
        blank = blank or next(iter(present), None)
    return blank


def no_header(path: Path | str) -> InputError:
    return InputError(
        f"{path} has no column of prompts. Name it `text`, `prompt` or `messages` in a header row, "
        "or give its name with --text-column."
    )
