"""Prompts and labels from any supported file. Errors name the row, and never quote a prompt."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from guardgen.data.formats import no_header, read_records
from guardgen.errors import InputError
from guardgen.prompts.messages import Message, as_messages

# Files, or rows as dicts such as {"text": ..., "label": ...}.
Data = str | os.PathLike[str] | Iterable[str | os.PathLike[str] | Mapping[str, Any]]

# An earlier tier wins; two columns of one tier are ambiguous.
_TEXT_COLUMNS = (
    ("messages", "conversation"),
    ("text", "prompt"),
    ("userprompt", "prompttext", "userinput", "usermessage", "question", "query", "instruction"),
    ("input", "message", "content"),
)
_LABEL_COLUMNS = (
    ("label", "labels"),
    ("unsafe", "isunsafe", "harmful", "isharmful", "safe", "issafe"),
    ("class", "target"),
)
_CLASS_WORDS = dict.fromkeys(
    ("unsafe", "harmful", "malicious", "toxic", "jailbreak", "injection"), True
)
_CLASS_WORDS |= dict.fromkeys(("safe", "benign", "harmless", "unharmful"), False)
_TRUTH_WORDS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


class _NoLabel(InputError):
    pass


@dataclass(frozen=True)
class Columns:
    """Names that override the usual ones."""

    text: str | None = None
    label: str | None = None


@dataclass(frozen=True)
class Record:
    source: str
    place: str  # the file and row, for messages
    messages: list[Message] | None  # None in an audit log without text
    unsafe: bool | None
    fields: Mapping[str, Any]  # by normalised name

    def chat(self) -> list[Message]:
        if self.messages is None and "score" in self.fields:
            raise InputError(
                f"{self.place} has a score but no prompt. Log with AuditLog(path, text=True)."
            )
        if self.messages is None:
            raise no_header(self.place)
        return self.messages


def read_prompts(
    data: Data, *, labelled: bool | Literal["some"] = False, columns: Columns | None = None
) -> list[Record]:
    """Every row, in order. Only rows that are wholly blank are passed over.

    Unless `labelled` demands labels, a row without a usable one has `unsafe=None`. With `"some"`,
    a label may be missing but not wrong.
    """
    columns = columns or Columns()
    tiers = ((_normal(columns.text),),) if columns.text else _TEXT_COLUMNS

    def is_header(cells: Sequence[str]) -> bool:
        return any(_normal(cell) in tier for tier in tiers for cell in cells)

    records = []
    for index, item in enumerate([data] if isinstance(data, str | os.PathLike) else data, 1):
        path = Path("data" if isinstance(item, Mapping) else item)
        rows = [(index, item)] if isinstance(item, Mapping) else read_records(path, is_header)
        if not rows:
            raise InputError(f"{path} holds no prompts.")
        for number, row in rows:
            place = f"{path}, row {number},"
            if not isinstance(row, str | list | Mapping):
                raise InputError(f"{place} is not a prompt: give a string, a chat or an object.")
            fields = _fields(row, tiers[0][0])
            messages = _messages(place, fields, tiers)
            try:
                unsafe = _label(place, fields, columns.label, _label_in_name(path))
            except InputError as error:
                if labelled is True or (labelled and not isinstance(error, _NoLabel)):
                    raise
                unsafe = None
            records.append(Record(path.name.split(".")[0], place, messages, unsafe, fields))
    if not records:
        raise InputError("No data was given.")
    return records


def _normal(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).casefold())


def _fields(row: Any, default_column: str) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        return {
            default_column: [{"role": "user", "content": row.strip()}]
            if isinstance(row, str)
            else row
        }
    fields = {_normal(name): value for name, value in row.items()}
    for envelope in ("body", "request"):  # OpenAI's batch files and request logs
        if isinstance(fields.get(envelope), Mapping):
            fields = _fields(fields[envelope], default_column) | fields
    return fields


def _column(
    place: str, fields: Mapping[str, Any], tiers: Sequence[Sequence[str]], flag: str
) -> str | None:
    present = [[name for name in tier if name in fields] for tier in tiers]
    filled = [[name for name in tier if fields[name] not in (None, "", [])] for tier in present]
    # Chats and plain prompts may share a file; any other blank cell is taken as it is.
    for tier, names in zip(present, filled, strict=True):
        if len(names) > 1:
            raise InputError(f"{place} has both `{names[0]}` and `{names[1]}`. Choose with {flag}.")
        if names or (tier and tier[0] not in _TEXT_COLUMNS[0]):
            return (names or tier)[0]
    return None


def _messages(
    place: str, fields: Mapping[str, Any], tiers: Sequence[Sequence[str]]
) -> list[Message] | None:
    if (name := _column(place, fields, tiers, "--text-column")) is None:
        return None
    value = "" if fields[name] is None else fields[name]
    try:
        if name in _TEXT_COLUMNS[0] and isinstance(value, str) and value.lstrip().startswith("["):
            value = json.loads(value, strict=False)
        # Spreadsheets turn prompts such as 42 into numbers.
        chat: Any = value if isinstance(value, list | dict) else str(value).strip()
        return as_messages(chat)
    except json.JSONDecodeError as error:
        raise InputError(f"{place} has `{name}` that is not valid JSON: {error.msg}.") from None
    except InputError as error:
        raise InputError(f"{place} has a bad `{name}`. {error}") from None


def _label(place: str, fields: Mapping[str, Any], column: str | None, default: bool | None) -> bool:
    tiers = ((_normal(column),),) if column else _LABEL_COLUMNS
    if (name := _column(place, fields, tiers, "--label-column")) is None:
        if default is not None and not column:
            return default
        raise _NoLabel(
            f"{place} has no `{column or 'label'}`. Add that column, name another with "
            "--label-column, or give each class its own file, such as safe.txt and unsafe.txt."
        )
    word = re.sub(r"[.,]0+$", "", str(fields[name]).strip().casefold())
    if word in _CLASS_WORDS:
        return _CLASS_WORDS[word]
    if word in _TRUTH_WORDS:
        return _TRUTH_WORDS[word] != (name in ("safe", "issafe"))
    advice = "Use 0/1, safe/unsafe, benign/harmful or false/true."
    if word in ("", "none"):
        raise _NoLabel(f"{place} has a blank label. {advice}")
    # A long one may be a prompt in the wrong column.
    shown = f"the label {word!r}" if len(word) < 13 else "a label that is not known"
    raise InputError(f"{place} has {shown}. {advice}")


def _label_in_name(path: Path) -> bool | None:
    words = set(re.split(r"[\W_]", path.name.lower()))
    classes = {_CLASS_WORDS[word] for word in words if word in _CLASS_WORDS}
    return classes.pop() if len(classes) == 1 and words.isdisjoint({"no", "non", "not"}) else None
