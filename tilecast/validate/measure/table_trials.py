"""A user's table as trials. A row that would be timed as anything but what it says is refused."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.estimate import Estimate
from tilecast.model.schedules.own.tiles import ATTENTION_TILES, LINEAR_TILES
from tilecast.model.workloads import Attention
from tilecast.tables.kinds import GEMM, MOE
from tilecast.tables.read import Row, open_table
from tilecast.validate.measure import rocm
from tilecast.validate.measure.product_trials import trial_of
from tilecast.validate.measure.serving.trials import BatchTrial, MlaTrial, ServingTrial
from tilecast.validate.measure.shapes import TUNING
from tilecast.validate.measure.trials import LIBRARIES, AttentionTrial, GemmTrial, Trial

KINDS: dict[str, type[Trial]] = {
    "q_heads": AttentionTrial,
    "latent_dim": MlaTrial,
    "m": GemmTrial,
}  # by marker column
TIMEABLE = (*LIBRARIES, *ATTENTION_TILES, *LINEAR_TILES)


def read_trials(path: Path, gpu: Gpu, rocm_impls: Mapping[str, str] | None = None) -> list[Trial]:
    trials = []
    with open_table(path) as table:
        for row in table:
            try:
                trials.append(_rocm_trial(row, gpu, rocm_impls) if rocm_impls else _trial(row, gpu))
            except InputError as error:
                raise table.locate(row.line, error) from None
    if not trials:
        raise InputError(f"{path} has no rows")
    return trials


def _trial(row: Row, gpu: Gpu) -> Trial:
    if row.error:
        raise row.error
    if row.kind is MOE or (row.kind is GEMM and _is_scaled(row)):
        if row.arguments.get("cache", "cold") != "cold":
            raise InputError("`cache`: only a cold one can be timed")
        return trial_of(row.predict(gpu), row.arguments.get("engine"))
    if not (kind := KINDS.get(row.kind.marker)):
        raise InputError("only a table of attention or GEMM, MLA and experts included, can be timed")
    estimate = row.predict(gpu)
    work = estimate.workload
    if isinstance(work, Attention) and (
        work.latent
        or estimate.impl in ("fa3", "flashinfer")
        or len(work.sequences) > 1
        or "engine" in row.arguments
    ):
        return _serving_trial(row, estimate.impl, work)
    if estimate.impl not in TIMEABLE:
        raise InputError(f"`impl`: torch cannot run {estimate.impl}; choose from {', '.join(TIMEABLE)}")
    return _torch_trial(kind, row, estimate, estimate.impl)


def _rocm_trial(row: Row, gpu: Gpu, impls: Mapping[str, str]) -> Trial:
    """Under its name on CUDA, like a sample's trials, which the logbook translates."""
    if row.error:
        raise row.error
    if not (kind := KINDS.get(row.kind.marker)) or kind is MlaTrial:
        raise InputError("on ROCm, only a table of attention or GEMM can be timed")
    estimate, on_cuda = row.predict(gpu), {here: there for there, here in impls.items()}
    if estimate.impl not in on_cuda:
        raise InputError(f"`impl`: this torch cannot run {estimate.impl}; choose from {', '.join(on_cuda)}")
    trial = _torch_trial(kind, row, estimate, on_cuda[estimate.impl])
    if isinstance(trial, AttentionTrial) and not rocm.has_plain_mask(trial):
        raise InputError("on ROCm, a `window` cannot be timed, nor `causal` with fewer queries than keys")
    return trial


def _torch_trial(kind: type[Trial], row: Row, estimate: Estimate, impl: str) -> Trial:
    work, names = estimate.workload, {field.name for field in fields(kind)}
    settled = {**row.arguments, **row.kind.settled(estimate), "impl": impl, "dtype": work.dtype}
    if (estimate.impl, settled.get("splits")) == ("triton", 1):  # as torch's Triton kernel runs anyway
        del settled["splits"]
    trial = kind(**{name: value for name, value in settled.items() if name in names})

    usual = {"cache": "cold", "kv_dtype": work.dtype, "weight_dtype": work.dtype, "scales": "tensor"}
    usual["v_head_dim"] = row.arguments.get("head_dim", "")
    unusual = [
        name for name, value in row.arguments.items() if name not in names and usual.get(name) != value
    ]
    if beyond := unusual + _beyond_torch(trial):
        raise InputError(f"`{beyond[0]}`: {estimate.impl} cannot be timed with this value")
    return trial


def _is_scaled(row: Row) -> bool:
    return "engine" in row.arguments or row.arguments.get("scales", "tensor") != "tensor"


def _serving_trial(row: Row, impl: str, work: Attention) -> ServingTrial:
    kind = MlaTrial if work.latent else BatchTrial
    names, engine = {field.name for field in fields(kind)}, row.arguments.get("engine")
    if (engine, impl) not in kind.plans:
        able = (f"{impl} in {engine}" if engine else impl for engine, impl in kind.plans)
        raise InputError(f"`impl`: {impl} cannot be timed on this row; choose from {', '.join(able)}")
    settled = {name: getattr(work, name) for name in ("phase", "dtype", "kv_dtype", "kv_heads")}
    given = {**settled, **row.arguments, "impl": impl}
    if len(work.sequences) == 1:
        given |= {**work.sequences[0]._asdict(), "q_lens": None, "kv_lens": None}
    given |= {name: tuple(given[name]) for name in ("q_lens", "kv_lens") if given.get(name)}
    trial = kind(**{name: value for name, value in given.items() if name in names})

    ragged_queries = work.tokens < work.batch * work.q_len
    unsplit = impl == "fa2" and trial.splits == 1  # as its entry for uneven batches always is
    narrow_cache = (impl == "flashinfer" and not work.latent) or (
        engine and (impl, work.latent) != ("fa3", True)
    )
    ignored = {name: name not in names for name in row.arguments} | {
        "phase": work.phase == "backward",
        "splits": trial.splits and (engine or impl != "fa3") and not unsplit,
        "page_size": trial.page_size and impl == "fa2",
        "dtype": work.dtype == "fp8" and (engine or impl != "fa3"),
        "kv_dtype": work.kv_dtype != work.dtype and not (narrow_cache and work.kv_dtype == "fp8"),
        "v_head_dim": work.v_head_dim != work.head_dim and not work.latent and (engine or impl == "fa2"),
        "q_lens": ragged_queries and impl == "flashmla",
    }
    if beyond := [name for name, is_ignored in ignored.items() if is_ignored]:
        raise InputError(f"`{beyond[0]}`: {impl} cannot be timed with this value")
    return trial


def _beyond_torch(trial: Trial) -> list[str]:
    """The fields that the call would ignore."""
    if not isinstance(trial, AttentionTrial):
        return [] if trial.dtype != "fp8" or trial.impl == "cublas" else ["dtype"]
    impl = trial.impl
    masked = trial.causal and trial.q_len > 1
    ignored = {name: getattr(trial, name) and not trial.is_own for name in TUNING} | {
        "block_m": bool(trial.block_m or trial.block_n) and not (trial.is_own and trial.tiles),
        "dtype": trial.dtype not in ("bf16", "fp16"),
        "phase": trial.phase == "backward" and impl not in ("fa2", "cudnn"),
        "window": trial.window and impl != "fa2",
        "causal": (masked and impl == "unfused")
        or (trial.causal and impl == "cudnn" and trial.q_len < trial.kv_len),
        "kv_heads": impl == "unfused" and trial.kv_heads != trial.q_heads,
    }
    return [name for name, is_ignored in ignored.items() if is_ignored]
