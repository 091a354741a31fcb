"""Measure a GPU's parts one at a time, with the probe kernels."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tilecast.hw_profiles import Gpu
from tilecast.validate.measure.stopwatch import Draw, Stopwatch, Tensor, capture
from tilecast.validate.measure.trace import empty_kernel

STREAM_BYTES = 2**29
PROBE_SECONDS = 1e-3  # at rated peaks
HEATING_SECONDS = SUSTAINED_SECONDS = 1.0
LINK_BYTES = 4096  # no two links of a chain share a cache line


@dataclass(frozen=True)
class Probed:
    """Bytes or FLOPs a second, and microseconds."""

    hbm_bandwidth: float
    l2_bandwidth: float
    sram_bandwidth: float
    tensor_rate: float
    sustained_rate: float
    hbm_latency_us: float
    l2_latency_us: float
    launch_us: float

    def constants(self, gpu: Gpu) -> dict[str, float]:
        """As a profile's [measured] table has them. Shared memory has no such constant."""
        return {
            "hbm_efficiency": self.hbm_bandwidth / gpu.hbm_bandwidth,
            "l2_efficiency": self.l2_bandwidth / gpu.l2_bandwidth,
            "tensor_efficiency": self.tensor_rate / gpu.tensor_rate,
            # The probe fetches nothing, so it draws less power than a real kernel and is only a ceiling.
            "sustained_efficiency": min(
                gpu.measured.sustained_efficiency, self.sustained_rate / gpu.tensor_rate
            ),
            "hbm_latency_us": self.hbm_latency_us,
            "l2_latency_us": self.l2_latency_us,
            "launch_us": self.launch_us - self.l2_latency_us,  # less the empty kernel's fetch of its code
        }


def probe(stopwatch: Stopwatch, gpu: Gpu) -> Probed:
    """`gpu`'s rated figures only size the work."""
    from tilecast.kernels import probes

    def rate(kernel: Callable[[Tensor, int], float], data: Callable[[Draw], Tensor], repeats: int) -> float:
        work = kernel(data(stopwatch.pool.draw), repeats)
        return 1e6 * work / stopwatch.time(lambda draw: partial(kernel, data(draw), repeats)).time_us

    def repeats(kernel: Callable[[Tensor, int], float], data: Callable[[Draw], Tensor], peak: float) -> int:
        return round(PROBE_SECONDS * peak / kernel(data(stopwatch.pool.draw), 1))

    def rows(count: int) -> Callable[[Draw], Tensor]:
        return lambda draw: draw(count, probes.ROW_BYTES // 2)

    def operands(draw: Draw) -> Tensor:
        return draw(*probes.OPERAND_SHAPE)

    # Whole waves of rows that fill no more than a third of L2, so that they stay there.
    waves = min(probes.BLOCKS_PER_SM, max(1, gpu.l2_capacity // (3 * gpu.sms * probes.ROW_BYTES)))
    l2, shared = (probes.read_global, rows(waves * gpu.sms)), (probes.read_shared, rows(1))
    steps = repeats(probes.multiply, operands, gpu.tensor_rate)
    return Probed(
        hbm_bandwidth=rate(probes.read_global, rows(STREAM_BYTES // probes.ROW_BYTES), 1),
        l2_bandwidth=rate(*l2, repeats(*l2, gpu.l2_bandwidth)),
        sram_bandwidth=rate(*shared, repeats(*shared, gpu.sram_bandwidth)),
        hbm_latency_us=1e6 / rate(probes.chase, lambda _: _chain(4096), 4096),
        l2_latency_us=1e6 / rate(probes.chase, lambda _: _chain(64), 16384),
        # Our own launches overlap on Hopper, and the libraries' that this constant stands for do not.
        launch_us=stopwatch.time(lambda _: empty_kernel).time_us,
        tensor_rate=rate(probes.multiply, operands, steps),
        sustained_rate=_sustained(stopwatch, partial(probes.multiply, operands(stopwatch.pool.draw), steps)),
    )


def _chain(links: int) -> Tensor:
    """One cycle through all the rows, in random order."""
    import torch

    order = torch.randperm(links, device="cuda")
    chain = torch.zeros(links, LINK_BYTES // 4, dtype=torch.int32, device="cuda")
    chain[order, 0] = order.roll(-1).int()
    return chain.view(torch.bfloat16)


def _sustained(stopwatch: Stopwatch, call: Callable[[], float], launches: int = 50) -> float:
    """Work a second, once the call has run for long enough that the power limit sets the clock."""
    work, graph = launches * call(), capture([call] * launches)
    start = time.monotonic()
    replays_us: list[float] = []
    while (elapsed := time.monotonic() - start) < HEATING_SECONDS + SUSTAINED_SECONDS or not replays_us:
        replay_us = stopwatch.replay_us(graph)
        replays_us += [replay_us] if elapsed > HEATING_SECONDS else []
    return 1e6 * work * len(replays_us) / sum(replays_us)
