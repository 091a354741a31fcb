"""Ask torch's profiler which kernels a call launches. Use it only after all timing: it slows graphs."""

import json
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilecast.validate.stopwatch import Pool, Prepare

MARKER = "spin_kernel"  # what torch.cuda._sleep launches
NAME_LENGTH = 110


@dataclass(frozen=True)
class Launched:
    """How many kernels one call launched, and the longest-running of them."""

    n_kernels: int
    grid: str
    threads: int
    regs: int
    smem_bytes: int
    kernel: str


def trace(prepares: Sequence[Prepare], pool: Pool) -> list[Launched | None]:
    """What each call launches; None where the profiler saw nothing."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for prepare in prepares:
            pool.rewind()
            call = prepare(pool.draw)
            torch.cuda._sleep(1)
            call()
            torch.cuda._sleep(1)
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        return read_trace(json.loads(path.read_bytes())["traceEvents"], len(prepares))


def read_trace(events: Iterable[Mapping[str, Any]], calls: int) -> list[Launched | None]:
    """Sort a Chrome trace's kernels into the calls, each of which lies between two markers."""
    stretches: list[list[Mapping[str, Any]]] = [[]]
    for event in sorted((e for e in events if e.get("cat") == "kernel"), key=lambda e: e["ts"]):
        if MARKER in event["name"]:
            stretches.append([])
        else:
            stretches[-1].append(event)
    if len(stretches) != 2 * calls + 1:  # events were dropped, so none can be matched to its call
        return [None] * calls
    return [_describe(kernels) if kernels else None for kernels in stretches[1::2]]


def _describe(kernels: Sequence[Mapping[str, Any]]) -> Launched:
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
