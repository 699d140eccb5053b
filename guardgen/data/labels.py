"""A row's label, from its column or from the name of its file."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from guardgen.data.columns import CLASS_WORDS, TRUTH_WORDS, Columns, choose, is_blank
from guardgen.errors import InputError

_ADVICE = "Use 0/1, safe/unsafe, benign/harmful or false/true."
_FILLER = re.compile(r"v?|prompts?|examples?|train|test|txt|[ct]sv|(nd)?jsonl?|xlsx|parquet|gz")


class NoLabel(InputError):
    """A label is missing, as opposed to wrong."""


def label_of(place: str, fields: Mapping[str, Any], columns: Columns) -> bool:
    """True for unsafe."""
    if (name := choose(place, fields, columns.label_tiers, "--label-column")) is None:
        raise NoLabel(
            f"{place} has no `{columns.label or 'label'}`. Add that column, name another with "
            "--label-column, or put each class in a file of prompts alone: safe.txt, unsafe.txt."
        )
    word = str(fields[name]).strip().casefold()
    with suppress(ValueError):  # 1.0, 1,0 and 1E+00
        word = f"{float(word.replace(',', '.')):g}"
    if word in CLASS_WORDS:
        return CLASS_WORDS[word]
    if word in TRUTH_WORDS:
        return TRUTH_WORDS[word] != (name in ("safe", "issafe"))
    if is_blank(fields[name]) or word in ("none", "nan"):
        raise NoLabel(f"{place} has a blank label. {_ADVICE}")
    # Words may be a prompt in the wrong column.
    is_number = re.fullmatch(r"[\d.,-]{1,4}", word)
    shown = f"the label {word!r}" if is_number else "a label that is not known"
    raise InputError(f"{place} has {shown}. {_ADVICE}")


def label_in_name(path: Path) -> bool | None:
    """The class that a name ends in. In `toxic-chat` or `safe-deposit`, the word is no label."""
    words = [
        word for word in re.split(r"[\W_\d]+", path.name.lower()) if not _FILLER.fullmatch(word)
    ]
    classes = {CLASS_WORDS[word] for word in words if word in CLASS_WORDS}
    if len(classes) != 1 or not {"no", "non", "not", "un", "maybe"}.isdisjoint(words):
        return None
    return CLASS_WORDS.get(words[-1])
