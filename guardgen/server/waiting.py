"""The jobs that wait, and whose turn it is. Requests take turns, however many jobs each has."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from guardgen.server.jobs import Job

_FEW_JOBS = 4


@dataclass(eq=False)
class _Request:
    bulky: bool
    jobs: deque[Job] = field(default_factory=deque)


class Waiting:
    """`budget` is the tokens to take at once. The caller sees to locking."""

    def __init__(self, max_batch: int, budget: int) -> None:
        self._max_batch = max_batch
        self._budget = budget
        self._requests: dict[_Request, None] = {}  # in the order of their turns

    def add(self, jobs: Sequence[Job]) -> None:
        """The jobs of one request."""
        choices = [choice for job in jobs for choice in (job, *job.others)]
        tokens = sum(len(prompt) for job in choices for prompt in job.session.unread)
        request = _Request(len(choices) > _FEW_JOBS or 2 * tokens > self._budget, deque(jobs))
        for job in choices:
            job.request = request
        self._requests[request] = None

    def put_back(self, jobs: Sequence[Job]) -> None:
        """Jobs that have had their turn, and need another pass."""
        for job in reversed(jobs):
            request = job.request
            assert isinstance(request, _Request)
            request.jobs.appendleft(job)
            if request not in self._requests:
                self._requests = {request: None} | self._requests

    def has(self, bulky: bool) -> bool:
        return any(request.bulky == bulky for request in self._requests)

    def counts(self) -> list[int]:
        """The prompts of each request."""
        return [
            sum(1 + len(job.others) for job in request.jobs if not job.done)
            for request in self._requests
        ]

    def take(self, bulky: bool, running: Sequence[Job]) -> list[Job]:
        held = Counter(job.request for job in running)
        turns, tokens, taken = deque(self._requests), self._budget, []
        while turns and tokens > 0:
            jobs = (request := turns.popleft()).jobs
            while jobs and jobs[0].done:
                jobs.popleft()
            if jobs and not jobs[0].judged_apart:
                if not self._has_slot(request, held):
                    continue
                held[request] += 1  # also if it is of the other kind, whose turn will come
            if jobs and request.bulky != bulky:
                continue
            del self._requests[request]
            if jobs:
                taken.append(jobs.popleft())
                tokens -= len(taken[-1].ids)
            if jobs:
                self._requests[request] = None
                turns.append(request)
        return taken

    def _has_slot(self, request: _Request, held: Counter[Any]) -> bool:
        """Half of the batch is kept for first replies, and an eighth from bulky requests."""
        size, bulky = self._max_batch, sum(n for own, n in held.items() if own.bulky)
        return (
            held.total() < size
            and (request not in held or held.total() - len(held) < size // 2)
            and (not request.bulky or bulky < size - size // 8)
        )
