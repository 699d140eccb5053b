"""Results as tables of plain values, which a terminal, JSON and a web page all show."""

from dataclasses import dataclass, field
from typing import Any

Row = dict[str, Any]


class Share(float):
    """A number from 0 to 1 that is shown as a percentage."""


class Name(str):
    """A column that is headed by a name of the user's, which is shown as it is."""


@dataclass(frozen=True)
class Rate:
    """`count` of `rows`, with a 95% Wilson interval."""

    count: int
    rows: int
    rate: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.rate:.1%} ({self.low * 100:.1f}–{self.high * 100:.1f})"


@dataclass(frozen=True)
class Spread:
    """The median of repeated measurements, and their quartiles."""

    median: float
    low: float
    high: float
    rounds: int

    def __str__(self) -> str:
        digits = 3 if self.median < 2 else 1 if self.median < 100 else 0
        median, low, high = (f"{v:.{digits}f}" for v in (self.median, self.low, self.high))
        return median if self.rounds == 1 else f"{median} ({low}–{high})"


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[Row]
    note: str = ""

    @property
    def columns(self) -> list[str]:
        """Those that hold anything."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) is not None for row in self.rows)]

    def header(self) -> list[str]:
        return [name if isinstance(name, Name) else _heading(name) for name in self.columns]

    def lines(self) -> list[list[str]]:
        columns = self.columns
        return [[_shown(row.get(name)) for name in columns] for row in self.rows]


@dataclass(frozen=True)
class Report:
    title: str
    tables: dict[str, Table]
    warnings: list[str] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        """For JSON. It holds no prompt text."""
        tables = {
            name: [{key: _plain(cell) for key, cell in row.items()} for row in table.rows]
            for name, table in self.tables.items()
        }
        return {"title": self.title, **tables, "warnings": self.warnings}


def _heading(key: str) -> str:
    words = key.replace("_", " ")
    return words.upper() if key in ("auroc", "auprc", "f1") else words[0].upper() + words[1:]


def _shown(cell: Any) -> str:
    if isinstance(cell, float):
        return f"{cell:.1%}" if isinstance(cell, Share) else f"{cell:.3f}"
    return "" if cell is None else str(cell)


def _plain(cell: Any) -> Any:
    return dict(vars(cell)) if isinstance(cell, Rate | Spread) else cell
