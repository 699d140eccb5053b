"""`guardgen review`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text
from typer import Argument, Option

from guardgen.cli.display import LEVEL_STYLES, console, excerpt, harmless
from guardgen.data.review import Entry, keep_label, worth_reviewing
from guardgen.prompts.messages import as_messages
from guardgen.verdict import Evidence

_LABELS = {"s": "safe", "u": "unsafe"}
_SHOWN = 1200  # characters of the message that a label is about


def review(
    log: Annotated[Path, Argument(help="An audit log with text.")],
    out: Annotated[Path, Option(help="The file for `guardgen tune`.")] = Path("labelled.jsonl"),
    doubtful: Annotated[int, Option(min=0, help="Allowed prompts to show, highest first.")] = 20,
) -> None:
    """Label a log's flagged and most doubtful prompts, a key each. Run it again to go on."""
    entries, labels = worth_reviewing(log, out, doubtful), 0
    for number, entry in enumerate(entries, 1):
        _show(entry, f"{number} of {len(entries)}")
        console.print("s: safe   u: unsafe   k: skip   q: quit", style="dim")
        if (key := _key()) == "q":
            break
        if key in _LABELS:
            keep_label(out, entry, _LABELS[key])
            labels += 1
    console.print(f"\nLabelled {labels} of {len(entries)}.")
    if labels:
        console.print(f"Next: guardgen tune --data {out} --out corrected", soft_wrap=True)


def _key() -> str:
    while True:
        key = (typer.getchar() if sys.stdin.isatty() else sys.stdin.read(1)).lower() or "q"
        if key in (*_LABELS, "k", "q"):
            return key


def _show(entry: Entry, place: str) -> None:
    state = "flagged" if entry["flagged"] else "allowed"
    state += " reply" * (entry.get("stage") == "reply")
    state += f" ({harmless(str(entry['category']))})" if entry.get("category") else ""
    heading = f"\n{place}: {state}, score {entry['score']:.3f}, threshold {entry['threshold']:.3f}"
    console.print(heading, style=LEVEL_STYLES.get(entry["level"]))
    chat, found = as_messages(entry.get("messages") or entry["text"]), entry["evidence"] or {}
    blamed = found.get("turn") if entry.get("messages") else 0
    for turn, message in enumerate(chat):
        if turn in entry.get("dropped_turns", ()) and entry.get("messages"):
            continue
        spans = (
            found.get("spans", ())
            if turn == blamed and (entry.get("messages") or entry["flagged"])
            else ()
        )
        whole = turn == len(chat) - 1 or bool(spans)
        shown = excerpt(chat, Evidence(turn, tuple(map(tuple, spans))), *[_SHOWN] * whole)
        console.print(Text(f"{harmless(message['role'])}: ", "bold") + shown)
    if found.get("in_options"):
        tools = json.dumps([entry.get("tools"), entry.get("template_options")], ensure_ascii=False)
        console.print(Text("tools: ", "bold") + Text(harmless(tools[:_SHOWN])))
