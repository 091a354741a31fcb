"""Deal a launch's blocks to the SMs in order, each to the first slot that comes free."""

from collections.abc import Callable
from math import gcd
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Launch
from tilecast.model.timing.block import BlockTime

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

MAX_BLOCKS = 2_000_000
JITTER = 0.01  # real blocks of one length differ a little, which is what lets them drift apart in a cache


class Timeline(NamedTuple):
    """For each block, in launch order."""

    sm: Ints
    start_us: Floats
    end_us: Floats
    steps: Floats


def compiled(function: Callable[..., Any]) -> Any:
    try:
        return njit(cache=True)(function)
    except RuntimeError:  # numba has nowhere to write, as in a read-only install with no home folder
        return njit(function)


def dispatch(launch: Launch, gpu: Gpu, block: BlockTime, residents: int) -> Timeline:
    if launch.block_count > MAX_BLOCKS:
        raise InputError(
            f"{launch.block_count:,} blocks are too many to simulate; the limit is {MAX_BLOCKS:,}"
        )
    steps, masked_steps = _in_launch_order(launch)
    jitter = np.random.default_rng(0).normal(1, JITTER, steps.size)
    kinds, kind_of = np.unique(np.stack([steps, masked_steps], axis=1), axis=0, return_inverse=True)
    kind_of = kind_of.ravel()
    counts = range(1, residents + 1)
    durations_us = np.maximum(
        1e-3, [[block.duration_us(own, masked, n) for n in counts] for own, masked in kinds]
    )

    # AMD deals blocks to its chiplets in advance, and each chiplet works through its own.
    queues = min(gpu.l2_partitions, gpu.sms) if gpu.has("private_l2") else 1
    order = np.arange(steps.size)
    swizzled = any(operand.sharing.swizzled for operand in launch.operands)
    queue_of = order * queues // steps.size if swizzled else order % queues
    timeline = Timeline(np.zeros_like(order), np.zeros_like(steps), np.zeros_like(steps), steps)
    for queue in range(queues):
        mine, sms = queue_of == queue, len(range(queue, gpu.sms, queues))
        sm, timeline.start_us[mine], timeline.end_us[mine] = _run(
            durations_us, kind_of[mine], jitter[mine], sms
        )
        timeline.sm[mine] = sm * queues + queue
    return timeline


def _in_launch_order(launch: Launch) -> tuple[Floats, Floats]:
    repeats = gcd(*(run.copies for run in launch.blocks))
    steps = [
        np.tile(np.linspace(run.first_steps, run.last_steps, run.length), run.copies // repeats)
        for run in launch.blocks
    ]
    masked = [
        np.full(part.size, run.masked_steps, float) for part, run in zip(steps, launch.blocks, strict=True)
    ]
    all_steps, all_masked = np.tile(np.concatenate(steps), repeats), np.tile(np.concatenate(masked), repeats)
    order = np.argsort(-all_steps, kind="stable") if launch.longest_first else slice(None)
    return all_steps[order], all_masked[order]


@compiled
def _run(durations_us: Floats, kind_of: Ints, jitter: Floats, sms: int) -> tuple[Ints, Floats, Floats]:
    """`durations_us[kind, n - 1]` is a block's time if n blocks shared its SM throughout."""
    count, residents = kind_of.size, durations_us.shape[1]
    sm_of, start_us, end_us = np.zeros(count, np.int64), np.zeros(count), np.zeros(count)
    left = jitter.copy()  # of each block's work
    held, holding = np.zeros((sms, residents), np.int64), np.zeros(sms, np.int64)
    clock_us, next_end_us, next_slot = np.zeros(sms), np.full(sms, np.inf), np.zeros(sms, np.int64)

    def look_ahead(sm: int) -> None:
        next_end_us[sm] = np.inf
        for slot in range(holding[sm]):
            block = held[sm, slot]
            ends_us = clock_us[sm] + left[block] * durations_us[kind_of[block], holding[sm] - 1]
            if ends_us < next_end_us[sm]:
                next_end_us[sm], next_slot[sm] = ends_us, slot

    started = min(count, sms * residents)
    for block in range(started):
        sm = block % sms
        sm_of[block], held[sm, holding[sm]] = sm, block
        holding[sm] += 1
    for sm in range(sms):
        look_ahead(sm)

    for _ in range(count):
        sm = int(np.argmin(next_end_us))
        now_us, slot = next_end_us[sm], next_slot[sm]
        for block in held[sm, : holding[sm]]:
            left[block] -= (now_us - clock_us[sm]) / durations_us[kind_of[block], holding[sm] - 1]
        clock_us[sm] = end_us[held[sm, slot]] = now_us
        if started < count:
            held[sm, slot], sm_of[started], start_us[started] = started, sm, now_us
            started += 1
        else:
            holding[sm] -= 1
            held[sm, slot] = held[sm, holding[sm]]
        look_ahead(sm)
    return sm_of, start_us, end_us
