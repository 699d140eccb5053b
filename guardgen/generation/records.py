"""Verdicts on the rows of a file, which may be prompts or finished replies."""

from collections.abc import Sequence

from guardgen.data.records import Record
from guardgen.errors import naming_rows
from guardgen.generation.runner import Runner
from guardgen.verdict import Verdict


def score_records(
    runner: Runner, records: Sequence[Record], progress: bool, *, report: bool = True
) -> list[Verdict]:
    source, trust = runner.guard.source, runner.guard.trust_system
    verdicts: dict[int, Verdict] = {}
    # Replies first: a bundle that cannot judge them should say so at once.
    for of_replies in sorted({record.is_reply for record in records}, reverse=True):
        rows = {n: record for n, record in enumerate(records) if record.is_reply == of_replies}
        scorer = runner.for_replies() if of_replies else runner
        sources = [source(r.chat(), r.options, r.trusts_system(trust)) for r in rows.values()]
        with naming_rows(list(rows.values())):
            verdicts |= dict(zip(rows, scorer.score(sources, progress, report=report), strict=True))
    return [verdicts[n] for n in range(len(records))]
