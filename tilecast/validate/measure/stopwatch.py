"""Time GPU work by the one method that every recorded run and benchmark uses.

Between 2 and 60 launches are captured in one CUDA graph, each on its own slice of a pool of normal
random numbers. One untimed replay comes first, L2 is evicted before each replay, and the time is the
median of five replays over the launch count: a cold L2, the gap between kernels included, host
overhead excluded. Finish all timing before torch's profiler is first used: it slows later graphs.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

Tensor: TypeAlias = Any  # torch is optional, so its types are not named
Call: TypeAlias = Callable[[], Any]

FEWEST_LAUNCHES, MOST_LAUNCHES = 2, 60
REPLAYS = 5
REPLAY_US = 8000.0  # six replays then end at about the time when the power limit starts to lower the clock
POOL_BYTES = 8 * 2**30
EVICTION_BYTES = 256 * 2**20  # twice the largest L2
ALIGNMENT_BYTES = 512  # as torch's allocator aligns, so that libraries pick their usual kernels
TORCH_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp8": "float8_e4m3fn"}


def torch_dtype(dtype: str) -> Any:
    import torch

    if dtype == "fp8" and torch.version.hip:  # CDNA3 has a format of its own
        return torch.float8_e4m3fnuz
    return getattr(torch, TORCH_DTYPES[dtype])


class Draw(Protocol):
    """Gives a fresh contiguous tensor of normal random numbers."""

    def __call__(self, *shape: int, dtype: str = "bf16") -> Tensor: ...


Prepare: TypeAlias = Callable[[Draw], Call]
"""Draws one launch's inputs and returns the call that runs on them."""


@dataclass(frozen=True)
class Timing:
    """The median time of one launch, and the range of the replays as a share of it."""

    time_us: float
    spread_pct: float

    @classmethod
    def of(cls, replays_us: Sequence[float], launches: int) -> "Timing":
        median = statistics.median(replays_us)
        return cls(median / launches, 100 * (max(replays_us) - min(replays_us)) / median)


def launch_count(launch_us: float, input_bytes: int, pool_bytes: int) -> int:
    """As many launches as fit in one short replay and in the pool."""
    fitting = min(REPLAY_US / launch_us, pool_bytes / max(input_bytes, 1))
    return max(FEWEST_LAUNCHES, min(MOST_LAUNCHES, int(fitting)))


class Pool:
    """Normal random numbers on a device, handed out in slices that never overlap until `rewind`."""

    def __init__(self, size_bytes: int, device: str = "cuda") -> None:
        self.size_bytes = size_bytes
        self.drawn_bytes = 0
        self._device = device
        self._numbers: dict[str, Tensor] = {}
        self._unused: dict[str, Tensor] = {}

    def rewind(self) -> None:
        self._unused = dict(self._numbers)
        self.drawn_bytes = 0

    def draw(self, *shape: int, dtype: str = "bf16") -> Tensor:
        count = math.prod(shape)
        if dtype not in self._unused or len(self._unused[dtype]) < count:
            self._refill(dtype, count)
        unused = self._unused[dtype]
        step = ALIGNMENT_BYTES // unused.itemsize
        self._unused[dtype] = unused[math.ceil(count / step) * step :]
        self.drawn_bytes += count * unused.itemsize
        return unused[:count].view(shape)

    def _refill(self, dtype: str, count: int) -> None:
        import torch

        kind = torch_dtype(dtype)
        count = max(count, self.size_bytes // kind.itemsize)
        numbers = torch.empty(count, dtype=kind, device=self._device)
        for part in numbers.split(2**27):  # torch has no randn in fp8, and a whole copy might not fit
            part.copy_(torch.randn(len(part), dtype=torch.float16, device=self._device))
        self._numbers[dtype] = self._unused[dtype] = numbers


class Stopwatch:
    """Times calls on torch's current GPU. Make one and keep it: it holds the pool.

    >>> def prepare(draw):
    ...     x, weight = draw(8, 4096), draw(4096, 4096)
    ...     return lambda: x @ weight.T
    >>> Stopwatch().time(prepare).time_us
    """

    def __init__(self, pool_bytes: int = POOL_BYTES, eviction_bytes: int = EVICTION_BYTES) -> None:
        import torch

        free_bytes, _ = torch.cuda.mem_get_info()
        self.pool = Pool(min(pool_bytes, free_bytes // 8))
        self._evictor = torch.empty(eviction_bytes // 4, dtype=torch.float32, device="cuda")
        self._rested_at = 0.0

    def time(self, prepare: Prepare) -> Timing:
        """The time of one launch of the call that `prepare` returns."""
        graph, calls = self.graph_of(prepare)
        # The GPU idles for as long as it last worked, so that one case's heat does not slow the next.
        time.sleep(max(0.0, self._rested_at - time.monotonic()))
        replays_us = [self.replay_us(graph) for _ in range(1 + REPLAYS)]
        self._rested_at = time.monotonic() + sum(replays_us) / 1e6
        return Timing.of(replays_us[1:], len(calls))

    def graph_of(self, prepare: Prepare) -> tuple[Any, list[Call]]:
        """A graph of launches, and their calls, which keep its inputs alive."""
        self.pool.rewind()
        first = prepare(self.pool.draw)
        first()  # compiles, plans and loads, none of which can be captured
        launch_us = self.replay_us(capture([first]))
        launches = launch_count(launch_us, self.pool.drawn_bytes, self.pool.size_bytes)
        calls = [first, *(prepare(self.pool.draw) for _ in range(launches - 1))]
        return capture(calls), calls

    def replay_us(self, graph: Any) -> float:
        """One replay of a graph, from a cold L2."""
        import torch

        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._evict()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return 1e3 * float(start.elapsed_time(end))

    def _evict(self) -> None:
        self._evictor.zero_()


def capture(calls: Sequence[Call]) -> Any:
    """One CUDA graph that makes the calls in order."""
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph
