"""Several guards and the baseline on the same rows, from one cached pass of the model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from guardgen.data.examples import Example
from guardgen.detectors.base import logit, probability
from guardgen.errors import InputError, naming_rows
from guardgen.guard.session import Session
from guardgen.model import GuardedModel
from guardgen.prompts.prompt import TRUSTED
from guardgen.training.activations import ActivationCache, View
from guardgen.training.baseline import NgramBaseline
from guardgen.verdict import Verdict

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
        work, replies = {}, [example.output == "reply" for example in examples]
        for name, runner in self._runners.items():
            guards = {False: runner.guard.for_scores()}
            guards |= {True: runner.guard.for_replies().for_scores()} if any(replies) else {}
            sources = (runner.guard.source(e.messages, e.options, e.trust_system) for e in examples)
            with naming_rows(examples):
                sessions = [guards[replies[n]].scoring(own, n) for n, own in enumerate(sources)]
            view = View.of(runner.guard.bundle.detector, len(runner.blocks))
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
            for detector in {session.detector for session in sessions}:
                cache.feed(view, [session for session in sessions if session.detector is detector])
            threshold = self._runners[name].guard.policy.threshold
            scores = np.array([_against(threshold, session.verdict) for session in sessions])
            results[name] = Scored(scores, threshold, sessions, tokens)
        baselines = (runner.guard.bundle.baseline for runner in self._runners.values())
        if (arrays := next(filter(None, baselines), None)) and not any(replies):
            scores = NgramBaseline(arrays).score(examples)
            results[BASELINE] = Scored(scores, float(arrays["threshold"]))
        return results


def _against(threshold: float, verdict: Verdict) -> float:
    """A category may have a threshold of its own. Its score is moved by the difference."""
    if verdict.threshold == threshold:
        return verdict.score
    moved = probability(float(logit(verdict.score) - logit(verdict.threshold) + logit(threshold)))
    return max(moved, threshold) if verdict.flagged else min(moved, math.nextafter(threshold, 0))
