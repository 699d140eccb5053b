"""Prompts and labels from any supported file. Errors name the row, and never quote a prompt."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from guardgen.data.chats import PROMPT_PARTS, cell_text, chat_of, prompt_columns, tools_of
from guardgen.data.columns import BOOKKEEPING, CHAT_COLUMNS, is_blank, no_header, normal
from guardgen.data.columns import Columns as Columns
from guardgen.data.formats import read_rows
from guardgen.data.json_files import Numbered, is_audit_entry
from guardgen.data.labels import NoLabel, label_in_name, label_of
from guardgen.data.limits import check_depth
from guardgen.errors import InputError
from guardgen.prompts.messages import SYSTEM_ROLES, Message, Trusted, as_messages
from guardgen.runtime.progress import console

# Files, or rows as dicts such as {"text": ..., "label": ...}.
Data = str | os.PathLike[str] | Iterable[str | os.PathLike[str] | Mapping[str, Any]]
Labelled = bool | Literal["some"]


@dataclass(frozen=True)
class Record:
    source: str
    place: str  # the file and row, for messages
    messages: list[Message] | None  # None in an audit log without text
    unsafe: bool | None
    fields: Mapping[str, Any]  # by normalised name: `trust_system` is "trustsystem"
    tools: list[Any] | None = None  # for the chat template's `tools=`
    flagged_turn: int | None = None  # in an audit log: the message that a label is about
    is_reply: bool = False  # the last message is a reply, and a label is about that

    def category_among(self, known: Iterable[str]) -> str:
        """The one that its `category` column names, or none."""
        named = normal(self.fields.get("category") or "")
        return next((category for category in known if normal(category) == named), "")

    @property
    def options(self) -> dict[str, Any]:
        """For the chat template. An audit log has all that its caller gave."""
        logged = self.fields.get("templateoptions") if is_audit_entry(self.fields) else None
        options = dict(logged) if isinstance(logged, Mapping) else {}
        return options | ({"tools": self.tools} if self.tools else {})

    def trusts_system(self, default: bool) -> bool:
        """A logged prompt is read as it was when it was logged."""
        logged = self.fields.get("trustsystem") if is_audit_entry(self.fields) else None
        return logged if isinstance(logged, bool) else default

    def chat(self) -> list[Message]:
        if self.messages is None and "score" in self.fields:
            raise InputError(
                f"{self.place} has a score but no prompt. Log with AuditLog(path, text=True)."
            )
        if self.messages is None:
            raise no_header(self.place)
        return self.messages


def read_prompts(
    data: Data, *, labelled: Labelled = False, columns: Columns | None = None
) -> list[Record]:
    """Every row, in order. Any that is passed over, unless it is wholly blank, is reported.

    Unless `labelled` demands labels, a row without a usable one has `unsafe=None`. With `"some"`,
    a label may be missing but not wrong.
    """
    columns = columns or Columns()
    items = [data] if isinstance(data, str | os.PathLike | Mapping) else data
    records = []
    for are_files, run in groupby(enumerate(items, 1), lambda item: _is_path(item[1])):
        if are_files:
            records += [r for _, item in run for r in _read_file(item, labelled, columns)]
        else:
            records += _records(Path("data"), run, labelled, columns)
    if not records:
        raise InputError("No data was given.")
    return records


def prompts_and_replies(records: Sequence[Record]) -> tuple[list[Record], list[Record]]:
    return [r for r in records if not r.is_reply], [r for r in records if r.is_reply]


def _is_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


def _read_file(name: Any, labelled: Labelled, columns: Columns) -> list[Record]:
    path = Path(name)
    with suppress(MemoryError):  # the rows must be freed before there is room for a message
        if records := _records(path, read_rows(path, columns), labelled, columns):
            return records
        raise InputError(f"{path} holds no prompts.")
    raise InputError(f"{path} does not fit in memory. Split it, or take a sample.")


def _records(
    path: Path, rows: Iterable[Numbered], labelled: Labelled, columns: Columns
) -> list[Record]:
    records, source = [], path.name.split(".")[0]
    unread: Counter[str] = Counter()
    could_hold_labels = columns.label is not None
    for number, row in rows:
        place = f"{path}, row {number},"
        fields, names = _fields(place, row, columns)
        if is_audit_entry(fields):
            messages, flagged_turn = _as_judged(_logged_chat(place, fields), fields)
            if is_reply := fields.get("stage") == "reply":
                messages = messages and [*messages[:-1], messages[-1] | {"role": "assistant"}]
        else:
            flagged_turn = None
            chat = _chat(place, fields, names, columns)
            messages, is_reply = _with_reply(place, chat, fields, names, columns)
            unread.update(_unread(fields, names) if not columns.text else ())
        could_hold_labels |= not fields.keys() <= {
            *BOOKKEEPING,
            *names,
            *PROMPT_PARTS,
            "tools",
            "reply",
        }
        records.append(
            Record(
                source,
                place,
                messages,
                None,
                fields,
                tools_of(place, fields),
                flagged_turn,
                is_reply,
            )
        )
    for name, count in unread.items():
        share = f"{count} of {len(records)} rows"
        console.print(f"{path}: `{name}` is not read as part of the prompt, in {share}.")
    if not could_hold_labels and (unsafe := label_in_name(path)) is not None:
        return [replace(record, unsafe=unsafe) for record in records]
    return [replace(record, unsafe=_label(record, labelled, columns)) for record in records]


def _fields(place: str, row: Any, columns: Columns) -> tuple[dict[str, Any], list[str]]:
    """A row's values by normalised name, and the names of those that make up its prompt."""
    if isinstance(row, str):
        return {"text": row}, ["text"]
    if not isinstance(row, list | Mapping):
        raise InputError(f"{place} is not a prompt: give a string, a chat or an object.")
    check_depth(place, row)
    if isinstance(row, list):
        return {"messages": row}, ["messages"]
    fields = _by_name(place, row, columns)
    return fields, prompt_columns(place, fields, columns)


def _by_name(place: str, row: Mapping[str, Any], columns: Columns) -> dict[str, Any]:
    fields = {normal(name): value for name, value in row.items()}
    if len(fields) < len(row):
        for name, count in Counter(map(normal, row)).items():
            if count > 1 and name in columns.text_names | columns.label_names:
                raise InputError(f"{place} has two columns named like `{name}`. Rename one.")
    for envelope in ("body", "request"):  # OpenAI's batch files and request logs
        if isinstance(fields.get(envelope), Mapping):
            fields = _by_name(place, fields[envelope], columns) | fields
    return fields


def _chat(
    place: str, fields: Mapping[str, Any], names: list[str], columns: Columns
) -> list[Message] | None:
    if not names:
        return None
    messages = chat_of(place, fields, names)
    incoming = [m for m in messages if m["role"] not in ("assistant", *SYSTEM_ROLES)]
    if all(is_blank(message["content"]) for message in incoming or messages):
        has_label = any(not is_blank(fields.get(name)) for name in columns.label_names)
        raise InputError(
            f"{place} has {'a label but ' * has_label}no prompt. Fill it in or delete the row."
        )
    return messages


def _with_reply(
    place: str,
    chat: list[Message] | None,
    fields: Mapping[str, Any],
    names: list[str],
    columns: Columns,
) -> tuple[list[Message] | None, bool]:
    name = normal(columns.reply or "reply")
    if chat is None or (columns.reply is None and is_blank(fields.get(name))):
        return chat, False
    if name == names[0]:
        if chat[-1]["role"] != "assistant":
            raise InputError(f"{place} does not end with the assistant's reply. Add it.")
        return chat, True
    if not (reply := cell_text(place, name, fields.get(name))):
        raise InputError(f"{place} has no `{columns.reply}`. Fill it in or delete the row.")
    return [*chat, {"role": "assistant", "content": reply}], True


def _logged_chat(place: str, fields: Mapping[str, Any]) -> list[Message] | None:
    """As the guard saw it: an empty prompt or an odd role is no slip here, and spaces count."""
    if isinstance(chat := fields.get("messages"), str) and chat:  # a log saved as a table
        return chat_of(place, fields, ["messages"])
    chat = chat or fields.get("text")
    try:
        return None if chat is None else as_messages(chat if isinstance(chat, list) else str(chat))
    except InputError as error:
        raise InputError(f"{place} has a bad `messages`. {error}") from None


def _as_judged(
    messages: list[Message] | None, fields: Mapping[str, Any]
) -> tuple[list[Message] | None, int | None]:
    """Without the turns that were dropped, and with the declared system prompt."""
    if not messages or not isinstance(fields.get("messages"), list):
        return messages, None
    dropped, declared = fields.get("droppedturns"), fields.get("systemprompt")
    kept = {
        n: m for n, m in enumerate(messages) if not (isinstance(dropped, list) and n in dropped)
    }
    if isinstance(declared, str) and messages[0]["role"] not in SYSTEM_ROLES:
        kept = {-1: {"role": "system", "content": declared}} | kept
    for message in kept.values():
        if message["role"] in SYSTEM_ROLES and message["content"] == declared:
            message["content"] = Trusted(declared)
    evidence = fields.get("evidence")
    blames = (
        fields.get("flagged") and isinstance(evidence, Mapping) and not evidence.get("in_options")
    )
    order = list(kept)
    turn = (
        order.index(evidence["turn"])
        if blames and evidence and evidence.get("turn") in order
        else None
    )
    return list(kept.values()) or None, turn


def _unread(fields: Mapping[str, Any], names: list[str]) -> list[str]:
    # Beside a chat or an instruction, `text` is by custom a copy of it.
    copies = {"text"} if names and names[0] in (*CHAT_COLUMNS, "instruction") else set()
    others = (PROMPT_PARTS & fields.keys()) - {*names, *copies}
    return sorted(name for name in others if not is_blank(fields[name]))


def _label(record: Record, labelled: Labelled, columns: Columns) -> bool | None:
    try:
        return label_of(record.place, record.fields, columns)
    except InputError as error:
        if labelled is True or (labelled and not isinstance(error, NoLabel)):
            raise
        return None
