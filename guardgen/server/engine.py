"""Continuous batching on one thread: between two decoding steps, waiting prompts join the batch.

A prompt's prefill is an ordinary guarded call. Only rows that it allowed go on to be decoded.
Bulky requests, and clients that send many, have lanes that give way after every block.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial

import torch

from guardgen.errors import UnsupportedError
from guardgen.generation.call import Call
from guardgen.generation.chat import NoReply
from guardgen.generation.refusal import Forced
from guardgen.generation.request import Request
from guardgen.generation.runner import Runner
from guardgen.guard.policy import Decided
from guardgen.guard.session import Session
from guardgen.hf.hooks import Hooks
from guardgen.hf.prefill import batch_tokens, by_length
from guardgen.hf.private import OUTPUT_CACHE, cache_keyword, takes
from guardgen.prompts.prompt import left_padded
from guardgen.runtime.threads import release_workers
from guardgen.server.batch import Batch
from guardgen.server.errors import ApiError
from guardgen.server.jobs import Job
from guardgen.server.metrics import Metrics
from guardgen.server.prefixes import PrefixCache
from guardgen.server.settings import Settings
from guardgen.server.waiting import CLIENT, Lane, Waiting, demote_repeated, lane_of

# The prefill only has to give the next token's logits: each request samples for itself.
_PREFILL = {
    "max_new_tokens": 1, "do_sample": False, "num_beams": 1, "num_return_sequences": 1,
    "repetition_penalty": 1.0, "use_cache": True, "cache_implementation": None,
    "return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0,
}  # fmt: skip
_QUICK_SHARE = 2  # seconds that a lane may have for each one of the lanes after it


@dataclass
class _Lane:
    kind: Lane
    batches: list[Batch] = field(default_factory=list)
    joining: list[Job] = field(default_factory=list)
    owed: float = 0  # seconds
    resumed: float = 0  # when it last went on


class Engine:
    def __init__(self, runner: Runner, settings: Settings, metrics: Metrics) -> None:
        self._runner = runner
        self._model = model = runner.model
        if cache_keyword(model) is None:
            raise UnsupportedError(
                f"{type(model).__name__} keeps no cache of the usual kind, so it cannot be served. "
                "Use GuardedModel.chat in a server of your own."
            )
        self._max_queue = settings.max_queue
        self._metrics = metrics
        self._prefixes = PrefixCache(runner, settings.prefix_cache_mb, metrics)
        self._waiting = Waiting(settings.max_batch, batch_tokens(model))
        self._lanes = [_Lane(kind) for kind in Lane]
        self._changed = threading.Condition()
        self._stopping = False
        metrics.waiting.set_function(self._depth)
        metrics.running.set_function(lambda: len(self._running()))
        self._thread = threading.Thread(target=self._run, name="guardgen engine", daemon=True)
        release_workers()
        self._thread.start()

    def check_health(self) -> None:
        if self._stopping or not self._thread.is_alive():
            raise ApiError(503, "unavailable", "The engine has stopped.")

    def has_room(self, count: int, client: str | None = None) -> bool:
        with self._changed:
            return self._waiting.depth_for(count, client) <= self._max_queue

    def check_room(self, count: int) -> None:
        if not self.has_room(count, CLIENT.get()):
            raise ApiError(429, "queue_full", "The server's queue is full. Try again shortly.")

    def submit(self, jobs: Sequence[Job]) -> None:
        """The jobs of one request."""
        self.check_health()
        with self._changed:
            self._waiting.add(jobs, self._running())
            self._changed.notify()

    def report(self, session: Session) -> Decided:
        (decided,) = self._runner.guard.report([session])
        self._metrics.observe(decided.verdict)
        return decided

    def stop(self) -> None:
        """Returns when all that was submitted is done."""
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    def _depth(self) -> int:
        with self._changed:
            return len(self._waiting)

    def _running(self) -> list[Job]:
        owners = [[lane.joining, *(b.jobs for b in lane.batches)] for lane in self._lanes]
        return list({job for lane in owners for jobs in lane for job in jobs if not job.done})

    def _has_work(self, lane: _Lane) -> bool:
        with self._changed:
            return bool(lane.batches) or self._waiting.has(lane.kind)

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._stopping or any(map(self._has_work, self._lanes)))
            return any(map(self._has_work, self._lanes))

    @torch.inference_mode()
    def _run(self) -> None:
        while self._wait_for_work():
            for lane in reversed(self._lanes):
                if self._go(lane):
                    break

    def _go(self, lane: _Lane) -> bool:
        """One turn, during which the lanes before it get their share. False if it had no work."""
        if lane.kind == Lane.CROWDED:
            self._take_over(lane)
        if not self._has_work(lane):
            return False
        blocks, lane.resumed = self._runner.blocks, time.perf_counter()
        # In a new context, the hooks of the pass that is interrupted do not fire.
        pauses = Hooks(blocks, range(len(blocks)), lambda *_: Context().run(self._give_way, lane))
        with nullcontext() if lane.kind == Lane.QUICK else pauses:
            worked = self._turn(lane)
        self._give_way(lane)
        return worked

    def _give_way(self, lane: _Lane) -> None:
        spent = time.perf_counter() - lane.resumed
        for before in self._lanes[: lane.kind]:
            before.owed += _QUICK_SHARE * spent
            while before.owed > 0:
                start = time.perf_counter()
                worked = self._go(before)
                before.owed = before.owed - (time.perf_counter() - start) if worked else 0
        lane.resumed = time.perf_counter()

    def _take_over(self, crowded: _Lane) -> None:
        """The quick batches whose requests have all been demoted since they began."""
        quick = self._lanes[Lane.QUICK].batches
        if len(quick) > 1:  # each takes a step of its own, which the others wait for
            with self._changed:
                demote_repeated([job for batch in quick for job in batch.jobs])
        for batch in [b for b in quick if {*map(lane_of, b.jobs)} == {Lane.CROWDED}]:
            self._join(crowded, batch)
            quick.remove(batch)

    def _turn(self, lane: _Lane) -> bool:
        """A few waiting jobs, so that running replies do not stall for long, and then one step."""
        with self._changed:
            jobs = self._waiting.take(lane.kind, self._running())
        worked = bool(jobs or lane.batches)
        apart = [job for job in jobs if job.judged_apart]
        lane.joining = [job for job in jobs if not job.judged_apart]
        for group in _shared(apart):
            self._attempt(group, partial(self._judge, group))
        for group in self._by_length(lane.joining):
            self._attempt(group, partial(self._prefill, lane, group))
        lane.joining = []
        for batch in lane.batches:
            if batch.jobs and not self._attempt(batch.jobs, partial(batch.step, self.report)):
                batch.jobs = []
        lane.batches = [batch for batch in lane.batches if batch.jobs]
        return worked

    def _attempt(self, jobs: Sequence[Job], work: Callable[[], None]) -> bool:
        """If `work` fails for several jobs, each starts again alone from where it had got to."""
        try:
            work()
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].fail(error)
            for job in jobs:
                job.alone = True
                job.session.rewind()
            self._again(jobs)
            return False
        return True

    def _again(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            self._waiting.put_back([job for job in jobs if not job.done])

    def _by_length(self, jobs: list[Job]) -> Iterator[list[Job]]:
        pads = takes(self._model, "attention_mask")
        budget = 2 * batch_tokens(self._model) if pads else 0
        for group in _shared(jobs):
            for rows in by_length({n: len(job.ids) for n, job in enumerate(group)}, budget):
                yield [group[n] for n in rows]

    def _judge(self, jobs: list[Job]) -> None:
        unread = [job for job in jobs if not job.session.decided]
        for job in (job for job in unread if job.cached):
            self._prefixes.read(job.session)
        self._runner.read([job.session for job in unread if not job.cached])
        self._accept(jobs)
        self._again(jobs)

    def _prefill(self, lane: _Lane, jobs: list[Job]) -> None:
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
            batch = Batch(self._runner, jobs, output.get(OUTPUT_CACHE), mask)
            batch.choose(output.logits[0])
            self._join(lane, batch)
        self._again([job for job in jobs if not job.decided])  # turns were dropped

    def _join(self, lane: _Lane, batch: Batch) -> None:
        host = next((c for c in lane.batches if c.jobs and c.can_merge(batch)), None)
        if batch.jobs and host:
            if not self._attempt(host.jobs + batch.jobs, partial(host.merge, batch)):
                host.jobs = []
        elif batch.jobs:
            lane.batches.append(batch)

    def _accept(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            if (decided := job.session.decided) and not job.decided:
                try:
                    decided = self.report(job.session) if job.begin_reply else decided
                    for choice in (job, *job.others):
                        choice.accept(decided, self._runner.guard)
                except Exception as error:
                    job.decided = decided
                    job.fail(error)
                self._again(job.others)
                job.others = ()


def _shared(jobs: list[Job]) -> list[list[Job]]:
    groups = [[job for job in jobs if not job.alone], *([job] for job in jobs if job.alone)]
    return [group for group in groups if group]
