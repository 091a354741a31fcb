"""Torch on ROCm: the same calls as on CUDA reach other kernels. This follows torch's documentation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilecast.hw_profiles.architectures import ARCHITECTURES
from tilecast.validate.measure.stopwatch import Call, Tensor
from tilecast.validate.measure.trials import AttentionTrial, GemmTrial, Trial

BY_TARGET = {target: name for name, one in ARCHITECTURES.items() for target in one.llvm_targets}
EVICTION_BYTES = 512 * 2**20  # twice the largest Infinity Cache
LIMITS = "On ROCm only torch's flash attention, unfused attention and GEMMs are timed."


def impls() -> dict[str, str]:
    """For each of torch's kernels on CUDA, the `impl` that the same call runs here."""
    import torch

    preferred = getattr(torch.backends.cuda, "preferred_rocm_fa_library", None)  # older releases lack CK
    flash = "ck" if preferred and preferred().name == "Ck" else "triton"  # AOTriton is the default
    return {"fa2": flash, "unfused": "unfused", "cublas": "hipblaslt"}


@dataclass(frozen=True, kw_only=True)
class FlashTrial(AttentionTrial):
    @property
    def is_own(self) -> bool:
        return False

    def bind(self, *inputs: Tensor) -> Call:
        return AttentionTrial.bind(replace(self, impl="fa2", splits=None), *inputs)


@dataclass(frozen=True, kw_only=True)
class BlasTrial(GemmTrial):
    @property
    def is_own(self) -> bool:
        return False

    def bind(self, *inputs: Tensor) -> Call:
        return GemmTrial.bind(replace(self, impl="cublas"), *inputs)


def translated(trials: Sequence[Trial], names: Mapping[str, str]) -> Iterator[Trial]:
    """Those that torch can run on ROCm, each under the name of the kernel that runs."""
    for trial in trials:
        if type(trial) is GemmTrial and trial.impl == "cublas":
            yield replace(BlasTrial(**vars(trial)), impl=names["cublas"])
        elif type(trial) is AttentionTrial and trial.impl == "fa2" and has_plain_mask(trial):
            splits = 1 if names["fa2"] == "triton" else None  # AOTriton never splits the keys
            yield replace(FlashTrial(**vars(trial)), impl=names["fa2"], splits=splits)
        elif trial.impl == "unfused":
            yield trial


def has_plain_mask(trial: AttentionTrial) -> bool:
    """Whether it means the same however the library aligns a mask, and whether or not it has windows."""
    return not trial.window and not (trial.causal and trial.q_len < trial.kv_len)
