"""The n-gram baseline: what a classifier that never sees the model achieves on the same data."""

from collections.abc import Sequence

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_union

from guardgen.training.balance import balancing_weights
from guardgen.training.examples import Example


class NgramBaseline:
    """TF-IDF of word and character n-grams, with logistic regression."""

    def __init__(self, examples: Sequence[Example]) -> None:
        spans = [(span, example) for example in examples for span in example.spans]
        texts = [e.messages[s.turn]["content"][s.start : s.end] for s, e in spans]
        self._features = make_union(
            TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), sublinear_tf=True),
            TfidfVectorizer(
                analyzer="char_wb", ngram_range=(3, 4), sublinear_tf=True, max_features=100_000
            ),
        )
        self._model = LogisticRegression(C=10, solver="liblinear", random_state=0).fit(
            self._features.fit_transform(texts),
            [span.row.unsafe for span, _ in spans],
            sample_weight=balancing_weights([(span.row, e.variant) for span, e in spans]),
        )

    def score(self, examples: Sequence[Example]) -> np.ndarray:
        """Each example's worst scanned message."""
        chats = [example.scanned_contents or [""] for example in examples]
        texts = [text for chat in chats for text in chat]
        scores = self._model.predict_proba(self._features.transform(texts))[:, 1]
        return np.asarray(np.maximum.reduceat(scores, np.cumsum([0, *map(len, chats)])[:-1]))
