"""Other people's timings of GEMMs, expert layers and collectives, and the quirks of each source."""

import csv
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from tilecast.hw_profiles import Gpu
from tilecast.hw_profiles.families import SHARED, origins
from tilecast.hw_profiles.schema import NODE_GPUS
from tilecast.model.calls import collective
from tilecast.model.dtypes import ELEMENT_BYTES
from tilecast.model.estimate import Estimate
from tilecast.tables.read import Row
from tilecast.validate.datasets.cases import folder_cases, product_types, published_case
from tilecast.validate.fit.solver import Case

SHORT_US = 30  # below this, a source's way of timing weighs as much as the kernel
SHORT_WEIGHT = 0.5
IN_MODEL_WEIGHT = 25.0  # TraceLens has few rows, but MI300X's only ones with cold weights
AIC_WEIGHT_COPIES = 6  # aiconfigurator cycles through these and never flushes L2
HOST_TIMED_FLOOR_US = 300  # llmcompass times from the host, which adds about 30 us

# These are scored, but steer no constant, for the reason given.
GEMM_QUIRKS = {
    "aic-vllm": "weights never set, so less power drawn",
    "vidur": "dummy weights",
}


def product_cases(folder: Path) -> Iterator[Case]:
    """Every usable row of the folder's tables of GEMMs, experts and collectives, and of those in kernels/."""
    yield from folder_cases(folder, gemm=_gemm, moe=_experts, collectives=_collective)
    yield from folder_cases(
        folder / "kernels",
        gemm_quantised=_gemm,
        gemm_mi300x=_gemm,
        moe_quantised=_experts,
        moe_mi325x=_experts,
        collectives_b200=_collective,
        collectives_internode=_collective,
    )
    yield from _deepep(folder / "kernels" / "deepep_low_latency.csv")


def _gemm(row: Row, gpu: Gpu) -> Iterator[Case]:
    source, dtype, time_us = row.cells["source"], row.arguments["dtype"], row.measured["time_us"]
    n, k = row.arguments["n"], row.arguments["k"]
    quirk = GEMM_QUIRKS.get(source)
    if source == "llmcompass" and time_us < HOST_TIMED_FLOOR_US:
        return
    if source.startswith("aic-") and dtype == "fp8":
        quirk = "with the activations' quantisation"
        if source == "aic-sglang":  # the vLLM of these rows is older than its file, and quantised more slowly
            row = row.with_arguments(engine="sglang")
    if source == "aiter-tuned" and dtype == "fp8":
        row = row.with_arguments(scales="block")
        quirk = "best of a search" if gpu.name == "mi325x" else None
    if source.endswith("wvspltk"):
        row = row.with_arguments(impl="skinny")
    weight_bytes = n * k * ELEMENT_BYTES[row.arguments.get("weight_dtype", dtype)]
    if source.startswith("aic") and time_us < SHORT_US and AIC_WEIGHT_COPIES * weight_bytes < gpu.l2_capacity:
        row = row.with_arguments(cache="warm")
    types = product_types(row.arguments)
    label = f"GEMM {types}, {source}" + (f" ({quirk})" if quirk else "")
    case = published_case(row, gpu, label, fold=f"{n} x {k}", fitted=not quirk)
    yield replace(case, weight=IN_MODEL_WEIGHT) if source.startswith("tracelens") else _by_length(case)


def _experts(row: Row, gpu: Gpu) -> Iterator[Case]:
    source = row.cells["source"]
    if source.startswith("aiter-tuned") and row.arguments["dtype"] == "fp8":
        row = row.with_arguments(scales="block")
    layer = " ".join(str(row.arguments[name]) for name in ("hidden", "inter", "experts", "tp"))
    types = "" if source in ("aic-sglang", "aiter-tuned") else f" {product_types(row.arguments)}"
    case = published_case(row, gpu, f"MoE{types}, {source}", fold=layer)
    if source.startswith("aiter-tuned"):
        case = replace(case, predict=lambda gpu: _without_the_sort(row.predict(gpu)))
    yield _by_length(case)


def _without_the_sort(layer: Estimate) -> Estimate:
    """AITER's tuner times a layer whose tokens are already sorted."""
    sort, *rest = layer.launches
    return replace(layer, launches=tuple(rest), time_us=layer.time_us - sort.time_us)


def _collective(row: Row, gpu: Gpu) -> Iterator[Case]:
    label = f"{row.arguments['op']}, {row.cells['source']}"
    # Links differ from one generation to the next, so a GPU does not steer the constants that it borrows.
    tables = {one.table for one in origins(row.predict(gpu).main.launch.family, gpu.architecture).values()}
    yield published_case(
        row, gpu, label, f"{row.arguments['bytes']:020}", tables <= {SHARED, gpu.architecture}
    )


def _deepep(path: Path) -> Iterator[Case]:
    """Tokens go out in fp8, with a scale for every 128 values, and come back in bf16."""
    for cells in csv.DictReader(path.read_text("utf-8").splitlines()) if path.is_file() else ():
        gpus, source = int(cells["gpus"]), cells["source"]
        if cells["gpu"] == "h800" and gpus <= NODE_GPUS:  # its NVLink is not H100's
            continue
        values = int(cells["tokens"]) * int(cells["topk"]) * int(cells["hidden"])
        for phase, size in (("dispatch", 1 + 4 / 128), ("combine", 2)):
            call = partial(_all_to_all, gpus, round(values * size))
            label, time_us = f"DeepEP {phase}, {source}", float(cells[f"{phase}_us"])
            yield Case(
                "h100-sxm", call, time_us, label, f"{values:020}", "published", source != "deepep-docs"
            )


def _all_to_all(gpus: int, size: int, gpu: Gpu) -> Estimate:
    return collective(gpu=gpu, op="alltoall", gpus=gpus, bytes=size, impl="deepep")


def _by_length(case: Case) -> Case:
    if case.measured_us >= SHORT_US:
        return case
    return replace(case, label=f"{case.label}, under {SHORT_US} us", weight=SHORT_WEIGHT)
