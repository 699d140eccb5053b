"""File formats, each read into numbered records. What the columns mean is decided elsewhere."""

import csv
import gzip
import io
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from guardgen.errors import InputError
from guardgen.runtime.extras import require

Numbered = tuple[int, Any]
IsHeader = Callable[[Sequence[str]], bool]

_HEADER_WITHIN = 20  # rows: a title or notes may come first
_DELIMITERS = (",", ";", "\t", "|")


def read_records(path: Path, is_header: IsHeader) -> list[Numbered]:
    """Each record with its row number. It is a string, a list of messages, or a dict."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if path.suffix.lower() == ".gz" else data
    except (OSError, EOFError) as error:
        raise InputError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}."
        ) from None
    if suffix == ".parquet":
        return _parquet(path, data)
    if suffix == ".xlsx":
        return _workbook(path, data, is_header)
    readers = {".csv": _delimited, ".tsv": _delimited, ".json": _json, ".jsonl": _json_lines}
    readers |= {".ndjson": _json_lines, ".txt": _lines, "": _lines}
    if suffix not in readers:
        raise InputError(
            f"{path} has an unknown ending. Save it as .csv, .tsv, .json, .jsonl, .parquet, .xlsx "
            "or .txt."
        )
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise InputError(
            f'{path} is not UTF-8. Save it as UTF-8 (in Excel, "CSV UTF-8").'
        ) from None
    return list(readers[suffix](path, text, is_header))


def _lines(path: Path, text: str, is_header: IsHeader) -> Iterable[Numbered]:
    return [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _json_lines(path: Path, text: str, is_header: IsHeader) -> Iterable[Numbered]:
    return [(n, _parsed(path, line, n)) for n, line in _lines(path, text, is_header)]


def _json(path: Path, text: str, is_header: IsHeader) -> Iterable[Numbered]:
    if re.match(r"\s*\{.*\}[ \t]*\n\s*\{", text):  # JSON Lines under the shorter ending
        return _json_lines(path, text, is_header)
    value = _parsed(path, text, 1)
    if isinstance(value, dict) and not is_header(list(value)):
        lists = [item for item in value.values() if isinstance(item, list)]
        value = lists[0] if len(lists) == 1 else value
    is_chat = isinstance(value, list) and all(isinstance(v, dict) and "role" in v for v in value)
    return enumerate(value if isinstance(value, list) and not (value and is_chat) else [value], 1)


def _parsed(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"{path}, line {line}, is not valid JSON: {error.msg}.") from None


def _delimited(path: Path, text: str, is_header: IsHeader) -> Iterable[Numbered]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    widths = {}
    for delimiter in _DELIMITERS:
        lines = text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]
        heads = (next(csv.reader([line], delimiter=delimiter), []) for line in lines)
        if header := next(filter(is_header, heads), None):
            widths[delimiter] = len(header)
    if not widths:
        raise no_header(path)
    # With one column, any delimiter could be meant: take the first under which every row fits.
    errors = []
    for delimiter in (d for d, width in widths.items() if width == max(widths.values())):
        try:
            return list(_under_header(path, _csv_rows(path, text, delimiter), is_header))
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _csv_rows(path: Path, text: str, delimiter: str) -> Iterator[list[str]]:
    # Tab-separated files often leave quotes unescaped; a quote can then swallow the rows after it.
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    number = 0
    try:
        for number, row in enumerate(reader, 1):  # noqa: B007
            yield row
    except csv.Error as error:
        raise InputError(
            f"{path}, row {number + 1}: {error}. Put the cell in double quotes, and double each "
            "quote inside it."
        ) from None


def _under_header(
    path: Path, rows: Iterable[Sequence[Any]], is_header: IsHeader
) -> Iterator[Numbered]:
    header: list[str] = []
    for number, row in enumerate(rows, 1):
        cells = ["" if cell is None else str(cell).strip() for cell in row]
        if not header:
            header = cells if is_header(cells) else []
            folded = [name.casefold() for name in header]
            if named := [name for name in header if name and folded.count(name.casefold()) > 1]:
                raise InputError(f"{path} has two columns named {named[0]!r}. Rename one.")
        elif any(cells[len(header) :]):
            raise InputError(
                f"{path}, row {number}, has {len(cells)} cells under a header of {len(header)}. "
                "Put a prompt that holds the delimiter in double quotes."
            )
        elif any(cells) and cells != header:
            yield number, dict.fromkeys(header, "") | dict(zip(header, row, strict=False))
    if not header:
        raise no_header(path)


def _workbook(path: Path, data: bytes, is_header: IsHeader) -> list[Numbered]:
    try:
        book = require("openpyxl", "files").load_workbook(io.BytesIO(data), data_only=True)
    except (zipfile.BadZipFile, KeyError):
        raise InputError(f"{path} is not an Excel workbook. Save it again as .xlsx.") from None
    sheets = {
        sheet.title: sheet
        for sheet in book.worksheets
        for row in sheet.iter_rows(max_row=_HEADER_WITHIN, values_only=True)
        if is_header([str(cell) for cell in row])
    }
    if len(sheets) > 1:
        raise InputError(f"{path} has prompts on the sheets {list(sheets)}. Save each as a file.")
    rows = (row for sheet in sheets.values() for row in sheet.values)
    return list(_under_header(path, rows, is_header))


def _parquet(path: Path, data: bytes) -> list[Numbered]:
    try:
        table = require("pyarrow.parquet", "files").read_table(io.BytesIO(data))
    except InputError:
        raise
    except (ValueError, OSError):
        raise InputError(f"{path} is not a whole Parquet file. Export it again.") from None
    return list(enumerate(table.to_pylist(), 1))


def no_header(path: Path | str) -> InputError:
    return InputError(
        f"{path} has no column of prompts. Name it `text`, `prompt` or `messages` in a header row, "
        "or give its name with --text-column."
    )
