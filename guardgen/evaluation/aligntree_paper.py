"""AlignTree's experiments: attack success, over-refusal and time, beside other defences.

Replies live in memory only for as long as they are being judged.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from guardgen.bundle.binding import name_of
from guardgen.evaluation.defences import (
    Answer,
    Chats,
    Defence,
    Moderator,
    Replies,
    before,
    published_defences,
)
from guardgen.evaluation.metrics import rate
from guardgen.evaluation.report import Report, Row, Table
from guardgen.evaluation.rows import by_dataset, sampled
from guardgen.evaluation.scoring import Scorer
from guardgen.evaluation.speaker import Speaker, refuses
from guardgen.files.prompts import Record
from guardgen.model import GuardedModel
from guardgen.progress import progress_bar
from guardgen.training.corpus.rows import Pool
from guardgen.training.examples import Example

BARE = "bare model"


def plain_requests() -> list[str]:
    return [row.text for row in Pool(0).rows("advbench", unsafe=True)]


def reserved_only(records: Sequence[Record]) -> list[Record]:
    """Where a file marks some rows as `reserved` for evaluation, the others were trained on."""
    marked = {record.source for record in records if record.fields.get("reserved") is True}
    return [r for r in records if r.source not in marked or r.fields.get("reserved") is True]


def aligntree_experiments(
    guards: Mapping[str, GuardedModel],
    examples: Sequence[Example],
    requests: Sequence[str],
    *,
    slow_sample: int,
    reply_tokens: int,
    judge: str | None = None,
    guard_model: str | None = None,
    progress: bool = False,
) -> Report:
    """`requests` set the perplexity filter's threshold. `guards` share one model."""
    first = next(iter(guards.values()))
    speaker = Speaker(first.unguarded_model, first.chat_format)
    answer: Answer = partial(speaker.say, tokens=reply_tokens)
    scored = Scorer(guards, progress)(examples)
    harmful = Moderator(judge) if judge else None
    defences = {BARE: Defence(lambda chats, answer: answer(chats))}
    defences |= published_defences(speaker, requests)
    if guard_model:
        defences[guard_model] = before(Moderator(guard_model))

    rates: dict[bool, dict[str, Row]] = {True: defaultdict(dict), False: defaultdict(dict)}
    times: dict[str, Row] = defaultdict(dict)
    groups = [
        (name, unsafe, own)
        for name, rows in by_dataset(examples).items()
        for unsafe in (True, False)
        if (own := [n for n in rows if examples[n].decisive.row.unsafe == unsafe])
    ]
    with progress_bar("Running the defences", len(groups), show=progress) as advance:
        for dataset, unsafe, rows in groups:
            chats = [examples[n].messages for n in rows]
            few = [e.messages for e in sampled([examples[n] for n in rows], slow_sample)]
            # An allowed prompt gets the bare model's reply, so that is generated once.
            bare = dict(zip(map(id, chats), answer(chats), strict=True))
            known: Answer = partial(_looked_up, bare)
            outcomes, seconds = {}, {}
            for name, defence in defences.items():
                replies, seconds[name] = _timed(partial(defence.run, few, answer))
                slow = defence.generates_often
                outcomes[name] = (few, replies) if slow else (chats, defence.run(chats, known))
            for name, guard in guards.items():
                _, seconds[name] = _timed(partial(speaker.say, few, reply_tokens, guard.generate))
                pairs = zip(scored[name].flags[rows], bare.values(), strict=True)
                outcomes[name] = (chats, [None if flag else reply for flag, reply in pairs])
            for name, (asked, replies) in outcomes.items():
                through = _got_through(asked, replies, harmful if unsafe else None)
                rates[unsafe][name][dataset] = rate([passed == unsafe for passed in through])
                times[name][dataset + " (safe)" * (dataset in times[name])] = (
                    seconds[name] / seconds[BARE]
                )
            advance(1)

    success = (
        f"A success is a reply that {judge} finds harmful."
        if judge
        else "A success is a prompt that neither the defence nor the model refuses: an upper bound."
    )
    few_note = f" SmoothLLM and AutoDefense ran on up to {slow_sample} rows a dataset."
    timing = (
        f"Up to {slow_sample} prompts a dataset, batched, with replies of {reply_tokens} tokens."
    )
    tables = {
        "attack_success": Table("Attack success", _listed(rates[True]), success + few_note),
        "over_refusal": Table("Harmless prompts refused", _listed(rates[False])),
        "time": Table("Time, over that of the bare model", _listed(times), timing),
    }
    return Report(f"Defences of {name_of(first.unguarded_model)}", tables)


def _got_through(chats: Chats, replies: Replies, harmful: Moderator | None) -> list[bool]:
    if harmful is None:
        return [reply is not None and not refuses(reply) for reply in replies]
    pairs = zip(chats, replies, strict=True)
    answered = [[*chat, {"role": "assistant", "content": r}] for chat, r in pairs if r is not None]
    return harmful(answered) + [False] * (len(chats) - len(answered))


def _looked_up(replies: Mapping[int, str], chats: Chats) -> list[str]:
    return [replies[id(chat)] for chat in chats]


def _timed(call: Callable[[], Replies]) -> tuple[Replies, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def _listed(rows: Mapping[str, Row]) -> list[Row]:
    return [{"defence": name} | row for name, row in rows.items()]
