"""Attention and MLA on batches of any lengths, and which of the libraries that run them are installed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, ClassVar, cast

from tilecast.hw_profiles import Gpu, load_engine, load_gpu
from tilecast.model import calls
from tilecast.model.estimate import Estimate
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention
from tilecast.validate.measure.serving import flash, flashinfer, vllm
from tilecast.validate.measure.stopwatch import Call, Draw, Prepare
from tilecast.validate.measure.trials import Trial

Plan = Callable[[Attention, KernelChoice], Prepare]

# The modules that each library may be installed as.
MODULES = {"FlashAttention-3": flash.FA3_MODULES, "FlashInfer": ("flashinfer",), "vLLM": ("vllm",)}


def is_installed(library: str) -> bool:
    return library not in MODULES or any(find_spec(module) for module in MODULES[library])


@dataclass(frozen=True, kw_only=True)
class ServingTrial(Trial):
    """Its lengths are either `batch`, `q_len` and `kv_len`, or those of each sequence."""

    plans: ClassVar[dict[tuple[str | None, str], Plan]]  # by engine and impl

    phase: str
    q_heads: int
    batch: int | None = None
    q_len: int | None = None
    kv_len: int | None = None
    q_lens: tuple[int, ...] | None = None
    kv_lens: tuple[int, ...] | None = None
    kv_dtype: str = "bf16"
    engine: str | None = None
    page_size: int | None = None
    splits: int | None = None
    cache: str | None = None

    def prepare(self, draw: Draw) -> Call:
        return _planned(self)(draw)

    def runs_on(self, gpu: Gpu) -> bool:
        return gpu.has("wgmma" if self.impl in ("fa3", "flashmla") else "cuda")

    @property
    def work(self) -> Attention:
        work = self.predict(load_gpu("h100")).workload  # which is the same on any GPU
        assert isinstance(work, Attention)
        return work

    @property
    def library(self) -> str:
        return (
            "vLLM"
            if self.engine
            else {"fa2": "torch", "fa3": "FlashAttention-3"}.get(self.impl, "FlashInfer")
        )

    @property
    def cells(self) -> dict[str, Any]:
        def cell(value: object) -> object:
            return (
                ",".join(map(str, value))
                if isinstance(value, tuple)
                else int(value)
                if isinstance(value, bool)
                else value
            )

        return {name: cell(value) for name, value in vars(self).items()}

    @property
    def _arguments(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class BatchTrial(ServingTrial):
    table = "attention"
    plans: ClassVar = {
        (None, "fa2"): flash.fa2,
        (None, "fa3"): flash.fa3,
        (None, "flashinfer"): flashinfer.attention,
        ("vllm", "fa3"): vllm.attention,
    }

    kv_heads: int
    head_dim: int
    v_head_dim: int | None = None
    causal: bool = False
    window: int = 0

    def predict(self, gpu: Gpu) -> Estimate:
        return calls.attention(gpu=gpu, **self._arguments)


@dataclass(frozen=True, kw_only=True)
class MlaTrial(ServingTrial):
    table = "mla"
    plans: ClassVar = {
        (None, "flashinfer"): flashinfer.mla,
        ("vllm", "fa3"): vllm.mla,
        ("vllm", "flashmla"): vllm.mla,
    }

    latent_dim: int = 512
    rope_dim: int = 64

    def predict(self, gpu: Gpu) -> Estimate:
        return calls.mla(gpu=gpu, **self._arguments)


@lru_cache(maxsize=1)
def _planned(trial: ServingTrial) -> Prepare:
    """All the launches of one timing share their lengths, pages and plan."""
    choice = KernelChoice(trial.impl, load_engine(trial.engine), trial.page_size, trial.splits)
    prepare = trial.plans[trial.engine, trial.impl](trial.work, choice)
    # If they share their inputs too, all but the first find them in L2.
    return cast(Prepare, lru_cache(maxsize=1)(prepare)) if trial.cache == "warm" else prepare
