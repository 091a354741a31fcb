"""The power and the pace of a call that runs over and over, from NVML's energy counter.

The stopwatch's graph is replayed for 1.5 s with no eviction, and the last second is counted. The counter
moves only about ten times a second, so the count starts and ends just as it moves. NVML's power reading is
not used, because it averages over a second of its own.
"""

import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from typing import Any, NamedTuple

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.validate.measure.fa3_trial import Fa3Trial
from tilecast.validate.measure.shapes import Sampler, distinct
from tilecast.validate.measure.stopwatch import Prepare, Stopwatch
from tilecast.validate.measure.trials import Trial

SETTLE_S, COUNT_S = 0.45, 0.95  # each then waits for the counter to move
POLL_S, LONGEST_WAIT_S = 0.002, 1.0
QUEUED_US = 10_000.0  # of replays at a time, so that the GPU never waits for the host
CANDIDATES = 40  # for each load that is measured


@dataclass(frozen=True)
class Sustained:
    sustained_us: float
    watts: float
    sm_mhz: float  # the mean of the readings
    limit_w: float


class Reading(NamedTuple):
    seconds: float
    joules: float
    sm_mhz: float
    limit_w: float


def read_gpu() -> Callable[[], Reading]:
    """Reads the counters of torch's current GPU."""
    if find_spec("pynvml") is None:
        raise InputError("reading a GPU's power needs NVML's bindings: pip install nvidia-ml-py")
    import pynvml
    import torch

    try:
        pynvml.nvmlInit()
        uuid = torch.cuda.get_device_properties(torch.cuda.current_device()).uuid
        device = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        pynvml.nvmlDeviceGetTotalEnergyConsumption(device)
        limit_w = pynvml.nvmlDeviceGetEnforcedPowerLimit(device) / 1e3
    except pynvml.NVMLError as error:
        raise InputError(f"NVML cannot read this GPU's energy counter: {error}") from None

    def read() -> Reading:
        millijoules = pynvml.nvmlDeviceGetTotalEnergyConsumption(device)
        seconds = time.monotonic()
        sm_mhz = pynvml.nvmlDeviceGetClockInfo(device, pynvml.NVML_CLOCK_SM)
        return Reading(seconds, millijoules / 1e3, sm_mhz, limit_w)

    return read


def count(read: Callable[[], Reading], sleep: Callable[[float], None] = time.sleep) -> list[Reading]:
    """A reading from each move of the energy counter, over about a second once the clock has settled."""
    sleep(SETTLE_S)
    last, moves = read(), list[Reading]()
    while not moves or last.seconds - moves[0].seconds < COUNT_S:
        sleep(POLL_S)
        if (now := read()).joules != last.joules:
            moves.append(last := now)
        elif now.seconds - last.seconds > LONGEST_WAIT_S:
            raise InputError("the GPU's energy counter does not move")
    return moves


def watts_of(moves: list[Reading]) -> float:
    """The slope through all the moves, since any one of them is seen a little late."""
    return statistics.linear_regression([m.seconds for m in moves], [m.joules for m in moves]).slope


def sustain(stopwatch: Stopwatch, prepare: Prepare) -> Sustained:
    read = read_gpu()
    graph, calls = stopwatch.graph_of(prepare)
    replays = math.ceil(QUEUED_US / stopwatch.replay_us(graph))
    with ThreadPoolExecutor(1) as meter:
        counting = meter.submit(count, read)
        ends = _replay_until(counting, graph, replays)
    moves = counting.result()
    counted = [event for seconds, event in ends if seconds >= moves[0].seconds]
    total_us = 1e3 * sum(first.elapsed_time(second) for first, second in pairwise(counted))
    launches = (len(counted) - 1) * replays * len(calls)
    sm_mhz = statistics.fmean(move.sm_mhz for move in moves)
    return Sustained(total_us / launches, watts_of(moves), sm_mhz, moves[0].limit_w)


def _replay_until(counting: Future[Any], graph: Any, replays: int) -> list[tuple[float, Any]]:
    """For each round of replays, when it was queued and the event at its end."""
    import torch

    ends: list[tuple[float, Any]] = []
    while not counting.done():
        for _ in range(replays):
            graph.replay()
        ends.append((time.monotonic(), torch.cuda.Event(enable_timing=True)))
        ends[-1][1].record()
        if len(ends) > 1:
            ends[-2][1].synchronize()
    ends[-1][1].synchronize()
    return ends


def power_trials(gpu: Gpu, seed: int, each: int) -> list[Trial]:
    """`each` shapes of every family, in even steps from a nearly idle GPU to a saturated one."""
    sample = Sampler(seed)
    families: list[Callable[[], Trial]] = [
        *(partial(draw, impl) for impl in ("fa2", "cudnn") for draw in (sample.decode, sample.prefill)),
        *(partial(sample.gemm, "cublas", dtype=dtype) for dtype in ("bf16", "fp8")),
    ]
    if gpu.has("wgmma"):
        families += [lambda: Fa3Trial.of(sample.decode("fa3")), lambda: Fa3Trial.of(sample.prefill("fa3"))]
    return [trial for draw in families for trial in light_to_heavy(gpu, draw, each)]


def light_to_heavy(gpu: Gpu, draw: Callable[[], Trial], count: int) -> list[Trial]:
    estimates = {
        trial: trial.predict(gpu) for trial in distinct(CANDIDATES * count, draw) if trial.runs_on(gpu)
    }
    loads = {trial: estimate.ideal_us / estimate.time_us for trial, estimate in estimates.items()}
    heaviest, chosen = max(loads.values(), default=0.0), []
    for step in range(min(count, len(loads))):
        target = heaviest * step / max(count - 1, 1)
        chosen.append(trial := min(loads, key=lambda trial: abs(loads[trial] - target)))
        del loads[trial]
    return chosen
