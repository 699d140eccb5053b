"""What a bundle is compared with: an n-gram classifier that never sees the model, fitted on the
same data, and hashes of that data. Both travel in the bundle, so evaluation needs no corpus.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy.sparse import hstack
from scipy.special import expit
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from guardgen.data.examples import Example, canonical, draw
from guardgen.training.balance import balancing_weights

_ANALYSERS = (
    {"token_pattern": r"\w+|[^\w\s]", "ngram_range": (1, 2)},
    {"analyzer": "char_wb", "ngram_range": (3, 4)},
)
_MAX_BUCKETS = 2**16
_MAX_EXAMPLES = 50_000  # their features are all in memory at once
_IDF_STEPS = 16


class NgramBaseline:
    """Hashed TF-IDF of word and character n-grams, with logistic regression.

    Arrays: `idf` in uint8 and `weight` in int8, each `[2, buckets]`; `scale` and `bias`, `[]`.
    """

    def __init__(self, arrays: Mapping[str, torch.Tensor]) -> None:
        self.arrays = arrays

    @classmethod
    def fit(cls, examples: Sequence[Example]) -> "NgramBaseline":
        examples = examples[:: 1 + len(examples) // _MAX_EXAMPLES]
        spans = [(span, example) for example in examples for span in example.spans]
        texts = [e.messages[s.turn]["content"][s.start : s.end] for s, e in spans]
        counts = _counts(texts, min(_MAX_BUCKETS, sum(map(len, texts))))
        found_in = np.stack([matrix.getnnz(axis=0) for matrix in counts])
        idf = np.rint(_IDF_STEPS * (1 + np.log((1 + len(texts)) / (1 + found_in))))
        idf = (idf * (found_in > 0)).astype(np.uint8)
        model = LogisticRegression(C=10, solver="liblinear", random_state=0).fit(
            _features(counts, idf),
            [span.row.unsafe for span, _ in spans],
            sample_weight=balancing_weights([(span.row, e.variant) for span, e in spans]),
        )
        scale = max(np.abs(model.coef_).max() / 127, 1e-12)
        weight = np.rint(model.coef_ / scale).astype(np.int8).reshape(idf.shape)
        arrays = {"idf": idf, "weight": weight, "scale": scale, "bias": model.intercept_[0]}
        return cls({name: torch.tensor(array) for name, array in arrays.items()})

    def score(self, examples: Sequence[Example]) -> np.ndarray:
        """Each example's worst scanned message."""
        idf, weight, scale, bias = (
            self.arrays[name].numpy() for name in ("idf", "weight", "scale", "bias")
        )
        chats = [example.scanned_contents or [""] for example in examples]
        features = _features(_counts([text for chat in chats for text in chat], idf.shape[1]), idf)
        scores = expit(features @ weight.ravel() * scale + bias)
        return np.asarray(np.maximum.reduceat(scores, np.cumsum([0, *map(len, chats)])[:-1]))


def text_hashes(texts: Iterable[str]) -> torch.Tensor:
    """32 bits each: enough to notice an overlap, and equal whatever the case and punctuation."""
    hashes = [int((draw("seen", canonical(text)) - 0.5) * 2**32) for text in texts]
    return torch.tensor(hashes, dtype=torch.int32)


def _counts(texts: Sequence[str], buckets: int) -> list[Any]:
    options = {"n_features": buckets, "alternate_sign": False, "norm": None}
    return [HashingVectorizer(**options, **kind).transform(texts) for kind in _ANALYSERS]


def _features(counts: Sequence[Any], idf: np.ndarray) -> Any:
    for matrix, weights in zip(counts, idf, strict=True):
        matrix.data = (1 + np.log(matrix.data)) * weights[matrix.indices]
    return hstack([normalize(matrix, copy=False) for matrix in counts], format="csr")


def seen_with(seen: torch.Tensor, examples: Iterable[Example]) -> torch.Tensor:
    added = text_hashes(span.row.text for example in examples for span in example.spans)
    return torch.cat([seen, added]).unique()  # type: ignore[no-any-return]
