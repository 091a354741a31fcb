"""Profiles as users bring them: torch.profiler's traces and Nsight Compute's CSV."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from tilecast.errors import InputError
from tilecast.explain.diagnosis import Diagnosis, Measured, Work
from tilecast.grouping import grouped
from tilecast.hw_profiles import GpuLike, load_gpu
from tilecast.model.inputs import ARGUMENTS
from tilecast.readable import metric
from tilecast.tables.profiles import matrices, passes
from tilecast.tables.profiles.names import identified, short_name
from tilecast.tables.profiles.tensors import shape_of
from tilecast.tables.profiles.trace import RECORDING, Launches, Op, opened, read_trace

_OVER_PCIE = re.compile(r"Memcpy (HtoD|DtoH|PtoP)")
_COLLECTIVE = re.compile(r"[nr]ccl|all_?reduce|cross_device_reduce", re.IGNORECASE)


def diagnose(
    trace: str | Path, *, gpu: GpuLike | None = None, on: GpuLike | Iterable[GpuLike] = ()
) -> Diagnosis:
    """Rank the operations of a torch.profiler trace by the time that could be won, and say why.

    `gpu` replaces the one that the trace names. `on` predicts the same work on other GPUs.
    """
    with opened(Path(trace)) as stream:
        return diagnosed(stream, gpu, on)


def diagnosed(
    stream: io.BufferedReader, gpu: GpuLike | None, on: GpuLike | Iterable[GpuLike] = ()
) -> Diagnosis:
    others, given = ARGUMENTS["gpu"].take_all(on) if on else [], gpu and load_gpu(gpu)
    trace = read_trace(stream, matrices.ATTENTION.get)
    device, notes, warnings = trace.devices[0], [], []
    name = str(device.get("name") or "")
    found, guess = identified(name, device.get("numSms"), hbm_capacity=device.get("totalGlobalMem"))
    if not (given or found):
        whose = f"the trace's GPU, {name!r}, is not known" if name else "the trace does not name its GPU"
        warnings.append(f"{whose}, so nothing is predicted for it; give `gpu` a similar GPU or a GPU file")
    elif not given and guess:
        notes.append(guess)
    elif found and given and given.name != found.name:
        notes.append(f"The trace is from {found.label}, but the predictions are for {given.label}.")
    if len({one.get("name") for one in trace.devices}) > 1:
        warnings.append("the trace's GPUs differ, and all are taken to be like the busiest")
    if not any(one.op.dims for one in trace.launches):
        warnings.append(f"no kernel has shapes, so nothing is predicted; record them with {RECORDING}")
    times = trace.busy_us, trace.idle_us
    operations = tuple(_operations(trace.launches))
    return Diagnosis(
        operations, given or found, tuple(others), len(trace.devices), *times, tuple(notes), tuple(warnings)
    )


def _operations(launches: Sequence[Launches]) -> Iterator[Measured]:
    """Calls that differ only in what leaves their work the same, such as a scalar, make one row."""
    rows: dict[tuple[str, Work], list[Launches]] = {}
    for (op, _), own in grouped(launches, lambda one: (one.op, _set_apart(one))).items():
        kernel = _longest(own)
        work = _work(op, kernel)
        if work.workload or op.name.startswith("aten::"):
            rows.setdefault((op.name, work), []).extend(own)
            continue
        for one in own:  # a compiled region or a custom operation says less than its kernels' names do
            name = short_name(one.kernel)
            inside = f"{name} in {op.name}" if op.name not in ("", name) else name
            rows.setdefault((inside, _work(op, one.kernel)), []).append(one._replace(op=Op()))
    for (name, work), own in rows.items():
        callers = np.concatenate([one.callers for one in own])
        calls, time_us = (
            len(np.unique(callers) if own[0].op.name else callers),
            sum(one.time_us for one in own),
        )
        if _OVER_PCIE.match(kernel := _longest(own)) and time_us:
            rate = metric(1e6 * sum(one.copied_bytes for one in own) / time_us, "B/s")
            advice = "; pinned host memory is faster" * ("Pageable" in kernel)
            work = work._replace(remark=f"a copy between devices or with the host, at {rate}{advice}")
        yield Measured(name, kernel, work, calls, time_us)


def _longest(launches: Iterable[Launches]) -> str:
    """Of their kernels. One that only clears a workspace does not count, however the times fall."""
    return max(launches, key=lambda one: (not one.kernel.startswith("Memset"), one.time_us)).kernel


def _set_apart(launches: Launches) -> str:
    """A copy's arguments do not say where its tensors are, so its kernel tells such calls apart."""
    return launches.kernel if _OVER_PCIE.match(launches.kernel) else ""


def _work(op: Op, kernel: str) -> Work:
    name, shape = op.name.rpartition("::")[2].rstrip("_"), ""
    # Arguments that are not as we expect them, as another version's may be, leave the row unpredicted.
    with suppress(ArithmeticError, InputError, LookupError, TypeError, ValueError):
        shape = shape_of(op)
        if copy := _OVER_PCIE.match(kernel):
            return Work(f"{shape} {copy[1]}".strip())
        if op.name in matrices.ATTENTION:
            work = matrices.attention(op, kernel)
        elif name in matrices.GEMMS:
            work = matrices.gemm(op, matrices.GEMMS[name], kernel)
        else:
            work = passes.one_pass(op, name, kernel)
        if not work.workload or 0 < work.workload.min_bytes < 2**50:
            return work
    if _COLLECTIVE.search(kernel):
        return Work(shape, remark="a collective, whose time includes waiting for the other GPUs")
    if not op.name or op.name.startswith(("Torch-Compiled Region", "CompiledFxGraph")):
        return Work(
            remark="no operation above it has shapes; if it is in a CUDA graph, record with graphs off"
        )
    return Work(
        shape, remark="this operation is not modelled" if any(op.dims) else "its shapes were not recorded"
    )
