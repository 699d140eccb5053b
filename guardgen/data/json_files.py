"""Rows from JSON, JSON Lines and audit logs."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from guardgen.data.columns import Columns, normal
from guardgen.data.limits import check_rows, numbered, too_deep
from guardgen.errors import InputError
from guardgen.runtime.progress import console

Numbered = tuple[int, Any]

_WRAPPERS = ("data", "rows", "records", "items", "examples", "prompts", "texts", "questions")
_ENTRY_START = re.compile(r'(?=\{"format": ?\d+, ?")')


def parse(place: str, text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        where = f" (line {error.lineno})" if "\n" in text.strip() else ""
        raise InputError(f"{place} is not valid JSON: {error.msg}{where}.") from None
    except RecursionError:
        raise too_deep(place) from None
    except InputError as error:
        raise InputError(f"{place} {error}") from None
    except ValueError:
        raise InputError(f"{place} has a number with too many digits. Put it in quotes.") from None


def json_rows(path: Path, text: str, columns: Columns, *, by_line: bool) -> Iterable[Numbered]:
    """JSON Lines and whole documents are both saved under either ending."""
    has_lines = re.match(r"\s*[{\[\"].*[}\]\"][ \t]*\n\s*[{\[\"]", text)
    if has_lines or (by_line and not re.match(r"\s*\[", text)):
        return ((n, parse(f"{path}, line {n},", line)) for n, line in lines_of(path, text))
    rows = _rows_in(path, parse(str(path), text), columns) if text.strip() else []
    check_rows(path, len(rows))
    return enumerate(rows, 1)


def lines_of(path: Path, text: str) -> Iterator[tuple[int, str]]:
    check_rows(path, text.count("\n"))
    # Files that were joined end to end have a BOM at each seam.
    lines = (line.removeprefix("\ufeff") for line in text.split("\n"))
    return ((number, line) for number, line in numbered(path, lines) if line.strip())


def is_audit_log(start: bytes) -> bool:
    entry = re.search(rb'(?m)^(\xef\xbb\xbf)?\{"format": ?\d+,.{0,1000}"scorer": ?"', start)
    return bool(entry) and not start.startswith(b"[")


def is_audit_entry(fields: Any) -> bool:
    return isinstance(fields, Mapping) and "scorer" in fields and "score" in fields


def audit_rows(path: Path, lines: Iterable[str]) -> Iterator[Numbered]:
    """A full disk or a crash can tear a line, and the next entry may then be glued to it."""
    torn = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield number, parse(f"{path}, line {number},", line)
        except InputError as error:
            pieces = [_salvage(piece, error) for piece in _ENTRY_START.split(line.strip()) if piece]
            yield from ((number, entry) for entry, _ in pieces if entry is not None)
            torn += [number] * any(is_torn for _, is_torn in pieces)
    if torn:
        console.print(f"{path}: a torn entry is left out on {listed('line', torn)}.")


def listed(noun: str, numbers: list[int]) -> str:
    more = f" and {len(numbers) - 5} more" if len(numbers) > 5 else ""
    return f"{noun}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:5]))}{more}"


def _salvage(piece: str, failure: InputError) -> tuple[Any, bool]:
    """A piece's whole entry, and whether something in it was cut. A slip in editing is no tear."""
    if not piece.startswith("{"):
        return None, True
    try:
        entry, end = _DECODER.raw_decode(piece)
    except json.JSONDecodeError as error:
        if error.msg.startswith("Unterminated") or "}" not in piece[error.pos :]:
            return None, True
        raise failure from None
    except (ValueError, RecursionError):
        raise failure from None
    if (rest := piece[end:]) and ("}" in rest or rest[0] not in "{\0"):
        raise failure from None
    return entry, bool(rest)


def _rows_in(path: Path, value: Any, columns: Columns) -> list[Any]:
    if isinstance(value, dict):
        return _rows_in_object(path, value, columns)
    if not isinstance(value, list):
        return [value]
    keys = [set(map(normal, item)) if isinstance(item, dict) else set() for item in value[:1000]]
    is_chat = all("role" in names or {"from", "value"} <= names for names in keys)
    is_chat &= any(names & {"content", "value"} for names in keys)
    if not is_chat or any(names & columns.label_names for names in keys):
        return value
    if len(value) > 1 and all(isinstance(m, dict) and m.get("role") == "user" for m in value):
        raise InputError(
            f"{path} lists user messages, which may be one chat or {len(value)} prompts. Put a "
            'chat under "messages", or give each prompt as {"text": ...}.'
        )
    return [value]


def _rows_in_object(path: Path, value: dict[str, Any], columns: Columns) -> list[Any]:
    """The object is one row, or it wraps the list of them."""
    lists = {key: item for key, item in value.items() if isinstance(item, list) and item}
    if columns.header_weight(value):
        for key, (first, *_) in lists.items():
            is_rows = isinstance(first, dict) and columns.header_weight(first)
            if is_rows and normal(key) in _WRAPPERS:
                raise InputError(
                    f"{path} has a prompt of its own, and others under `{key}`. Save that list "
                    "alone."
                )
    elif len(lists) == 1:
        [(key, rows)] = lists.items()
        # Other strings, such as a row's tags, are no prompts.
        if len(value) == 1 or normal(key) in _WRAPPERS or not isinstance(rows[0], str):
            return _rows_in(path, rows, columns)
    return [value]


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        key = normal(Counter(key for key, _ in pairs).most_common(1)[0][0])
        # Some files have their prompts as keys.
        name = f"the key `{key}`" if key in _USUAL_KEYS else "a key"
        raise InputError(f"has {name} twice in one object. Delete one.")
    return result


_USUAL_KEYS = Columns().text_names | Columns().label_names
_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_unique)
