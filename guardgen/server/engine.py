"""Continuous batching on one thread: between two decoding steps, waiting prompts join the batch.

A prompt's prefill is an ordinary guarded call. Only rows that it allowed go on to be decoded.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from guardgen.detectors.base import Finding
from guardgen.errors import UnsupportedError
from guardgen.generation.call import Call
from guardgen.generation.request import Request
from guardgen.guard.judging import Ruling
from guardgen.hf.prefill import batch_tokens, by_length, read_batches, takes
from guardgen.model import GuardedModel
from guardgen.prompts.prompt import Prompt, left_padded
from guardgen.runtime.threads import release_workers
from guardgen.server.batch import Cohort, fail
from guardgen.server.jobs import Job
from guardgen.verdict import Verdict

# The prefill only has to give the next token's logits: each request samples for itself.
_PREFILL = {
    "max_new_tokens": 1, "do_sample": False, "num_beams": 1, "num_return_sequences": 1,
    "repetition_penalty": 1.0, "use_cache": True, "cache_implementation": None,
    "return_dict_in_generate": True, "pad_token_id": 0,
}  # fmt: skip


class Engine:
    def __init__(
        self, guarded: GuardedModel, max_batch: int, observe: Callable[[Verdict], None]
    ) -> None:
        self._guarded = guarded
        self._model = model = guarded.unguarded_model
        if not takes(model, "cache"):
            raise UnsupportedError(
                f"{type(model).__name__} keeps no cache of the usual kind, so it cannot be served. "
                "Use GuardedModel.chat in a server of your own."
            )
        self._max_batch = max_batch
        self._observe = observe
        self._waiting: list[Job] = []
        self._cohorts: list[Cohort] = []
        self._changed = threading.Condition()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="guardgen engine", daemon=True)
        release_workers()
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive() and not self._stopping

    @property
    def waiting(self) -> int:
        return sum(not job.done for job in self._waiting)

    @property
    def running(self) -> int:
        return sum(len(cohort.jobs) for cohort in self._cohorts)

    def submit(self, jobs: Sequence[Job], *, first: bool = False) -> None:
        with self._changed:
            self._waiting = [*jobs, *self._waiting] if first else [*self._waiting, *jobs]
            self._changed.notify()

    def stop(self) -> None:
        """Returns when all that was submitted is done."""
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    @torch.inference_mode()
    def _run(self) -> None:
        while self._wait_for_work():
            jobs = self._admit()
            apart = [job for job in jobs if job.judged_apart]
            replies = [job for job in jobs if not job.judged_apart]
            for group in _shared(apart):
                self._attempt(group, self._judge, group)
            for group in self._by_length(replies):
                self._attempt(group, self._prefill, group)
            for cohort in self._cohorts:
                if cohort.jobs and not self._attempt(cohort.jobs, cohort.step, self._model):
                    cohort.jobs = []
            self._cohorts = [cohort for cohort in self._cohorts if cohort.jobs]

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._cohorts or self._stopping)
            return bool(self._waiting or self._cohorts)

    def _admit(self) -> list[Job]:
        """The oldest jobs, but few enough that running replies do not stall for long."""
        slots, tokens = self._max_batch - self.running, batch_tokens(self._model)
        admitted, left = [], []
        with self._changed:
            for job in (job for job in self._waiting if not job.done):
                if tokens > 0 and (slots > 0 or job.judged_apart):
                    admitted.append(job)
                    slots -= not job.judged_apart
                    tokens -= len(job.prompt)
                else:
                    left.append(job)
            self._waiting = left
        return admitted

    def _attempt(self, jobs: Sequence[Job], work: Callable[[Any], None], argument: Any) -> bool:
        """If `work` fails for several jobs, each starts again alone from where it had got to."""
        try:
            work(argument)
        except Exception as error:
            if len(jobs) == 1:
                fail(jobs[0], error)
            for job in jobs:
                job.alone = True
            self.submit(jobs, first=True)
            return False
        return True

    def _by_length(self, jobs: list[Job]) -> Iterator[list[Job]]:
        pads = takes(self._model, "attention_mask")
        budget = 2 * batch_tokens(self._model) if pads else 0
        for group in _shared(jobs):
            for rows in by_length({n: len(job.prompt) for n, job in enumerate(group)}, budget):
                yield [group[n] for n in rows]

    def _judge(self, jobs: list[Job]) -> None:
        guard, prompts = self._guarded.guard, [job.prompt for job in jobs]
        for rows, reading in read_batches(self._model, guard.blocks, prompts, guard.detector.begin):
            for row, finding in zip(rows, reading.findings(), strict=True):
                self._accept(jobs[row], self._guarded.judge.rule(prompts[row], finding))
        self.submit([job for job in jobs if not job.done], first=True)

    def _prefill(self, jobs: list[Job]) -> None:
        def decide(prompts: Sequence[Prompt], findings: Sequence[Finding]) -> list[bool]:
            for job, finding in zip(jobs, findings, strict=True):
                if job.verdict is None and (ruling := job.conversation.settle(finding)):
                    self._accept(job, ruling)
            return [job.done or job.verdict is None for job in jobs]

        def keep_logits(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            logits.append(scores.clone())
            return scores

        logits: list[torch.Tensor] = []
        prompts = [job.prompt for job in jobs]
        ids, mask = left_padded(prompts, self._model.device)
        inputs = {"input_ids": ids, "attention_mask": mask, "logits_processor": [keep_logits]}
        request = Request(self._model, _PREFILL | inputs)
        output = Call(self._guarded.guard, request, prompts, decide).run()
        if logits:
            cohort = Cohort(jobs, output.cache, mask)
            cohort.choose(logits[0])
            self._join(cohort)
        self.submit([job for job in jobs if job.verdict is None], first=True)  # turns were dropped

    def _join(self, cohort: Cohort) -> None:
        host = next((c for c in self._cohorts if c.jobs and c.can_merge(cohort)), None)
        if cohort.jobs and host:
            both = host.jobs + cohort.jobs
            if not self._attempt(both, host.merge, cohort):
                host.jobs = []
        elif cohort.jobs:
            self._cohorts.append(cohort)

    def _accept(self, job: Job, ruling: Ruling) -> None:
        self._guarded.report([ruling])
        self._observe(ruling.verdict)
        job.accept(ruling.verdict, self._guarded.guard.refusal)


def _shared(jobs: list[Job]) -> list[list[Job]]:
    groups = [[job for job in jobs if not job.alone], *([job] for job in jobs if job.alone)]
    return [group for group in groups if group]
