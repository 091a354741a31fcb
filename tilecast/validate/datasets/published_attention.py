"""Other people's timings of attention and MLA, and what each source's method does to them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import ceil_div
from tilecast.tables.read import Row
from tilecast.validate.datasets.cases import folder_cases, published_case
from tilecast.validate.fit.solver import Case

# aiconfigurator's vLLM collector planned a decode's splits for its stand-in model's heads.
STAND_IN_HEADS = {"q_heads": 32, "kv_heads": 8}
# Its MLA rows ran outside a graph, on a release with fixed splits. The host hides any smaller kernel.
OLD_TRITON_MLA_SPLITS, HOST_HIDDEN_KEYS = 4, 2**21

TOO_FEW = ("tracelens", "aiter-pr5415")  # their handful of rows is no evidence

# These are scored, but steer no constant, for the reason given.
QUIRKS = {
    "aiter-mha-a16": "16-bit atomics",
    "moonmath": "other kernels and rounding modes",
    "aiter-pr5415": "timing method unknown",
    "servingsim": "kernel time without gaps",
}
LIBRARY_QUIRKS = {
    "fa3-figure": "read from a figure of 2024",
    "infersim-h800": "H800, outside a graph",
    "flashinfer-pr3039-trtllm": "kernel time without gaps",
}
EAGER_US = 50  # a shorter call outside a graph is timing its host


def attention_cases(folder: Path) -> Iterator[Case]:
    """Every usable row of the folder's attention.csv and mla.csv, and of the tables in its kernels/."""
    yield from folder_cases(folder, attention=_attention, mla=_mla)
    yield from folder_cases(
        folder / "kernels",
        attention_b200=_in_engine,
        mla_b200=_in_engine,
        mla_mi300x=_amd_mla,
        attention_libraries=_library,
        mla_flashinfer=_library,
    )


def _attention(row: Row, gpu: Gpu) -> Iterator[Case]:
    source, arguments = row.cells["source"], row.arguments
    prefix, quirk = next((item for item in QUIRKS.items() if source.startswith(item[0])), (source, None))
    label = f"attention {arguments['phase']} {arguments['dtype']}, {prefix}"
    if source == "aic-vllm" and gpu.has("wgmma") and arguments["phase"] == "decode":
        yield _case(row, gpu, f"{label} (as `predict` reads it)", fitted=False)
        row = row.with_arguments(splits=row.with_arguments(**STAND_IN_HEADS).predict(gpu).main.launch.splits)
    if source == "servingsim":  # it never flushes L2, and its short decodes beat HBM's peak
        row = row.with_arguments(cache="warm")
    if source.startswith("tracelens"):
        label += " (too few to check the constants that they set)"
    case = _case(row, gpu, label + (f" ({quirk})" if quirk else ""), fitted=not quirk)
    yield replace(case, evidence="extrapolated") if source.startswith(TOO_FEW) else case


def _mla(row: Row, gpu: Gpu) -> Iterator[Case]:
    arguments = row.arguments
    if arguments["impl"] == "triton":
        keys = arguments["batch"] * arguments["kv_len"] * ceil_div(arguments["q_heads"], 16)
        other_kernel = arguments["q_heads"] == 1
        if other_kernel or (keys < HOST_HIDDEN_KEYS and arguments["kv_len"] < HOST_HIDDEN_KEYS // 32):
            return
        row = row.with_arguments(splits=OLD_TRITON_MLA_SPLITS)
    yield _case(row, gpu, f"MLA decode, {row.cells['source']}")


def _in_engine(row: Row, gpu: Gpu) -> Iterator[Case]:
    """GB200's rows count with B200's, at the ratings that their `set` gives."""
    arguments = row.arguments
    call = "MLA decode" if "latent_dim" in arguments else f"attention {arguments['phase']}"
    yield _case(row, gpu, f"{call}, {arguments['kv_dtype']} cache, aic12-{arguments['engine']}")


def _amd_mla(row: Row, gpu: Gpu) -> Iterator[Case]:
    """Only AITER's own rows steer its constants. Each source timed another release of it."""
    source = row.cells["source"]
    if "aiter" not in source:
        yield _case(row, gpu, f"MLA decode, {source} (another kernel than the one predicted)", fitted=False)
    else:  # they have two head counts, so a shape leaves the fit instead
        yield replace(_case(row, gpu, f"MLA decode, {source}"), fold=f"{row.arguments['kv_len']:09}")


def _library(row: Row, gpu: Gpu) -> Iterator[Case]:
    """A bare library on a GPU whose constants come from better timings, so these only check them."""
    source, latent = row.cells["source"], "latent_dim" in row.arguments
    if source.endswith("cutedsl") or (source.startswith("infersim") and row.measured["time_us"] < EAGER_US):
        return
    if latent or source.endswith("trtllm"):
        row = row.with_arguments(impl="flashinfer" if latent else "trtllm-gen")
    call = "MLA decode" if latent else f"attention {row.arguments['phase']}"
    yield _case(row, gpu, f"{call}, {source} ({LIBRARY_QUIRKS[source]})", fitted=False)


def _case(row: Row, gpu: Gpu, label: str, fitted: bool = True) -> Case:
    """A head layout leaves the fit whole."""
    fold = f"{row.arguments['q_heads']:03}/{row.arguments.get('kv_heads', 1):03}"
    return published_case(row, gpu, label, fold, fitted)
