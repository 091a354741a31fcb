"""A torch.profiler trace, streamed: each kernel's time, under the operation that launched it.

A trace lists its operations before its kernels, so both are kept until the end, as a few numbers each.
"""

import gzip
import io
import zlib
from array import array
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ijson
import numpy as np

from tilecast.errors import InputError
from tilecast.files import encoding_of

CHUNK_CHARS = 2**16
ON_THE_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
ARGUMENTS = ("Input Dims", "Input type", "Input Strides", "Concrete Inputs")
# Half of a trace's operations launch nothing, and their arguments are the most varied.
VIEWS = {
    f"aten::{name}"
    for name in ("as_strided", "empty", "empty_strided", "expand", "narrow", "select", "slice", "view")
}
RECORDING = (
    "torch.profiler.profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], record_shapes=True)"
)


class Op(NamedTuple):
    """An operation, with each argument's dimensions, type, strides and value if shapes were recorded."""

    name: str = ""
    dims: tuple[Any, ...] = ()
    types: tuple[str, ...] = ()
    strides: tuple[Any, ...] = ()
    values: tuple[str, ...] = ()


class Launches(NamedTuple):
    """Those of one kernel by one operation and shape."""

    op: Op
    kernel: str
    time_us: float
    copied_bytes: float
    callers: np.ndarray  # for each launch, the id of the call that made it


class Trace(NamedTuple):
    launches: list[Launches]
    devices: list[dict[str, Any]]  # the properties of each GPU that was used, the busiest first
    busy_us: float
    idle_us: float


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    """A profile's bytes, gzipped or not. What goes wrong in reading them is one line that names the file."""
    try:
        with path.open("rb") as file:
            yield io.BufferedReader(gzip.GzipFile(fileobj=file)) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{path} is cut short or damaged: it cannot be unzipped to its end") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def is_json(stream: io.BufferedReader) -> bool:
    start = stream.peek(64)
    return start.decode(encoding_of(start), "replace").lstrip().startswith("{")


def read_trace(stream: io.BufferedReader, is_fused: Callable[[str], object]) -> Trace:
    """An operation whose name `is_fused` also gets the kernels of those nested in it, except for copies."""
    if not is_json(stream):
        raise InputError(
            "this is not a torch.profiler trace, the JSON file that export_chrome_trace writes; "
            "for Nsight Compute's CSV, use tilecast roofline --from"
        )
    events, devices = _Events(is_fused), ijson.sendable_list()
    try:
        for event in _parsed(stream, devices):
            events.add(event)
        if not events.kernels:
            raise InputError(f"this holds no GPU kernels; record a trace with {RECORDING}")
        return events.joined({device["id"]: device for each in devices for device in each})
    except ijson.JSONError as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        fault = "ends early, so it was cut short" if "premature EOF" in reason else f"is not valid ({reason})"
        raise InputError(f"its JSON {fault}; export or copy the trace again") from None
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"its events are not as torch.profiler writes them ({error!r:.80})") from None


def _parsed(stream: io.BufferedReader, devices: list[Any]) -> Iterator[dict[str, Any]]:
    """The events. A second parser looks for the devices until it has found them, usually at the start."""
    text, events = io.TextIOWrapper(stream, encoding_of(stream.peek(2)), "replace"), ijson.sendable_list()
    parser = ijson.items_coro(events, "traceEvents.item")
    finder = ijson.items_coro(devices, "deviceProperties")
    while chunk := text.read(CHUNK_CHARS).encode():
        parser.send(chunk)
        if not devices:
            finder.send(chunk)
        yield from events
        events.clear()
    parser.close()


class _Events:
    def __init__(self, is_fused: Callable[[str], object]) -> None:
        self._is_fused = is_fused
        self._ops: dict[Op, int] = {Op(): 0}
        self._spelt: dict[str, int] = {}  # the same by their text, which is quicker to make
        self._names: dict[str, int] = {}
        self._fused: dict[Hashable, tuple[Any, Any, int, int]] = {}  # each thread's last: start, end, id, op
        self.calls = array("q", [0, 0, 0])  # an operation's id, that of the call it belongs to, and its op
        self.kernels = array("d")  # a kernel's operation's id, name, device, start, length and bytes

    def add(self, event: dict[str, Any]) -> None:
        category = event.get("cat")
        if category == "cpu_op" and event["name"] not in VIEWS:
            self._add_op(event, event.get("args", {}))
        elif category in ON_THE_GPU and "dur" in event:
            args, name = event.get("args", {}), self._names.setdefault(str(event["name"]), len(self._names))
            place = args.get("External id", 0), name, args.get("device", 0)
            self.kernels.extend(map(float, (*place, event["ts"], event["dur"], args.get("bytes", 0))))

    def _add_op(self, event: dict[str, Any], args: dict[str, Any]) -> None:
        name, own, start, thread = event["name"], args.get("External id"), event["ts"], event.get("tid")
        if not own:
            return
        outer, fused = self._fused.get(thread), self._is_fused(name)
        if outer and outer[0] <= start < outer[1] and not fused and name != "aten::copy_":
            self.calls.extend((own, *outer[2:]))
            return
        fields = name, *(args.get(key, ()) for key in ARGUMENTS)
        if (op := self._spelt.get(text := repr(fields))) is None:
            op = self._spelt[text] = self._ops.setdefault(Op(*_frozen(fields)), len(self._ops))
        if fused:
            self._fused[thread] = start, start + event["dur"], own, op
        self.calls.extend((own, own, op))

    def joined(self, devices: dict[Any, dict[str, Any]]) -> Trace:
        calls = np.frombuffer(self.calls, np.int64).reshape(-1, 3)
        ids, names, places, starts, lengths, copied = np.frombuffer(self.kernels).reshape(-1, 6).T
        if not (np.isfinite(starts + lengths).all() and lengths.min() >= 0 and lengths.any()):
            raise InputError("its kernels have no valid durations")
        order = np.argsort(calls[:, 0])
        found = calls[order[np.searchsorted(calls[order, 0], ids.astype(np.int64), "right") - 1]]
        found[found[:, 0] != ids] = 0  # launched by a CUDA graph, or by an operation that was not recorded

        pairs = found[:, 2] * len(self._names) + names.astype(np.int64)
        by_pair, (ops, kernels) = np.argsort(pairs), (list(self._ops), list(self._names))
        launches = []
        for own in np.split(by_pair, np.flatnonzero(np.diff(pairs[by_pair])) + 1):
            op, kernel = divmod(pairs[own[0]], len(kernels))
            totals = float(lengths[own].sum()), float(copied[own].sum())
            launches.append(Launches(ops[op], kernels[kernel], *totals, found[own, 1]))

        used = {
            place: _busy_and_idle(starts[places == place], lengths[places == place]) for place in set(places)
        }
        first = next(iter(devices.values()), {})  # ROCm numbers the GPUs of its kernels after the CPUs
        busiest_first = [devices.get(int(place), first) for place in sorted(used, key=used.__getitem__)[::-1]]
        return Trace(launches, busiest_first, *map(sum, zip(*used.values(), strict=True)))


def _busy_and_idle(starts: np.ndarray, lengths: np.ndarray) -> tuple[float, float]:
    """Of one GPU, whose streams may overlap."""
    order = np.argsort(starts)
    starts = starts[order] - starts.min()
    ends = np.maximum.accumulate(starts + lengths[order])
    idle_us = float(np.maximum(0, starts[1:] - ends[:-1]).sum())
    return float(ends[-1]) - idle_us, idle_us


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value
