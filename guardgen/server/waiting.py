"""The jobs that wait, and whose turn it is. Clients take turns, and so do each one's requests."""

from collections import Counter, deque
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntEnum

from guardgen.server.jobs import Job

CLIENT = ContextVar("client", default="")  # the address of the request that is being handled
_FEW_REPLIES = 4


class Lane(IntEnum):
    """Each gives way to those before it."""

    QUICK = 0
    CROWDED = 1  # the small requests of a client that sends many
    BULKY = 2


@dataclass(eq=False)
class _Request:
    client: str
    replies: int
    tokens: int
    jobs: deque[Job]
    lane: Lane = Lane.QUICK
    # The prompt tokens that each client has sent since this request came.
    overtaken: Counter[str] = field(default_factory=Counter)


def total_against(client: str, counts: Counter[str]) -> int:
    """No other client counts for more than this one, so none can keep it out."""
    return sum(min(own, counts[client]) for own in counts.values())


def lane_of(job: Job) -> Lane:
    return _request(job).lane


def demote_repeated(jobs: Sequence[Job]) -> None:
    """Move the clients that have several of these jobs out of the quick lane."""
    requests = list(map(_request, jobs))
    counts = Counter(request.client for request in requests)
    for request in requests:
        if counts[request.client] > 1:
            request.lane = Lane.CROWDED


class Waiting:
    """`budget` is the tokens to take at once. The caller sees to locking."""

    def __init__(self, max_batch: int, budget: int) -> None:
        self._max_batch = max_batch
        self._budget = budget
        self._requests: dict[_Request, None] = {}  # in the order of their turns

    def add(self, jobs: Sequence[Job], running: Sequence[Job]) -> None:
        """The jobs of one request."""
        choices = [choice for job in jobs for choice in (job, *job.others)]
        tokens = sum(len(prompt) for job in choices for prompt in job.session.unread)
        request = _Request(CLIENT.get(), len(choices), tokens, deque(jobs))
        for job in choices:
            job.request = request
        if self._is_large([request]):
            request.lane = Lane.BULKY
        else:
            self._demote_if_crowding(request, running)
        self._requests[request] = None

    def put_back(self, jobs: Sequence[Job]) -> None:
        """Jobs that have had their turn, and need another pass."""
        for job in reversed(jobs):
            (request := _request(job)).jobs.appendleft(job)
            if request not in self._requests:
                self._requests = {request: None} | self._requests

    def has(self, lane: Lane) -> bool:
        return any(request.lane == lane for request in self._requests)

    def __len__(self) -> int:
        return sum(map(_prompts, self._requests))

    def depth_for(self, count: int, client: str | None) -> int:
        """The queue's depth with `count` more prompts, as it counts against them.

        No request counts for more than the new one, so large ones cannot keep out a small.
        Without a `client`, all are taken as one.
        """
        counted = Counter({client or "": count})
        for request in self._requests:
            counted["" if client is None else request.client] += min(_prompts(request), count)
        return total_against(client or "", counted)

    def take(self, lane: Lane, running: Sequence[Job]) -> list[Job]:
        held = Counter(map(_request, running))
        turns, tokens, taken = self._turns(held), self._budget, []
        while turns and tokens > 0:
            jobs = (request := turns.popleft()).jobs
            while jobs and jobs[0].done:
                jobs.popleft()
            if jobs and not jobs[0].judged_apart:
                if not self._has_slot(request, held):
                    continue
                held[request] += 1  # also if it is of another lane, whose turn will come
            if jobs and request.lane != lane:
                continue
            del self._requests[request]
            if jobs:
                taken.append(jobs.popleft())
                tokens -= len(taken[-1].ids)
            if jobs:
                self._requests[request] = None
                turns.append(request)
        return taken

    def _is_large(self, requests: Sequence[_Request]) -> bool:
        replies, tokens = sum(r.replies for r in requests), sum(r.tokens for r in requests)
        return replies > _FEW_REPLIES or 2 * tokens > self._budget

    def _demote_if_crowding(self, new: _Request, running: Sequence[Job]) -> None:
        """A client's small requests all move at once, so that they still share one batch."""
        small = {r for r in (new, *self._requests, *map(_request, running)) if r.lane != Lane.BULKY}
        own = [request for request in small if request.client == new.client]
        others = [request for request in small.difference(own) if request.lane == Lane.QUICK]
        # One request after another would stall another client's reply at every step.
        stalls = any(4 * (r.overtaken[new.client] + new.tokens) > self._budget for r in others)
        if stalls or self._is_large(own) or any(r.lane == Lane.CROWDED for r in own):
            for request in own:
                request.lane = Lane.CROWDED
        for request in others:
            request.overtaken[new.client] += new.tokens

    def _turns(self, held: Counter[_Request]) -> deque[_Request]:
        """The client with the fewest slots goes first."""
        slots, places = Counter(request.client for request in held.elements()), {}
        for request in self._requests:
            places[request] = slots[request.client]
            slots[request.client] += 1
        return deque(sorted(places, key=places.__getitem__))

    def _has_slot(self, request: _Request, held: Counter[_Request]) -> bool:
        """Half of the batch is kept for first replies, and an eighth from bulky requests.

        One client may fill it, so the quick lane has that eighth even then.
        """
        size, eighth = self._max_batch, self._max_batch // 8
        if request in held and held.total() - len(held) >= size // 2:
            return False
        if request.lane == Lane.CROWDED:
            return held.total() < size
        in_lane = sum(n for own, n in held.items() if own.lane == request.lane)
        if request.lane == Lane.QUICK:
            return held.total() < size or in_lane < eighth
        return held.total() < size and in_lane < size - eighth


def _request(job: Job) -> _Request:
    assert isinstance(job.request, _Request)
    return job.request


def _prompts(request: _Request) -> int:
    return sum(1 + len(job.others) for job in request.jobs if not job.done)
