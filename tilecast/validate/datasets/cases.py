"""Timings in the measurement format, as cases to fit and to score."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tilecast.hw_profiles import Gpu, load_engine
from tilecast.model.estimate import Estimate
from tilecast.model.predict import under_constants
from tilecast.model.schedules import OWN
from tilecast.model.workloads import Attention, Experts
from tilecast.readable import in_microseconds
from tilecast.serving.generation import request_kind
from tilecast.tables.read import Row, read_rows
from tilecast.tables.sweeps import overridden
from tilecast.validate.datasets.profiled import profiled_cases
from tilecast.validate.fit.solver import Case

RECORDED = Path(__file__).parents[1] / "recorded"
FEW_QUERY_TOKENS = 16
STEP_WEIGHT = 2.0  # steps are few, and they are what most users ask about
# These come from a second harness and other cards. They are fewer, so they weigh more. Our own harness has
# slightly quicker element-wise kernels, so its steps are only scored.
SECOND_HARNESS = [RECORDED / "h100-sxm" / f"{name}.csv" for name in ("attention", "gemm", "model")]
SECOND_HARNESS_WEIGHT = 2.0
REQUEST_TIMES = ("ttft_ms", "tpot_ms", "latency_s")
POWER_READINGS = {"watts": "watts", "sustained_us": "time"}
DECODER_STEP = "our decoder's step"  # the only timings of its GEMMs and small kernels, so always fitted


class Elapsed(NamedTuple):
    time_us: float
    kind: str = ""  # of a request: what its accuracy is kept under


def request_time(row: Row, key: str) -> tuple[Callable[[Gpu], Elapsed], float]:
    """How to predict one of a request's times, and its measurement in microseconds."""
    unit_us = in_microseconds(key, 1)

    def predict(gpu: Gpu) -> Elapsed:
        result = row.predict(gpu)
        return Elapsed(getattr(result, key) * unit_us, request_kind(result.deployment))

    return predict, row.measured[key] * unit_us


def recorded_cases() -> list[Case]:
    return [*profiled_cases(RECORDED), *_tabled_cases()]


def _tabled_cases() -> list[Case]:
    return [
        replace(case, weight=case.weight * SECOND_HARNESS_WEIGHT)
        if path in SECOND_HARNESS
        else replace(case, fitted=_steers_the_fit(case.label))
        for path in sorted(RECORDED.glob("*/*.csv"))
        for rows in [read_rows(path)]
        for case in (*cases_of(rows), *power_cases(rows))
    ]


def power_cases(rows: Iterable[Row]) -> Iterator[Case]:
    """The watts and the pace of calls that ran over and over. A case holds either as if it were a time."""
    for row in rows:
        for key, title in POWER_READINGS.items():
            if row.gpu and key in row.measured:
                fold = _label_and_fold(row, row.predict(row.gpu))[1]
                label = f"{title} of sustained {row.kind.name}"
                yield Case(row.gpu.name, partial(_reading, row, key), row.measured[key], label, fold)


def _reading(row: Row, key: str, gpu: Gpu) -> Elapsed:
    return Elapsed(getattr(_as_timed(row, gpu), key))


def _steers_the_fit(label: str) -> bool:
    """What engines add to FA3 is fitted to published rows, of two engines and four GPUs. Ours check it."""
    if label.startswith("fa3") and label.endswith("in vLLM"):
        return False
    return not label.endswith("step") or label == DECODER_STEP


def cases_of(rows: Iterable[Row]) -> list[Case]:
    """The rows that hold a measured time."""
    return [_case(row, row.gpu) for row in rows if row.gpu and "time_us" in row.measured]


def folder_cases(folder: Path, **readers: Callable[[Row, Gpu], Iterable[Case]]) -> Iterator[Case]:
    """Each reader's cases, from the timed rows of the table of its name, if the folder has one."""
    for name, reader in readers.items():
        if (path := folder / f"{name}.csv").is_file():
            for row in read_rows(path):
                if row.gpu and "time_us" in row.measured:
                    yield from reader(row, row.gpu)


def published_case(row: Row, gpu: Gpu, label: str, fold: str, fitted: bool = True) -> Case:
    return Case(gpu.name, partial(_as_timed, row), row.measured["time_us"], label, fold, "published", fitted)


def _case(row: Row, gpu: Gpu) -> Case:
    label, fold = _label_and_fold(row, row.predict(gpu))
    weight = STEP_WEIGHT if "model" in row.arguments else 1.0
    if row.overrides:
        label = f"{label.split()[0]} with {' and '.join(f'`{name}`' for name, _ in row.overrides)} set"
    return Case(gpu.name, partial(_as_timed, row), row.measured["time_us"], label, fold, weight=weight)


def _as_timed(row: Row, gpu: Gpu) -> Any:
    """On the GPU as the row's `set` leaves it."""
    result = row.predict(overridden(gpu, row.overrides) if row.overrides and not gpu.overrides else gpu)
    if "spread_pct" in row.cells and isinstance(result, Estimate) and result.host_us:
        # Our stopwatch wrote the row. It puts many calls in one graph, so none waits for a graph's launch.
        return under_constants(
            replace(result, choice=replace(result.choice, in_model_graph=True)), result.gpu
        )
    return result


def _label_and_fold(row: Row, result: Any) -> tuple[str, str]:
    """A model, a head layout or a weight's shape leaves the fit whole, to be predicted as a new one is."""
    if "model" in (arguments := row.arguments):
        return DECODER_STEP if result.impl == OWN else f"{result.phase} step", str(arguments["model"])
    work = result.workload
    if isinstance(work, Attention):
        if result.impl == "triton" or work.shared_prefix:
            return _own_tiles(row, result), f"{work.q_heads}/{work.kv_heads}x{work.head_dim}"
        narrow = ", fp8" if work.kv_dtype == "fp8" and result.impl != "paged" else ""
        use = _use(work) if result.impl == "paged" else _ragged_use(work) or _use(work)
        engine = f", in {its.title}" if (its := load_engine(arguments.get("engine"))) else ""
        return f"{result.impl} {use}{narrow}{engine}", f"{work.q_heads}/{work.kv_heads}x{work.head_dim}"
    types = "16-bit" if work.kind == "16-bit" else product_types(arguments)
    if isinstance(work, Experts):
        return f"{result.impl} experts, {types}", f"{work.experts}x{work.inter}x{work.hidden}"
    return f"{result.impl} GEMM, {types}", f"{work.n}x{work.k}"


def product_types(arguments: Mapping[str, Any]) -> str:
    """Such as "fp8", "block-scaled fp8" or "int4 weights"."""
    dtype, scales = arguments.get("dtype", "bf16"), arguments.get("scales")
    weight_dtype = arguments.get("weight_dtype", dtype)
    name = scales if weight_dtype == "fp4" and scales else weight_dtype
    name = name if weight_dtype == dtype else f"{name} weights"
    return f"{scales}-scaled {name}" if scales in ("channel", "block") else str(name)


def _own_tiles(row: Row, result: Any) -> str:
    """The compiler says whether a tile spills. Where the table has no word of that, the prediction does."""
    work = result.workload
    if work.shared_prefix:
        return f"{result.impl} shared prefix"
    if work.block_mask:
        return "triton block mask (FlexAttention)"
    spills = ", tiles that spill" if row.measured.get("spills", result.main.launch.spills) else ""
    return f"triton {_use(work)}{spills}" + (f" ({row.cells['kernel']})" if "kernel" in row.cells else "")


def _ragged_use(work: Attention) -> str:
    """Of a batch whose sequences differ in length."""
    if len(work.sequences) == 1 or work.latent or work.window:
        return ""
    if work.q_len <= FEW_QUERY_TOKENS:
        return "uneven decode"
    return "packed prefill" if all(run.q_len == run.kv_len for run in work.sequences) else "mixed batch"


def _use(work: Attention) -> str:
    if work.latent:
        return "MLA"
    if work.phase == "backward":
        return "backward"
    if work.window:
        return "sliding window" if work.q_len > 1 else "sliding-window decode"
    if work.q_len == 1:
        return "decode"
    if work.q_len == work.kv_len:
        return "prefill"
    return "several query tokens" if work.q_len <= FEW_QUERY_TOKENS else "chunked prefill"
