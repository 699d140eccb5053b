"""Rows from CSV, TSV and xlsx: cells under a header, perhaps with a title above it."""

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from guardgen.data.columns import CLASS_WORDS, TRUTH_WORDS, Columns, no_header, normal
from guardgen.data.json_files import Numbered, listed
from guardgen.data.limits import (
    MAX_BYTES,
    MAX_ROWS,
    check_columns,
    check_rows,
    check_size,
    numbered,
)
from guardgen.errors import InputError
from guardgen.runtime.extras import require
from guardgen.runtime.progress import console

_HEADER_WITHIN = 20  # rows
_DELIMITERS = (",", ";", "\t", "|")
_NO_DELIMITER = "\0"  # text files that hold one are refused
_TOTAL = re.compile(r"(?i)((grand |sub)?totals?|sum|count)( rows)?[\s:=]*[\d.,]*( rows)?")
_FAILED = re.compile(r"#(NAME\?|N/A|(REF|VALUE|NUM|NULL|DIV/0|ERROR|SPILL)!)")
_QUOTE_ADVICE = "Put the cell in double quotes, and double each quote inside it."


@dataclass(frozen=True)
class Formula:
    """A formula that failed or gave no text. A prompt that starts with `=` is saved as one."""

    result: Any

    def __str__(self) -> str:
        return "=" if self.result is None else str(self.result)


def delimiter_of(lines: Sequence[str], columns: Columns) -> str | None:
    """The one under which a line reads most like a header, or None if no line does."""
    headers = []
    for number, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                cells = next(
                    csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)
                )
                if weight := columns.header_weight(cells):
                    headers.append((weight, -number, len(cells), delimiter))
    if not headers:
        return None
    *_, width, delimiter = max(headers)
    return delimiter if width > 1 else _NO_DELIMITER


def delimited_rows(path: Path, text: str, columns: Columns, *, tabs: bool) -> Iterator[Numbered]:
    if not (delimiter := delimiter_of(text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN], columns)):
        raise no_header(path)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    if text.count("\n") > MAX_ROWS:  # counting alone is quick, and keeps no row
        rows = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True)
        check_rows(path, sum(1 for _ in islice(rows, MAX_ROWS + 1)))
    tabs = delimiter == "\t" or (tabs and delimiter == _NO_DELIMITER)
    return _under_header(path, _csv_rows(path, text, delimiter, columns, tabs), columns)


def _csv_rows(
    path: Path, text: str, delimiter: str, columns: Columns, tabs: bool
) -> Iterator[list[str]]:
    lines: list[str] = []  # of the current row

    def source() -> Iterator[str]:
        for line in _lines(text):
            lines.append(line)
            yield line

    reader = csv.reader(source(), delimiter=delimiter, strict=True, skipinitialspace=True)
    number, header = 0, list[str]()
    try:
        for number, row in enumerate(reader, 1):
            if not header and columns.header_weight(row):
                header = [normal(cell) for cell in row]
            elif header and "".join(row).strip():
                if any(header[len(row) :]):
                    raise _misfit(path, number, len(row), len(header))
                if len(lines) > 1 and _look_like_rows(lines, delimiter, header, columns, tabs):
                    raise InputError(
                        f"{path}, row {number}, opens a quote that swallows the next "
                        f"{len(lines) - 1} lines, which look like rows. {_QUOTE_ADVICE} If they "
                        "are one prompt, save the file as xlsx or JSON Lines."
                    )
            lines.clear()
            yield row
    except csv.Error as error:
        cause = "text follows a closing quote" if "expected after" in str(error) else error
        raise InputError(f"{path}, row {number + 1}: {cause}. {_QUOTE_ADVICE}") from None


def _lines(text: str) -> Iterator[str]:
    return (match[0].removeprefix("\ufeff") for match in re.finditer(r".+\n?|\n", text))


def _look_like_rows(
    lines: list[str], delimiter: str, header: list[str], columns: Columns, tabs: bool
) -> bool:
    """Whether a stray quote may have merged them. Prose has commas, so CSV needs labels too."""
    rows = [line.split(delimiter) for line in lines if line.strip()]
    if any(len(row) != len(header) for row in rows):
        return False
    labels = [n for n, name in enumerate(header) if name in columns.label_names]
    words = {normal(row[n]) for row in rows for n in labels}
    return tabs or (bool(words) and words <= {*CLASS_WORDS, *TRUTH_WORDS})


def workbook_rows(path: Path, data: bytes, columns: Columns) -> list[Numbered]:
    openpyxl = require("openpyxl", "files")
    try:
        check_size(path, sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).filelist))
        # One reading has the formulas' results, and only the other tells which cells are formulas.
        results, formulas = (
            openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=data_only)
            for data_only in (True, False)
        )
        heads = {
            sheet.title: [_texts(row) for row in islice(_cells(sheet, formulas), _HEADER_WITHIN)]
            for sheet in results.worksheets
        }
        found = [name for name, rows in heads.items() if any(map(columns.header_weight, rows))]
        if not found:
            raise no_header(path)
        if len(found) > 1:
            raise InputError(f"{path} has prompts on the sheets {found}. Save each as a file.")
        for name, rows in heads.items():
            if name not in found and any(map(any, rows)):
                console.print(f"{path}: the sheet {name!r} names no prompts, and is not read.")
        return list(_under_header(path, _cells(results[found[0]], formulas), columns))
    except (InputError, MemoryError):
        raise
    except Exception:  # damage surfaces as errors of zip, zlib, XML or openpyxl's own checks
        raise InputError(
            f"{path} is not an Excel workbook, or is damaged or locked with a password. Save it "
            "again as .xlsx."
        ) from None


def _cells(sheet: Any, formulas: Any) -> Iterator[list[Any]]:
    unescape = require("openpyxl.utils.escape", "files").unescape
    twin = formulas[sheet.title]
    for reading in (sheet, twin):
        reading.reset_dimensions()  # some exporters state too few rows

    def value(cell: Any, source: Any) -> Any:
        if isinstance(cell.value, str):
            return unescape(cell.value)
        is_formula = source.data_type == "f" and cell.data_type != "str"
        return Formula(cell.value) if is_formula else cell.value

    for row, sources in zip(sheet.rows, twin.rows, strict=True):
        yield list(map(value, row, sources))


def _under_header(
    path: Path, rows: Iterable[Sequence[Any]], columns: Columns
) -> Iterator[Numbered]:
    remaining = numbered(path, rows)
    first, header = _header(path, remaining, columns)
    repeats, last = [], (0, "")
    for number, row in remaining:
        if not (cells := _texts(row)):
            continue
        if cells == header:
            repeats.append(number)
            continue
        weight = columns.header_weight(cells)
        if weight > 1 or (weight and len(cells) > len(header)):
            raise InputError(
                f"{path} has a header in row {first} and another in row {number}. Delete the "
                "title, or give each table its own file."
            )
        if len(cells) > len(header):
            if path.name.lower().removesuffix(".gz").endswith(".xlsx"):
                raise InputError(f"{path}, row {number}, has a cell under no column name. Add one.")
            raise _misfit(path, number, len(cells), len(header))
        last = number, next(filter(None, cells))
        pairs = zip(cells, row, strict=False)
        values = [Formula(text) if _FAILED.fullmatch(text) else cell for text, cell in pairs]
        yield number, dict(zip_longest(header, values))
    if _TOTAL.fullmatch(last[1]):
        raise InputError(
            f"{path}, row {last[0]}, looks like a total. Delete it, or move it up if it is a "
            "prompt."
        )
    if repeats:
        console.print(f"{path}: the header is repeated, and not read, in {listed('row', repeats)}.")


def _header(path: Path, rows: Iterator[Numbered], columns: Columns) -> tuple[int, list[str]]:
    above: dict[int, list[str]] = {}
    for number, row in islice(rows, _HEADER_WITHIN):
        if columns.header_weight(header := _texts(row)):
            break
        if header and not header[0].startswith("sep="):
            above[number] = list(filter(None, header))
    else:
        raise no_header(path)
    check_columns(path, len(header))
    names = Counter(name.casefold() for name in header if name)
    if (twice := names.most_common(1)[0])[1] > 1:
        raise InputError(f"{path} has two columns named {twice[0]!r}. Rename one.")
    # A title is narrower than the table, or set apart from it.
    if len(above.get(number - 1, ())) >= len(names):
        raise InputError(
            f"{path}, row {number}, may be the header or a prompt, since the row above looks like "
            "data. Make the header the first row, or leave an empty row under a title."
        )
    if above:
        console.print(f"{path}: the title in {listed('row', list(above))} is not read.")
    return number, header


def _texts(row: Sequence[Any]) -> list[str]:
    """Without the empty cells at its end."""
    cells = ["" if cell is None else str(cell).strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _misfit(path: Path, number: int, cells: int, width: int) -> InputError:
    return InputError(
        f"{path}, row {number}, has {cells} cell{'s' * (cells > 1)} under a header of {width}. Put "
        "a prompt that holds the delimiter or a line break in double quotes, and keep the "
        "delimiter of an empty cell."
    )
