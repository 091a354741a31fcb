"""Nsight Compute's CSV: its raw page has a column for each metric, and its details page a row."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.readable import listed
from tilecast.tables.dialect import (
    DELIMITERS,
    NUMBER,
    Header,
    Marks,
    column_name,
    lines_of,
    marks_of,
    plain_number,
    split_rows,
)
from tilecast.tables.profiles.names import identified

_INSTRUCTIONS = "smsp__sass_thread_inst_executed_op_"
# The names of the tensor cores' counters differ between GPUs, so they are asked for by a pattern.
COLLECTING = (
    "ncu --csv --metrics 'gpu__time_duration.sum,dram__bytes_read.sum,dram__bytes_write.sum,lts__t_bytes.sum,"
    "device__attribute_display_name,regex:sm__ops_path_tensor_src_.*sum$,"
    f"regex:{_INSTRUCTIONS}[fh](add|mul|fma)_pred_on.sum$' python app.py > profile.csv"
)
# Without the counters that repeat a part of these, for sparse work or in real time.
_TENSOR_OPS = re.compile(r"sm__ops_path_tensor_src_([a-z]+\d+)(?:_fp\d)*(?:_dst_fp\d+)?\.sum")
_TENSOR_TYPES = {"bf16": "bf16", "fp16": "fp16", "tf32": "bf16", "fp8": "fp8", "fp4": "fp4", "int8": "int8"}
_DEVICE = "device__attribute_display_name"
_USED = re.compile(
    rf"{_TENSOR_OPS.pattern}|{_INSTRUCTIONS}f(add|mul|fma)_pred_on\.sum(\.per_cycle_elapsed)?"
    r"|gpu__time_duration\.sum|dram__bytes(_read|_write)?\.sum(\.per_second)?|lts__t_bytes\.sum"
    rf"|smsp__cycles_elapsed\.avg\.per_second|{_DEVICE}|# SMs|DRAM Throughput"
)
# The details page's titles, and whether each is the one of that title that is a percentage.
_TITLES = {
    ("Duration", False): "gpu__time_duration.sum",
    ("Memory Throughput", False): "dram__bytes.sum.per_second",
    ("SM Frequency", False): "smsp__cycles_elapsed.avg.per_second",
}
_PREFIXES = {"": 1, "n": 1e-9, "u": 1e-6, "m": 1e-3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_UNIT = re.compile(r"([numKMGT]?)(s|second|byte|[hH]z|cycle|inst)|%|SM|")
MAX_LINE_CHARS = 2**22  # the raw page of a full set has thousands of columns

Cells = dict[str, tuple[str, str]]  # each metric's value and unit, as written


class Kernel(NamedTuple):
    """One launch, as the counters saw it."""

    name: str
    grid: str
    time_us: float
    flops: float
    dtype: str  # of most of its tensor-core work
    moved: dict[str, float]  # bytes at each level


class Counters(NamedTuple):
    kernels: list[Kernel]
    gpu: Gpu | None
    notes: list[str]


def read_ncu(stream: io.BufferedReader) -> Counters:
    header, launches = _launches(lines_of(stream, MAX_LINE_CHARS))
    marks = _marks([text for _, cells in launches.values() for text, _ in cells.values()], header.delimiter)
    kernels: list[Kernel] = []
    lacking: dict[str, None] = {}
    peaks: dict[float, float] = {}  # HBM's bandwidth, by the percentage of it from which it was worked out
    sms, device = None, ""
    for (_, name, grid), (line, cells) in launches.items():
        device, values = cells.pop(_DEVICE, (device,))[0], {}
        for metric, (text, unit) in cells.items():
            try:
                if NUMBER.fullmatch(text):  # not "n/a" or "no data"
                    values[metric] = float(plain_number(text, marks, whole=False)) * _scale(unit)
            except ValueError as error:
                reason = error if isinstance(error, InputError) else f"{text!r} is not a number"
                raise InputError(f"line {line}, {metric}: {reason}") from None
        kernel, missing = _kernel(name, grid, values)
        kernels += [kernel] if kernel else []
        lacking |= dict.fromkeys(missing)
        sms, busy = values.get("# SMs", sms), values.get("DRAM Throughput")
        if kernel and busy:
            peaks[busy] = 1e8 * kernel.moved["HBM"] / kernel.time_us / busy
    advice = f"{listed(list(lacking), 'or')}; collect them with {COLLECTING}"
    if not kernels:
        raise InputError(f"it has no {advice}" if launches else "it lists no kernels")
    gpu, guess = identified(device, sms, hbm_bandwidth=peaks.get(max(peaks, default=0)))
    notes = [guess] * bool(guess)
    if lacking:
        left_out = len(launches) - len(kernels)
        effect = (
            f"{left_out:,} of {len(launches):,} kernels are left out"
            if left_out
            else "some points may be too low"
        )
        notes.append(f"warning: {effect}, as the profile has no {advice}")
    return Counters(kernels, gpu, notes)


def _marks(texts: Sequence[str], delimiter: str) -> Marks:
    """Counts run to millions, and a mark that comes twice in one is not the decimal mark."""
    twice = next(filter(None, map(re.compile(r"\d+([.,])\d{3}\1\d{3}").match, texts)), None)
    return Marks("." if twice[1] == "," else ",", True) if twice else marks_of(texts, delimiter)


def _launches(lines: Iterator[str]) -> tuple[Header, dict[tuple[str, str, str], tuple[int, Cells]]]:
    """By id, name and grid: the line on which each starts, and the metrics that we use."""
    for skipped, line in enumerate(lines):  # ncu's log and the program's own output come first
        for mark in DELIMITERS:
            if {"id", "kernel_name"} <= set(map(column_name, line.split(mark))):
                header = Header(skipped, mark)
                return header, _gathered(split_rows(chain([line], lines), header))
    raise InputError(f"this is neither a torch.profiler trace nor Nsight Compute's CSV, as from {COLLECTING}")


def _gathered(rows: Iterator[tuple[int, list[str]]]) -> dict[tuple[str, str, str], tuple[int, Cells]]:
    titles = [title.strip() for title in next(rows)[1]]
    names, units = list(map(column_name, titles)), [""] * len(titles)
    used = [index for index, title in enumerate(titles) if _USED.fullmatch(title.lower())]
    launches: dict[tuple[str, str, str], tuple[int, Cells]] = {}
    for line, cells in rows:
        cells = [cell.strip() for cell in cells]
        row = dict(zip(names, cells, strict=False))
        if not row.get("id") and not launches:
            units = cells + [""] * len(titles)
        if not NUMBER.fullmatch(row.get("id", "")):  # a line of the log, or a second header
            continue
        if len(cells) <= (names.index("metric_value") if "metric_value" in names else max(used, default=0)):
            raise InputError(f"line {line} ends early, so the file was cut short")
        key = row["id"], row["kernel_name"], row.get("grid_size", "")
        found = launches.setdefault(key, (line, {}))[1]
        found |= {titles[index].lower(): (cells[index], units[index]) for index in used}
        metric, unit = row.get("metric_name", ""), row.get("metric_unit", "")
        if _USED.fullmatch(metric := _TITLES.get((metric, unit == "%"), metric)):
            found[metric] = row["metric_value"], unit
    return launches


def _scale(unit: str) -> float:
    """To seconds, bytes and hertz, from such as "usecond", "Gbyte/s" or "cycle/nsecond"."""
    above, below = (_UNIT.fullmatch(part) for part in unit.replace("µ", "u").partition("/")[::2])
    if not (above and below):
        raise InputError(f"its unit, {unit!r}, is not known")
    return _PREFIXES[above[1] or ""] / _PREFIXES[below[1] or ""]


def _kernel(name: str, grid: str, values: Mapping[str, float]) -> tuple[Kernel | None, list[str]]:
    """The kernel if it can be drawn, and what is missing. Some sections give rates in place of counts."""
    seconds = values.get("gpu__time_duration.sum", 0.0)
    cycles = seconds * values.get("smsp__cycles_elapsed.avg.per_second", 0.0)

    def count(metric: str, rate: str, span: float) -> float | None:
        per = values.get(f"{metric}.sum.{rate}")
        return values.get(f"{metric}.sum", per * span if per is not None and span else None)

    read, written, both = (
        count(f"dram__bytes{way}", "per_second", seconds) for way in ("_read", "_write", "")
    )
    hbm_bytes = both if read is None or written is None else read + written
    adds, products, fused = (
        count(f"{_INSTRUCTIONS}f{op}_pred_on", "per_cycle_elapsed", cycles) for op in ("add", "mul", "fma")
    )
    tensor = [(n, match[1]) for metric, n in values.items() if (match := _TENSOR_OPS.fullmatch(metric))]
    absent = {
        "durations": seconds <= 0,
        "DRAM bytes": hbm_bytes is None,
        "tensor-core FLOPs": not tensor,
        "CUDA-core FLOPs": fused is None,
    }
    missing = [what for what in absent if absent[what]]
    if seconds <= 0 or hbm_bytes is None or (not tensor and fused is None):
        return None, missing
    most, dtype = max(tensor, default=(0, ""))
    flops = sum(n for n, _ in tensor) + (adds or 0) + (products or 0) + 2 * (fused or 0)
    moved = {"HBM": hbm_bytes, "L2": values.get("lts__t_bytes.sum", 0.0)}
    return Kernel(
        name, grid, 1e6 * seconds, flops, _TENSOR_TYPES.get(dtype, "") if most else "", moved
    ), missing
