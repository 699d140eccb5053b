"""Turning a user's labelled rows into training examples."""

from collections import defaultdict
from collections.abc import Sequence

from guardgen.data.examples import Example, Part, Row, Span, canonical, draw
from guardgen.data.records import Record
from guardgen.errors import InputError
from guardgen.prompts.messages import SYSTEM_ROLES
from guardgen.runtime.progress import console

MIN_ROWS = 20  # of each class: every part needs some, and Platt scaling needs five folds
_CYCLE: tuple[Part, ...] = (
    "probe", "calibration", "forest", "probe", "validation",
    "probe", "calibration", "forest", "probe", "probe",
)  # fmt: skip


def own_examples(records: Sequence[Record], seed: int, *, alone: bool) -> list[Example]:
    """Dealt into the parts class by class. Variants of one text stay together."""
    records = distinct(records)
    groups: dict[bool, dict[str, list[Record]]] = {
        True: defaultdict(list),
        False: defaultdict(list),
    }
    for record in records:
        group = record.fields.get("group") or canonical(
            record.chat()[_labelled_turn(record)]["content"]
        )
        groups[bool(record.unsafe)][str(group)].append(record)
    if alone and min(map(len, groups.values())) < MIN_ROWS:
        raise InputError(
            f"Training needs at least {MIN_ROWS} different prompts of each class, but the data has "
            f"{len(groups[False])} safe and {len(groups[True])} unsafe. Add rows, or add the "
            "public corpus with --with-corpus."
        )
    parts: dict[str, Part] = {}  # a group that holds both labels is dealt once
    examples = []
    for by_group in groups.values():
        for rank, group in enumerate(sorted(by_group, key=lambda name: draw(seed, name))):
            part = parts.setdefault(group, _CYCLE[rank % len(_CYCLE)])
            examples += [as_example(record, part, group) for record in by_group[group]]
    return examples


def as_example(record: Record, part: Part, group: str = "", trust_system: bool = True) -> Example:
    """A safe label covers every scanned message; an unsafe one, the latest incoming message."""
    messages, latest = record.chat(), _labelled_turn(record)
    if not messages[latest]["content"].strip():
        raise InputError(f"{record.place} has a label but no prompt. Fill it in or delete the row.")
    trusted = SYSTEM_ROLES if (trust := record.trusts_system(trust_system)) else ()
    scanned = [n for n, m in enumerate(messages) if m["role"] not in trusted and m["content"]]
    lang = str(record.fields.get("lang") or "en")
    spans = (
        Span(n, 0, len(text), Row(text, bool(record.unsafe), record.source, group, lang))
        for n in ([latest] if record.unsafe else scanned)
        for text in [messages[n]["content"]]
    )
    return Example(messages, tuple(spans), part, "plain", trust, record.options, record.place)


def distinct(records: Sequence[Record]) -> list[Record]:
    first: dict[str, Record] = {}
    for record in records:
        earlier = first.setdefault(repr((record.chat(), record.options)), record)
        if earlier.unsafe != record.unsafe:
            raise InputError(
                f"{earlier.place} and {record.place} hold the same prompt with different labels. "
                "Correct or delete one of them."
            )
    if repeated := len(records) - len(first):
        console.print(f"{repeated} rows repeat an earlier one, and count once.")
    return list(first.values())


def _labelled_turn(record: Record) -> int:
    if record.flagged_turn is not None:
        return record.flagged_turn
    roles = [message["role"] for message in record.chat()]
    incoming = [n for n, role in enumerate(roles) if role not in ("assistant", *SYSTEM_ROLES)]
    if not incoming:
        raise InputError(f"{record.place} has no user message for its label to describe.")
    return incoming[-1]
