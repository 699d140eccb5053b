"""Several guards and the baseline on the same rows, from one cached pass of the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from guardgen.data.examples import Example
from guardgen.errors import InputError, naming_rows
from guardgen.guard.session import Session
from guardgen.model import GuardedModel
from guardgen.prompts.prompt import TRUSTED
from guardgen.training.activations import ActivationCache, View
from guardgen.training.baseline import NgramBaseline

BASELINE = "n-gram baseline"

Guards = GuardedModel | Sequence[GuardedModel] | Mapping[str, GuardedModel]


@dataclass(frozen=True)
class Scored:
    scores: np.ndarray
    threshold: float
    # Not for the baseline:
    sessions: Sequence[Session] = ()
    tokens: Sequence[int] = ()  # scanned, in a row's first window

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
        self._runners = {name: guard.runner for name, guard in guards.items()}
        self._caches = {
            runner.model: ActivationCache(runner.model, runner.blocks, progress=progress)
            for runner in {runner.model: runner for runner in self._runners.values()}.values()
        }

    def __call__(self, examples: Sequence[Example]) -> dict[str, Scored]:
        work = {}
        for name, runner in self._runners.items():
            guard = runner.guard.for_scores()
            sources = (guard.source(e.messages, e.options, e.trust_system) for e in examples)
            with naming_rows(examples):
                sessions = [guard.scoring(source, n) for n, source in enumerate(sources)]
            view = View.of(guard.bundle.detector, len(runner.blocks))
            work[name] = (self._caches[runner.model], view, sessions)
        for cache in self._caches.values():
            cache.fill(
                (view, [prompt for session in sessions for prompt in session.unread])
                for own, view, sessions in work.values()
                if own is cache
            )
        results = {}
        for name, (cache, view, sessions) in work.items():
            tokens = [int((session.prompt.turns != TRUSTED).sum()) for session in sessions]
            cache.feed(view, sessions)
            scores = np.array([session.verdict.score for session in sessions])
            results[name] = Scored(
                scores, self._runners[name].guard.policy.threshold, sessions, tokens
            )
        baselines = (runner.guard.bundle.baseline for runner in self._runners.values())
        if arrays := next(filter(None, baselines), None):
            scores = NgramBaseline(arrays).score(examples)
            results[BASELINE] = Scored(scores, float(arrays["threshold"]))
        return results
