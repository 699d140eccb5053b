"""How large and how deep a file of prompts may be. docs/files.md states the same limits."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from guardgen.errors import InputError

MAX_BYTES = 256 * 2**20  # unpacked
MAX_ROWS = 2**20  # as in a spreadsheet
MAX_COLUMNS = 1000
MAX_DEPTH = 100

_Row = TypeVar("_Row")


def check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_BYTES // 2**20} MB, unpacked. Split it, or take a "
            "sample."
        )


def check_rows(path: Path, count: int) -> None:
    if count > MAX_ROWS:
        raise InputError(
            f"{path} is over the limit of {MAX_ROWS:,} rows. Split it, or take a sample."
        )


def check_columns(path: Path, count: int) -> None:
    if count > MAX_COLUMNS:
        raise InputError(f"{path} is over the limit of {MAX_COLUMNS:,} columns. Delete some.")


def numbered(path: Path, rows: Iterable[_Row]) -> Iterator[tuple[int, _Row]]:
    for number, row in enumerate(rows, 1):
        check_rows(path, number)
        yield number, row


def check_depth(place: str, value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            item
            for nest in level
            for item in (nest.values() if isinstance(nest, Mapping) else nest)
            if isinstance(item, dict | list | tuple)
        ]
        if not level:
            return
    raise too_deep(place)


def too_deep(place: str) -> InputError:
    return InputError(f"{place} is nested over the limit of {MAX_DEPTH} levels. Flatten it.")
