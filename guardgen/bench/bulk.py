"""The cost of scoring many prompts, of AlignTree's estimators, and of training."""

import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.svm import SVC

from guardgen.bench.timing import interleaved, own_and_whole, seconds, spread
from guardgen.bench.workload import PLAIN_BATCH, plain_loop
from guardgen.bundle.manifest import DetectorName
from guardgen.detectors.aligntree import AlignTree
from guardgen.detectors.positions import SLOT_NAMES
from guardgen.evaluation.report import Row, Table
from guardgen.hf.blocks import context_length
from guardgen.model import GuardedModel
from guardgen.prompts.messages import Chat, as_messages
from guardgen.training.train import Plan, train_bundles

_TIMED_BATCHES = 16


def scoring(guards: Mapping[str, GuardedModel], chats: Sequence[Chat]) -> Table:
    first = next(iter(guards.values()))

    def plain(part: Sequence[Chat]) -> None:
        plain_loop(
            first.unguarded_model,
            [first.runner.chat_format.from_messages(as_messages(c)) for c in part],
        )

    # The plain loop is by far the slower, so it runs once, half before the guards and half after.
    half = len(chats) // (2 * PLAIN_BATCH) * PLAIN_BATCH
    loop = seconds(partial(plain, chats[:half]))
    rows: list[Row] = []
    for name, guard in guards.items():
        (tenth, _), (own, whole) = (
            own_and_whole(guard, partial(guard.score, part), "forward")
            for part in (chats[::10], chats)
        )
        rows.append({"detector": name, "seconds": whole, "own_time_over_a_tenth's": own / tenth})
    loop += seconds(partial(plain, chats[half:]))
    for row in rows:
        row |= {"plain_loop_seconds": loop, "times_as_fast": loop / row["seconds"]}
    note = f"One run. The plain loop pads batches of {PLAIN_BATCH}, with `output_hidden_states`."
    return Table(f"`score` on {len(chats):,} prompts", rows, note)


def against_scikit_learn(guards: Mapping[str, GuardedModel], budget: float) -> Table:
    rows = []
    for name, guard in guards.items():
        tree = guard.bundle.detector
        if isinstance(tree, AlignTree) and {"direction", "svm.support"} <= tree.tensors.keys():
            shape = (1, len(SLOT_NAMES), len(tree.layers), guard.bundle.manifest.model.width)
            states = torch.randn(shape, generator=torch.Generator().manual_seed(0))
            theirs = _ScikitLearnTree(tree, states)
            ours = partial(tree.score, states.to(guard.device, guard.dtype))
            times = interleaved({"ours": ours, "theirs": partial(theirs.score, states)}, budget)
            rows.append({"detector": name, "ms": spread(1000 * times["ours"])})
            rows[-1]["times_as_fast"] = spread(times["theirs"] / times["ours"])
    note = "One prompt. The SVMs are refitted on the same support vectors; the forest is as large."
    return Table("AlignTree's scoring, against scikit-learn's estimators", rows, note)


class _ScikitLearnTree:
    def __init__(self, tree: AlignTree, states: torch.Tensor) -> None:
        self._arrays = arrays = {name: tensor.numpy() for name, tensor in tree.tensors.items()}
        ends = arrays["svm.count"].cumsum()[:-1]
        parts = (np.split(arrays[name], ends) for name in ("svm.support", "svm.weight"))
        self._svms = [
            SVC(gamma=float(gamma)).fit(vectors.astype(float), weights > 0)
            for gamma, vectors, weights in zip(arrays["svm.gamma"], *parts, strict=True)
        ]
        features = np.random.default_rng(0).normal(size=(500, self._features(states).shape[1]))
        forest = RandomForestClassifier(
            len(arrays["tree.value"]), max_depth=int(arrays["tree.depth"])
        )
        self._forest = forest.fit(features, features.sum(1) > 0)

    def score(self, states: torch.Tensor) -> np.ndarray:
        return np.asarray(self._forest.predict_proba(self._features(states))[:, 1])

    def _features(self, states: torch.Tensor) -> np.ndarray:
        arrays, row = self._arrays, states[0].numpy()
        picked = row[arrays["svm.slot"], arrays["svm.layer"]]
        queries = (picked - arrays["svm.mean"]) * arrays["svm.scale"]
        pairs = zip(self._svms, queries, strict=True)
        margins = np.concatenate([svm.decision_function(query[None]) for svm, query in pairs])
        harm = 1 / (1 + np.exp(-margins * arrays["svm.platt_slope"] - arrays["svm.platt_offset"]))
        return np.concatenate([np.inner(arrays["direction"], row[-1]).ravel(), harm])[None]


def training(guard: GuardedModel, plan: Plan) -> Table:
    model = guard.unguarded_model
    examples = plan.own() + plan.public()  # also downloads, which is not timed
    prompts = [
        guard.runner.chat_format.from_messages(e.messages, trust_system=e.trust_system)
        for e in examples
    ]
    prompts = [prompt for prompt in prompts if len(prompt) <= context_length(model)]
    batches = [prompts[n : n + PLAIN_BATCH] for n in range(0, len(prompts), PLAIN_BATCH)]
    padded = np.array([len(batch) * max(map(len, batch)) for batch in batches])
    timed = np.arange(len(batches))[:: max(1, len(batches) // _TIMED_BATCHES)]
    loop = sum(seconds(partial(plain_loop, model, batches[n])) for n in timed)
    loop *= padded.sum() / padded[timed].sum()
    train = partial(train_bundles, model, guard.tokenizer, get_args(DetectorName), plan)
    with tempfile.TemporaryDirectory() as cold:
        ours = seconds(partial(train, cache_folder=Path(cold)))
    row = {"examples": len(prompts), "seconds": round(ours), "plain_loop_seconds": round(loop)}
    note = (
        f"The plain loop reads the corpus in its own order. It is timed on {len(timed)} of "
        f"{len(batches)} batches, and scaled by their padded tokens."
    )
    return Table(
        "Training all three detectors from a cold cache", [row | {"ratio": ours / loop}], note
    )
