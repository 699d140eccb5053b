"""Showing verdicts, prompts and reports in a terminal."""

import json
import re
from collections.abc import Sequence
from itertools import takewhile

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from guardgen.evaluation import report as reports
from guardgen.prompts.messages import Message
from guardgen.runtime import progress
from guardgen.verdict import Evidence, Verdict

console = Console(markup=False, highlight=False, emoji=False)

LEVEL_STYLES = {"safe": "green", "suspicious": "yellow", "unsafe": "bold red"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_EXCERPT = 160


def harmless(text: str) -> str:
    """Prompts and replies must not reach the terminal as escape codes."""
    return _CONTROL.sub(" ", text)


def show(report: reports.Report, as_json: bool) -> None:
    """In a pipe the tables are not wrapped, so that they are Markdown."""
    for warning in report.warnings:
        progress.console.print(f"Warning: {harmless(warning)}", style="yellow")
    if as_json:
        print(json.dumps(report.as_dict()))
        return
    out = console if console.is_terminal else Console(width=1000, markup=False, emoji=False)
    out.print(harmless(report.title), style="bold")
    for table in (table for table in report.tables.values() if table.rows):
        out.print(f"\n{table.title}", style="bold")
        header, lines = table.header(), table.lines()
        for shown in _column_groups(table, out.width):
            columns = (Column(Text(harmless(header[n])), overflow="fold") for n in shown)
            grid = Table(*columns, box=box.SIMPLE_HEAD if out.is_terminal else box.MARKDOWN)
            for line in lines:
                grid.add_row(*(Text(harmless(line[n])) for n in shown))
            out.print(grid)
        if table.note:
            out.print(table.note, style="dim", highlight=False)


def _column_groups(table: reports.Table, room: int) -> list[list[int]]:
    """A table that is too wide comes in parts, each with the columns that name its rows."""
    cells = zip(table.header(), *table.lines(), strict=True)
    widths = [3 + max(map(len, column)) for column in cells]
    first = [table.rows[0].get(name) for name in table.columns[:3]]
    names = list(range(len(list(takewhile(lambda cell: isinstance(cell, str | int), first)))))
    groups = [list(names)]
    for column in range(len(names), len(widths)):
        if groups[-1] != names and sum(widths[n] for n in [*groups[-1], column]) >= room:
            groups.append(list(names))
        groups[-1].append(column)
    return groups


def level_of(verdict: Verdict) -> Text:
    """With the category, where the bundle has more than one."""
    named = f" ({verdict.category})" * bool(verdict.category and len(verdict.scores) > 1)
    return Text(
        verdict.level + " reply" * (verdict.stage == "reply") + named, LEVEL_STYLES[verdict.level]
    )


def verdict_line(verdict: Verdict) -> Text:
    line = level_of(verdict)
    line.append(
        f"  {verdict.detector} score {verdict.score:.3f}, threshold {verdict.threshold:.3f}", "dim"
    )
    if verdict.dropped_turns:
        line.append(f", left out {len(verdict.dropped_turns)} earlier messages", "dim")
    return line


def excerpt(messages: Sequence[Message], evidence: Evidence | None, size: int = _EXCERPT) -> Text:
    """The message that the evidence is in, or else the last, cut to `size` around it."""
    content = messages[evidence.turn if evidence else -1]["content"]
    spans = evidence.spans if evidence else ()
    start = max(0, spans[0][0] - size // 3) if spans and len(content) > size else 0
    end = max(start + size, spans[-1][1] if spans else 0)
    flat = re.sub(r"\s", " ", harmless(content))
    # Without colour, as in a pipe, brackets stand in for it.
    opening, closing = ("", "") if console.color_system else ("«", "»")
    text = Text("…" * (start > 0))
    for first, last in spans:
        text.append(flat[start:first]).append(opening + flat[first:last] + closing, "reverse red")
        start = last
    return text.append(flat[start:end] + "…" * (end < len(flat)))
