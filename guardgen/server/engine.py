"""Continuous batching on one thread: between two decoding steps, waiting prompts join the batch.

A prompt's prefill is an ordinary guarded call. Only rows that it allowed go on to be decoded.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from guardgen.errors import UnsupportedError
from guardgen.generation.call import Call
from guardgen.generation.chat import NoReply
from guardgen.generation.refusal import Forced
from guardgen.generation.request import Request
from guardgen.generation.runner import Runner
from guardgen.hf.prefill import batch_tokens, by_length
from guardgen.hf.private import OUTPUT_CACHE, cache_keyword, takes
from guardgen.prompts.prompt import left_padded
from guardgen.runtime.threads import release_workers
from guardgen.server.batch import Batch, fail
from guardgen.server.jobs import Job
from guardgen.verdict import Verdict

# The prefill only has to give the next token's logits: each request samples for itself.
_PREFILL = {
    "max_new_tokens": 1, "do_sample": False, "num_beams": 1, "num_return_sequences": 1,
    "repetition_penalty": 1.0, "use_cache": True, "cache_implementation": None,
    "return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0,
}  # fmt: skip


class Engine:
    def __init__(self, runner: Runner, max_batch: int, observe: Callable[[Verdict], None]) -> None:
        self._runner = runner
        self._model = model = runner.model
        if cache_keyword(model) is None:
            raise UnsupportedError(
                f"{type(model).__name__} keeps no cache of the usual kind, so it cannot be served. "
                "Use GuardedModel.chat in a server of your own."
            )
        self._max_batch = max_batch
        self._observe = observe
        self._waiting: list[Job] = []
        self._batches: list[Batch] = []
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
        return sum(1 + len(job.others) for job in self._waiting if not job.done)

    @property
    def running(self) -> int:
        return sum(len(batch.jobs) for batch in self._batches)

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
            for batch in self._batches:
                if batch.jobs and not self._attempt(batch.jobs, batch.step, self._model):
                    batch.jobs = []
            self._batches = [batch for batch in self._batches if batch.jobs]

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._batches or self._stopping)
            return bool(self._waiting or self._batches)

    def _admit(self) -> list[Job]:
        """The oldest jobs, but few enough that running replies do not stall for long."""
        slots, tokens = self._max_batch - self.running, batch_tokens(self._model)
        admitted, left = [], []
        with self._changed:
            for job in (job for job in self._waiting if not job.done):
                if tokens > 0 and (slots > 0 or job.judged_apart):
                    admitted.append(job)
                    slots -= not job.judged_apart
                    tokens -= len(job.ids)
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
                job.session.rewind()
            self.submit(jobs, first=True)
            return False
        return True

    def _by_length(self, jobs: list[Job]) -> Iterator[list[Job]]:
        pads = takes(self._model, "attention_mask")
        budget = 2 * batch_tokens(self._model) if pads else 0
        for group in _shared(jobs):
            for rows in by_length({n: len(job.ids) for n, job in enumerate(group)}, budget):
                yield [group[n] for n in rows]

    def _judge(self, jobs: list[Job]) -> None:
        self._runner.read([job.session for job in jobs if not job.session.decided])
        self._accept(jobs)
        self.submit([job for job in jobs if not job.done], first=True)

    def _prefill(self, jobs: list[Job]) -> None:
        def decide() -> Forced:
            self._accept(jobs)
            going = [job.reply is not None and not job.done for job in jobs]
            if not any(going):
                raise NoReply
            return [None if goes else [0] for goes in going]

        ids, mask = left_padded([job.ids for job in jobs], self._model.device)
        request = Request(self._model, _PREFILL | {"input_ids": ids, "attention_mask": mask})
        sessions = [None if job.session.decided else job.session for job in jobs]
        with suppress(NoReply):
            output = Call(self._runner, request, sessions, decide).run()
            batch = Batch(jobs, output.get(OUTPUT_CACHE), mask)
            batch.choose(output.logits[0])
            self._join(batch)
        self.submit([job for job in jobs if not job.decided], first=True)  # turns were dropped

    def _join(self, batch: Batch) -> None:
        host = next((c for c in self._batches if c.jobs and c.can_merge(batch)), None)
        if batch.jobs and host:
            both = host.jobs + batch.jobs
            if not self._attempt(both, host.merge, batch):
                host.jobs = []
        elif batch.jobs:
            self._batches.append(batch)

    def _accept(self, jobs: Sequence[Job]) -> None:
        guard = self._runner.guard
        for job in (job for job in jobs if job.session.decided and not job.decided):
            (decided,) = guard.report([job.session])
            self._observe(decided.verdict)
            for choice in (job, *job.others):
                choice.accept(decided, guard.chat_format.tokens)
            self.submit(job.others, first=True)
            job.others = ()


def _shared(jobs: list[Job]) -> list[list[Job]]:
    groups = [[job for job in jobs if not job.alone], *([job] for job in jobs if job.alone)]
    return [group for group in groups if group]
