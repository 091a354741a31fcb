"""Ask torch's profiler which kernels a call launches. Use it only after all timing: it slows graphs."""

import json
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilecast.validate.measure.stopwatch import Call, Pool, Prepare

MARKER = "spin_kernel"  # the name of `empty_kernel`
NAME_LENGTH = 110

Event = Mapping[str, Any]


@dataclass(frozen=True)
class Launched:
    """How many kernels one call launched, and the longest-running of them."""

    n_kernels: int
    grid: str
    threads: int
    regs: int
    smem_bytes: int
    kernel: str


def trace(prepares: Sequence[Prepare], pool: Pool) -> list[Launched]:
    """What each call launches; empty if the profiler missed some."""
    import torch

    warnings.filterwarnings("ignore", ".*Profiler clears events")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for prepare in prepares:
            pool.rewind()
            mark(prepare(pool.draw))
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        return read_trace(json.loads(path.read_bytes())["traceEvents"], len(prepares))


def mark(call: Call) -> None:
    """Make the call between two marker kernels, by which a profiler's list is later cut into calls."""
    empty_kernel()
    call()
    empty_kernel()


def empty_kernel() -> None:
    import torch

    torch.cuda._sleep(1)  # one cycle


def between_markers(kernels: Iterable[Event], name_key: str, calls: int) -> list[list[Event]]:
    """Each call's kernels. Empty if any were dropped, since then none can be matched to its call."""
    stretches: list[list[Event]] = [[]]
    for kernel in kernels:
        if MARKER in kernel[name_key]:
            stretches.append([])
        else:
            stretches[-1].append(kernel)
    return stretches[1::2] if len(stretches) == 2 * calls + 1 and all(stretches[1::2]) else []


def read_trace(events: Iterable[Event], calls: int) -> list[Launched]:
    kernels = sorted(
        (event for event in events if event.get("cat") == "kernel"), key=lambda event: event["ts"]
    )
    return [_describe(launched) for launched in between_markers(kernels, "name", calls)]


def _describe(kernels: Sequence[Event]) -> Launched:
    longest = max(kernels, key=lambda kernel: kernel["dur"])
    launch = longest["args"]
    x, y, z = launch["block"]
    return Launched(
        n_kernels=len(kernels),
        grid="x".join(map(str, launch["grid"])),
        threads=x * y * z,
        regs=launch["registers per thread"],
        smem_bytes=launch["shared memory"],
        kernel=longest["name"].replace("void ", "").replace("pytorch_flash::", "")[:NAME_LENGTH],
    )
