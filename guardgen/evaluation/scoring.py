"""Several guards and the baseline on the same rows, from one cached pass of the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from guardgen.data.examples import Example
from guardgen.detectors.base import Scores
from guardgen.errors import InputError
from guardgen.model import GuardedModel
from guardgen.training.activations import ActivationCache
from guardgen.training.baseline import NgramBaseline
from guardgen.training.dataset import Dataset, tokenised, view_for

BASELINE = "n-gram baseline"

Guards = GuardedModel | Sequence[GuardedModel] | Mapping[str, GuardedModel]


@dataclass(frozen=True)
class Scored:
    scores: np.ndarray
    threshold: float
    # Not for the baseline:
    guard: GuardedModel | None = None
    data: Dataset | None = None
    findings: Sequence[Scores] = ()

    @property
    def flags(self) -> np.ndarray:
        return self.scores >= self.threshold


def named(guards: Guards) -> dict[str, GuardedModel]:
    if isinstance(guards, GuardedModel):
        guards = [guards]
    if not isinstance(guards, Mapping):
        names = [
            guard.bundle.manifest.detector for guard in guards if isinstance(guard, GuardedModel)
        ]
        labels = [
            f"{name} {n}" if names.count(name) > 1 else name for n, name in enumerate(names, 1)
        ]
        guards = dict(zip(labels, guards, strict=True)) if len(names) == len(guards) else {}
    if not guards:
        raise InputError("Give a GuardedModel, or several in a list or in a dict by name.")
    return dict(guards)


class Scorer:
    def __init__(self, guards: Mapping[str, GuardedModel], progress: bool) -> None:
        self._guards = guards
        by_model = {id(guard.unguarded_model): guard.runner for guard in guards.values()}
        self._caches = {
            key: ActivationCache(guard.model, guard.blocks, progress=progress)
            for key, guard in by_model.items()
        }

    def __call__(self, examples: Sequence[Example]) -> dict[str, Scored]:
        work, datasets = {}, {}
        for name, guard in self._guards.items():
            model, chat_format = guard.unguarded_model, guard.runner.guard.chat_format
            default_system = guard.bundle.manifest.default_system
            alike = (id(model), id(guard.tokenizer), chat_format.system_prompt, default_system)
            if alike not in datasets:
                datasets[alike] = tokenised(examples, chat_format, model, self._caches[id(model)])
            view = view_for(guard.bundle.detector, len(guard.runner.blocks))
            work[name] = (guard, datasets[alike], view)
        for cache in self._caches.values():
            cache.fill(
                (view, data.prompts) for _, data, view in work.values() if data.cache is cache
            )
        results = {}
        for name, (guard, data, view) in work.items():
            findings = data.findings(guard.bundle.detector, view)
            scores = np.array([finding.worst for finding in findings])
            results[name] = Scored(scores, guard.threshold, guard, data, findings)
        baselines = (guard.bundle.baseline for guard in self._guards.values())
        if arrays := next(filter(None, baselines), None):
            scores = NgramBaseline(arrays).score(examples)
            results[BASELINE] = Scored(scores, float(arrays["threshold"]))
        return results
