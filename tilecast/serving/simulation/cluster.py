"""The run itself: clients, a balancer, each worker's front end, and the cache's transfer between workers."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from itertools import count
from operator import attrgetter
from random import Random
from typing import Any

from tilecast.errors import InputError
from tilecast.model.llm.transfer import transfer_us
from tilecast.serving.simulation.batch import Served
from tilecast.serving.simulation.log import Log
from tilecast.serving.simulation.plan import Plan
from tilecast.serving.simulation.replica import Replica
from tilecast.serving.simulation.result import Simulation
from tilecast.serving.simulation.traffic import Traffic
from tilecast.serving.simulation.worker import Worker

MAX_CHUNKS = 2_000_000  # each is a step of its own
# It hears how many requests have ended, and of how many.
PROGRESS: ContextVar[Callable[[int, int], None] | None] = ContextVar("progress", default=None)


def run(plan: Plan, traffic: Traffic) -> Simulation:
    return Cluster(plan, traffic).run()


class Cluster:
    def __init__(self, plan: Plan, traffic: Traffic, replica: type[Replica] = Replica) -> None:
        self._plan, self._traffic, self._log = plan, traffic, Log()
        decoder = replica(plan, plan.deployment, traffic.longest)
        if (chunks := sum(one.input_len for one in traffic.requests) // decoder.chunk_size) > MAX_CHUNKS:
            raise InputError(f"the prompts make {chunks:,} chunks, over {MAX_CHUNKS:,}; raise `chunk_size`")
        self._decoders = self._entries = [Worker(decoder, self._log) for _ in range(plan.replicas)]
        self._log.capacity = plan.replicas * decoder.capacity
        if plan.prefill_replicas:
            longest = max(one.input_len for one in traffic.requests)
            prefiller = replica(plan, plan.prefill or plan.deployment, longest, prefills_only=True)
            self._entries = [Worker(prefiller, self._log) for _ in range(plan.prefill_replicas)]
            self._log.capacity += plan.prefill_replicas * prefiller.capacity
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order, self._random = count(), Random(traffic.seed)
        self._served: list[Served] = []
        self._ended, self._progress = 0, PROGRESS.get()
        self._wakes: dict[Worker, float] = {}
        self._unread: dict[Worker, list[Served]] = {}  # of each front end that is at work
        self._links_s: dict[Worker, float] = defaultdict(float)  # when each worker's links are next free

    def run(self) -> Simulation:
        for _ in range(min(self._traffic.concurrency or 1, len(self._traffic.requests))):
            self._at(0.0, self._arrive)
        while self._events:
            time_s, _, action, arguments = heapq.heappop(self._events)
            action(time_s, *arguments)
        log = self._log
        gaps = tuple(sorted(log.gaps.items()))
        return Simulation(
            self._plan, self._traffic, tuple(self._served), gaps, tuple(log.samples), log.joules
        )

    def _at(self, time_s: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (time_s, next(self._order), action, arguments))

    def _arrive(self, time_s: float) -> None:
        requests, number = self._traffic.requests, len(self._served)
        if number == len(requests):
            return
        request = requests[number]
        one = Served(number, request, time_s, self._steps(request.output_len - 1), request.input_len)
        self._served.append(one)
        worker = _least_loaded(self._entries, one)
        if worker not in self._unread:
            self._at(time_s, self._read, worker, [])
        self._unread.setdefault(worker, []).append(one)
        if not self._traffic.concurrency and number + 1 < len(requests):
            self._at(requests[number + 1].arrival_s - requests[0].arrival_s, self._arrive)

    def _steps(self, tokens: int) -> int:
        """Each gives one token, and as many drafts as are accepted before the first that is not."""
        draft_len, acceptance = self._plan.draft_len, self._plan.acceptance
        if not draft_len or acceptance in (0, 1):
            return math.ceil(tokens / (1 + draft_len * acceptance))
        steps = 0
        while tokens > 0:
            tokens -= 1 + min(draft_len, int(math.log(1 - self._random.random(), acceptance)))
            steps += 1
        return steps

    def _read(self, time_s: float, worker: Worker, done: list[Served]) -> None:
        """A front end is one event loop. It interleaves the requests that it has, so they finish together."""
        if done:
            self._at(time_s + worker.transit_s, self._receive, worker, done)
        if unread := self._unread.pop(worker):
            self._unread[worker] = []
            self._at(worker.front.read(len(unread), time_s), self._read, worker, unread)

    def _receive(self, time_s: float, worker: Worker, requests: list[Served]) -> None:
        for one in requests:
            worker.receive(one, time_s)
        self._wake(worker)

    def _wake(self, worker: Worker) -> None:
        if not worker.asleep and self._wakes.get(worker) != worker.wake_s:
            self._wakes[worker] = worker.wake_s
            self._at(worker.wake_s, self._turn, worker)

    def _turn(self, time_s: float, worker: Worker) -> None:
        if self._wakes.get(worker) != time_s:  # an arrival cut its run of like steps short
            return
        del self._wakes[worker]
        for one in worker.turn():
            self._at(one.last_s, self._transfer if worker.replica.prefills_only else self._end, worker, one)
        self._wake(worker)

    def _transfer(self, time_s: float, source: Worker, one: Served) -> None:
        """Every GPU moves its own share of the cache over its own link, one request after another."""
        source.load -= 1
        target = _least_loaded(self._decoders, one)
        link_s = (
            transfer_us(source.replica.deployment, target.replica.deployment, one.request.input_len) / 1e6
        )
        for worker in source, target:
            self._links_s[worker] = max(time_s, self._links_s[worker]) + link_s
        end_s = max(self._links_s[source], self._links_s[target])
        one.transfer_s = end_s - time_s
        self._at(end_s + target.replica.host.front_us(0) / 1e6, self._receive, target, [one])

    def _end(self, time_s: float, worker: Worker, one: Served) -> None:
        worker.load -= 1
        self._ended += 1
        if self._progress:
            self._progress(self._ended, len(self._traffic.requests))
        if self._traffic.concurrency:
            self._arrive(time_s)


def _least_loaded(workers: list[Worker], one: Served) -> Worker:
    """The one with the fewest requests in flight. It does not look at their prefix caches."""
    worker = min(workers, key=attrgetter("load"))
    worker.load += 1
    one.replica = workers.index(worker)
    return worker
