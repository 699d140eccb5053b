"""Choosing the lines of an audit log that are worth a label, and keeping the labels."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from guardgen.data.columns import Columns
from guardgen.data.formats import read_rows
from guardgen.data.json_files import is_audit_entry
from guardgen.errors import InputError
from guardgen.runtime.appending import append_lines
from guardgen.runtime.progress import console

Entry = dict[str, Any]

_LOGGED = frozenset({"score", "threshold", "flagged", "level", "evidence"})


def worth_reviewing(log: Path, labelled: Path, doubtful: int) -> list[Entry]:
    """Flagged prompts, then the `doubtful` allowed ones that scored highest; each text once."""
    entries = [own for entry in _entries(log) for own in (*_dropped(entry), entry)]
    if not entries:
        raise InputError(f"{log} holds no verdicts.")
    if not (
        with_text := [entry for entry in entries if entry.get("messages") or entry.get("text")]
    ):
        raise InputError(
            f"{log} holds no prompts to show. Log with AuditLog(path, text=True), or --audit-text."
        )
    if len(with_text) < len(entries):
        console.print(f"{len(entries) - len(with_text)} lines hold no prompt, and cannot be shown.")
    if labelled.exists() and labelled.samefile(log):
        raise InputError(f"The labels need a file of their own, not the log {log}. Change --out.")
    done = set(map(_key, _entries(labelled))) if labelled.exists() else set()
    distinct = {_key(entry): entry for entry in with_text if _key(entry) not in done}
    ranked = sorted(distinct.values(), key=lambda entry: (not entry["flagged"], -entry["score"]))
    return ranked[: sum(entry["flagged"] for entry in ranked) + doubtful]


def keep_label(labelled: Path, entry: Entry, label: str) -> None:
    try:
        append_lines(labelled, json.dumps(entry | {"label": label}) + "\n")
    except OSError as error:
        raise InputError(f"Cannot write {labelled}: {error.strerror}. Change --out.") from None


def _entries(path: Path) -> Iterator[Entry]:
    for number, entry in read_rows(path, Columns()):
        if not (
            is_audit_entry(entry)
            and entry.keys() >= _LOGGED
            and isinstance(entry["score"], int | float)
        ):
            raise InputError(f"{path}, line {number}, is not a line of a guardgen audit log.")
        yield entry


def _dropped(entry: Entry) -> Iterator[Entry]:
    """A dropped turn was flagged too, so it can be a false alarm."""
    for dropped in entry.get("dropped", ()) if entry.get("messages") else ():
        chat = entry["messages"][: dropped["evidence"]["turn"] + 1]
        earlier = [turn for turn in entry["dropped_turns"] if turn < _exchange_start(chat)]
        own = {"messages": chat, "text": None, "dropped": [], "dropped_turns": earlier}
        yield entry | dropped | own | {"flagged": True, "level": "unsafe"}


def _exchange_start(chat: list[Entry]) -> int:
    return max((n for n, message in enumerate(chat) if message["role"] == "user"), default=0)


def _key(entry: Entry) -> str:
    return json.dumps([entry.get("messages") or entry.get("text"), entry.get("tools")])
