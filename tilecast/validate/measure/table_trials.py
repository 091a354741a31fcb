"""A user's table as trials. A row that would be timed as anything but what it says is refused."""

from dataclasses import fields
from pathlib import Path

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.schedules.own.tiles import ATTENTION_TILES, LINEAR_TILES
from tilecast.tables.read import Row, open_table
from tilecast.validate.measure.shapes import TUNING
from tilecast.validate.measure.trials import LIBRARIES, AttentionTrial, GemmTrial, Trial

KINDS: dict[str, type[Trial]] = {"q_heads": AttentionTrial, "m": GemmTrial}  # by marker column
TIMEABLE = (*LIBRARIES, *ATTENTION_TILES, *LINEAR_TILES)


def read_trials(path: Path, gpu: Gpu) -> list[Trial]:
    trials = []
    with open_table(path) as table:
        for row in table:
            try:
                trials.append(_trial(row, gpu))
            except InputError as error:
                raise table.locate(row.line, error) from None
    if not trials:
        raise InputError(f"{path} has no rows")
    return trials


def _trial(row: Row, gpu: Gpu) -> Trial:
    if row.error:
        raise row.error
    if not (kind := KINDS.get(row.kind.marker)):
        raise InputError("only a table of attention or GEMM can be timed")
    estimate = row.predict(gpu)
    work, names = estimate.workload, {field.name for field in fields(kind)}
    if estimate.impl not in TIMEABLE:
        raise InputError(f"`impl`: torch cannot run {estimate.impl}; choose from {', '.join(TIMEABLE)}")
    settled = {**row.arguments, **row.kind.settled(estimate), "impl": estimate.impl, "dtype": work.dtype}
    trial = kind(**{name: value for name, value in settled.items() if name in names})

    usual = {"cache": "cold", "kv_dtype": work.dtype, "weight_dtype": work.dtype}
    usual["v_head_dim"] = row.arguments.get("head_dim", "")
    unusual = [
        name for name, value in row.arguments.items() if name not in names and usual.get(name) != value
    ]
    if beyond := unusual + _beyond_torch(trial):
        raise InputError(f"`{beyond[0]}`: {trial.impl} cannot be timed with this value")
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
        "phase": trial.phase == "backward" and impl != "fa2",
        "window": trial.window and impl != "fa2",
        "causal": (masked and impl == "unfused")
        or (trial.causal and impl == "cudnn" and trial.q_len < trial.kv_len),
        "kv_heads": impl == "unfused" and trial.kv_heads != trial.q_heads,
    }
    return [name for name, is_ignored in ignored.items() if is_ignored]
