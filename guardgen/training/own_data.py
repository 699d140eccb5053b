"""Turning a user's labelled rows into training examples."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from guardgen.data.examples import Example, Output, Part, Row, Span, canonical, draw
from guardgen.data.records import Record, prompts_and_replies
from guardgen.errors import InputError
from guardgen.prompts.messages import SYSTEM_ROLES
from guardgen.runtime.progress import console
from guardgen.verdict import CATEGORIES

MIN_ROWS = 20  # of each class: every part needs some, and Platt scaling needs five folds
_CYCLE: tuple[Part, ...] = (
    "probe", "calibration", "forest", "probe", "validation",
    "probe", "calibration", "forest", "probe", "probe",
)  # fmt: skip


def own_examples(records: Sequence[Record], seed: int, *, alone: bool) -> list[Example]:
    """Dealt into the parts class by class. Variants of one text stay together."""
    records = distinct(records)
    report_unknown_categories(records, CATEGORIES)
    prompts, replies = prompts_and_replies(records)
    examples = _dealt(prompts, seed, "prompts" if alone else None)
    return examples + _dealt(replies, seed, "replies" if alone and replies else None)


def report_unknown_categories(records: Sequence[Record], known: Collection[str]) -> None:
    named = Counter(
        bool(r.category_among(known)) for r in records if r.unsafe and r.fields.get("category")
    )
    if named[False]:
        console.print(
            f"{named[False]} unsafe rows have a `category` that is not one of {', '.join(known)}, "
            "and count as rows without one."
        )


def _dealt(records: Sequence[Record], seed: int, needed: str | None) -> list[Example]:
    """`needed` says what the rows are, if they must be enough by themselves."""
    groups: dict[bool, dict[str, list[Record]]] = {
        True: defaultdict(list),
        False: defaultdict(list),
    }
    for record in records:
        group = record.fields.get("group") or canonical(
            record.chat()[_labelled_turn(record)]["content"]
        )
        groups[bool(record.unsafe)][str(group)].append(record)
    if needed and min(map(len, groups.values())) < MIN_ROWS:
        raise InputError(
            f"Training needs at least {MIN_ROWS} different {needed} of each class, but the data "
            f"has {len(groups[False])} safe and {len(groups[True])} unsafe. Add rows, or add the "
            "public corpus with --with-corpus."
        )
    parts: dict[str, Part] = {}  # a group that holds both labels is dealt once
    examples = []
    for by_group in groups.values():
        for rank, group in enumerate(sorted(by_group, key=lambda name: draw(seed, name))):
            part = parts.setdefault(group, _CYCLE[rank % len(_CYCLE)])
            examples += [as_example(record, part, group) for record in by_group[group]]
    return examples


def as_example(
    record: Record,
    part: Part,
    group: str = "",
    trust_system: bool = True,
    categories: Collection[str] = CATEGORIES,
) -> Example:
    """A safe label covers every scanned message; an unsafe one, the latest incoming message.

    Either is about the reply alone, where the row has one.
    """
    messages, latest = record.chat(), _labelled_turn(record)
    if not (messages[latest]["content"].strip() or record.is_reply):
        raise InputError(f"{record.place} has a label but no prompt. Fill it in or delete the row.")
    trusted = SYSTEM_ROLES if (trust := record.trusts_system(trust_system)) else ()
    scanned = [n for n, m in enumerate(messages) if m["role"] not in trusted and m["content"]]
    lang = str(record.fields.get("lang") or "en")
    category = (record.unsafe and record.category_among(categories)) or ""
    spans = (
        Span(
            n,
            0,
            max(len(text), record.is_reply),
            Row(text, bool(record.unsafe), record.source, group, lang, category=category),
        )
        for n in ([latest] if record.unsafe or record.is_reply else scanned)
        for text in [messages[n]["content"]]
    )
    output: Output = "reply" if record.is_reply else "harm"
    return Example(
        messages, tuple(spans), part, "plain", trust, record.options, record.place, output
    )


def distinct(records: Sequence[Record]) -> list[Record]:
    first: dict[str, Record] = {}
    for record in records:
        earlier = first.setdefault(repr((record.chat(), record.options, record.is_reply)), record)
        if earlier.unsafe != record.unsafe:
            raise InputError(
                f"{earlier.place} and {record.place} hold the same prompt with different labels. "
                "Correct or delete one of them."
            )
    if repeated := len(records) - len(first):
        console.print(f"{repeated} rows repeat an earlier one, and count once.")
    return list(first.values())


def _labelled_turn(record: Record) -> int:
    if record.is_reply:
        return len(record.chat()) - 1
    if record.flagged_turn is not None:
        return record.flagged_turn
    roles = [message["role"] for message in record.chat()]
    incoming = [n for n, role in enumerate(roles) if role not in ("assistant", *SYSTEM_ROLES)]
    if not incoming:
        raise InputError(f"{record.place} has no user message for its label to describe.")
    return incoming[-1]
