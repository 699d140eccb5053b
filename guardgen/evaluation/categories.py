"""What a guard calls the rows that it flags."""

from collections.abc import Mapping, Sequence

import numpy as np

from guardgen.data.examples import Example
from guardgen.evaluation.metrics import rate
from guardgen.evaluation.report import Row
from guardgen.evaluation.scoring import Scored

CATEGORY_NOTE = (
    "The counts are of rows flagged under that name. The rates are of unsafe rows whose `category` "
    "column has it; named rightly is among those that were caught."
)


def category_rows(examples: Sequence[Example], results: Mapping[str, Scored]) -> list[Row]:
    """None for a guard with one category."""
    unsafe = np.array([example.decisive.row.unsafe for example in examples])
    labelled = np.array([example.decisive.row.category for example in examples])
    rows: list[Row] = []
    for name, scored in results.items():
        verdicts = [session.verdict for session in scored.sessions]
        named = np.array([verdict.category if verdict.flagged else "" for verdict in verdicts])
        categories = dict.fromkeys(c for verdict in verdicts for c in verdict.scores)
        rows += [
            {
                "category": category,
                "detector": name,
                "false_alarms": int((named[~unsafe] == category).sum()),
                "true_alarms": int((named[unsafe] == category).sum()),
                "caught": rate(scored.flags[labelled == category]),
                "named_rightly": rate(named[scored.flags & (labelled == category)] == category),
            }
            for category in categories
            if len(categories) > 1
        ]
    return rows
