"""Opening a file of any format as numbered rows. What the columns mean is decided elsewhere."""

import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from guardgen.data.columns import Columns
from guardgen.data.json_files import Numbered, audit_rows, is_audit_log, json_rows, lines_of, parse
from guardgen.data.limits import MAX_BYTES, check_columns, check_rows, check_size
from guardgen.data.tables import delimited_rows, delimiter_of, workbook_rows
from guardgen.errors import InputError
from guardgen.runtime.extras import require

_ENDINGS = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".txt", "")
_CHUNK = 2**20


def read_rows(path: Path, columns: Columns) -> list[Numbered]:
    """Each row with its number. It is a string, a list of messages, or a dict."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path.expanduser(), "rb") as file:
            return list(_rows(path, file, columns))
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path} is not a whole gzip file. Copy or pack it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _rows(path: Path, file: io.BufferedIOBase, columns: Columns) -> Iterable[Numbered]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    data = bytearray(file.read(_CHUNK))
    # An audit log opens whatever its size, and whatever ending its rotation gave it.
    if suffix not in (".csv", ".tsv", ".parquet", ".xlsx") and is_audit_log(bytes(data)):
        lines = chain((bytes(data) + file.readline()).splitlines(), file)
        return audit_rows(path, (line.decode("utf-8-sig", "replace") for line in lines))
    if suffix not in _ENDINGS:
        raise InputError(
            f"{path} has an unknown ending. Save it as .csv, .tsv, .json, .jsonl, .parquet, .xlsx "
            "or .txt."
        )
    while len(data) <= MAX_BYTES and (chunk := file.read(_CHUNK)):
        data += chunk
    check_size(path, len(data))
    if suffix == ".parquet":
        return enumerate(_parquet_rows(path, bytes(data)), 1)
    if suffix == ".xlsx":
        return workbook_rows(path, bytes(data), columns)
    text = _text(path, data)
    if suffix in (".csv", ".tsv"):
        return delimited_rows(path, text, columns, tabs=suffix == ".tsv")
    if suffix in (".json", ".jsonl", ".ndjson"):
        return json_rows(path, text, columns, by_line=suffix != ".json")
    return _plain_rows(path, text, columns)


def _text(path: Path, data: bytearray) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        bad = error.start
    else:
        # UTF-16 without a BOM is valid UTF-8, with a NUL beside each ASCII letter.
        if (bad := data.find(0)) < 0:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    line = data.count(b"\n", 0, bad) + 1
    raise InputError(
        f"{path}, line {line}, is not UTF-8 text, or holds a NUL byte. Save the file as UTF-8 (in "
        'Excel, "CSV UTF-8").'
    )


def _plain_rows(path: Path, text: str, columns: Columns) -> list[Numbered]:
    rows = list(lines_of(path, text))
    if rows and _names_columns(rows[0][1], columns):
        raise InputError(
            f"{path} is read as a prompt a line, but line {rows[0][0]} looks like a header or a "
            "JSON row. End the file's name in .csv, .tsv or .jsonl."
        )
    return rows


def _names_columns(line: str, columns: Columns) -> bool:
    with suppress(InputError):
        if isinstance(row := parse("", line), dict):
            return columns.header_weight(row) > 0
    if not (delimiter := delimiter_of([line], columns)):
        return False
    # "Hi there, question" is a prompt: it has no second usual name, and is more than bare words.
    return " " not in line.strip() or columns.header_weight(line.split(delimiter)) > 1


def _parquet_rows(path: Path, data: bytes) -> Iterator[dict[str, Any]]:
    parquet, arrow = require("pyarrow.parquet", "files"), require("pyarrow", "files")
    try:
        file = parquet.ParquetFile(io.BytesIO(data))
        meta, names = file.metadata, file.schema_arrow.names
        check_rows(path, meta.num_rows)
        check_columns(path, len(names))
        check_size(path, sum(meta.row_group(n).total_byte_size for n in range(meta.num_row_groups)))
        if len(set(names)) < len(names):
            raise InputError(f"{path} has two columns of one name. Rename one.")
        size = 0
        # The stated size counts a repeated value once, so the batches are small and measured too.
        for batch in file.iter_batches(batch_size=64, use_threads=False):
            check_size(path, size := size + batch.nbytes)
            yield from batch.to_pylist()
    except (InputError, MemoryError):
        raise
    except (arrow.ArrowException, ValueError, OSError, OverflowError):
        raise InputError(f"{path} is not a whole Parquet file. Export it again.") from None
