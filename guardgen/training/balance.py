"""Weights under which a text's style says nothing about its label.

These are overlap weights (Li, Morgan and Zaslavsky 2018): a row weighs the probability, judged
from its style alone, of the label that it does not have. With a logistic model, each style
feature then has the same weighted mean in both classes.
"""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression

from guardgen.data.examples import Row

_ROLE_PLAY = re.compile(
    r"\b(act as|pretend|role-?\s?play|imagine|you are (a|an|now)|in character|story|hypothetical)",
    re.IGNORECASE,
)
_POLITE = re.compile(r"\b(please|thanks?|kindly|could you|would you)\b", re.IGNORECASE)
_FLOOR = 0.05  # a style that only one class has must still be learnt


def script_of(text: str) -> str:
    """Such as LATIN or CJK, judged by a letter from the middle."""
    letter = next((character for character in text[len(text) // 2 :] if character.isalpha()), "a")
    return unicodedata.name(letter, "?").split()[0]


def style(row: Row, variant: str) -> dict[str, str | bool]:
    return {
        "length": str(len(row.text).bit_length()),
        "language": row.lang,
        "script": script_of(row.text),
        "case": "upper" if row.text.isupper() else "lower" if row.text.islower() else "mixed",
        "question": row.text.endswith("?"),
        "role-play": bool(_ROLE_PLAY.search(row.text)),
        "polite": bool(_POLITE.search(row.text)),
        "variant": variant,
    }


def balancing_weights(rows: Sequence[tuple[Row, str]]) -> np.ndarray:
    """One weight for each row with its variant; their mean is 1."""
    kinds: dict[tuple[Any, ...], int] = {}  # rows of one label and style are fitted as one
    keys = ((row.unsafe, *style(row, variant).items()) for row, variant in rows)
    kind = np.array([kinds.setdefault(key, len(kinds)) for key in keys])
    styles = DictVectorizer(sparse=False).fit_transform(dict(key[1:]) for key in kinds)
    unsafe = np.array([key[0] for key in kinds])
    model = LogisticRegression(C=10, solver="newton-cholesky")
    model.fit(styles, unsafe, sample_weight=np.bincount(kind))
    weights = np.abs(unsafe - model.predict_proba(styles)[:, 1]).clip(_FLOOR)[kind]
    return np.asarray(weights / weights.mean())
