"""What the workers record as they go, in memory that does not grow with the steps."""

from collections import defaultdict
from typing import NamedTuple

from tilecast.serving.simulation.pages import Pages

MAX_SAMPLES = 4000


class Sample(NamedTuple):
    """The whole fleet at one time."""

    time_s: float
    running: int
    waiting: int
    cache_share: float


class Log:
    def __init__(self) -> None:
        self.gaps: dict[int, int] = defaultdict(int)  # how many ITLs had each length, in microseconds
        self.joules = 0.0  # beyond the idle power
        self.samples: list[Sample] = []
        self.capacity = 0.0  # of all the workers' caches
        self._states: dict[object, tuple[int, int, float]] = {}
        self._running, self._waiting, self._held = 0, 0, 0.0
        self._every_s = 1e-3

    def gap(self, time_s: float, count: int) -> None:
        if count:
            self.gaps[round(1e6 * time_s)] += count

    def sample(self, worker: object, time_s: float, running: int, waiting: int, pages: Pages) -> None:
        was_running, was_waiting, was_held = self._states.get(worker, (0, 0, 0.0))
        self._states[worker] = running, waiting, pages.held
        self._running += running - was_running
        self._waiting += waiting - was_waiting
        self._held += pages.held - was_held
        if not self.samples or time_s >= self.samples[-1].time_s + self._every_s * bool(self._running):
            self.samples.append(Sample(time_s, self._running, self._waiting, self._held / self.capacity))
            if len(self.samples) > MAX_SAMPLES:
                self.samples, self._every_s = self.samples[::2], 2 * time_s / MAX_SAMPLES
