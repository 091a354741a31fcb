"""A model on its GPUs: the parallel layout, the number formats and the software."""

from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

from tilecast.errors import InputError
from tilecast.hw_profiles import Engine, EngineLike, Gpu, GpuLike, load_engine, load_gpu
from tilecast.hw_profiles.engine import Budget
from tilecast.model.dtypes import ELEMENT_BYTES, has_tensor_cores
from tilecast.model.inputs import DEFAULTS
from tilecast.model.launch import ceil_div
from tilecast.model.llm.checkpoints.load import ModelLike, load_model
from tilecast.model.llm.description import Model
from tilecast.model.llm.own_decoder import require_own_setup
from tilecast.model.routing import parse_routing
from tilecast.model.schedules import OWN

MAX_GPUS, NODE_GPUS = 1024, 8
PLAIN_BUDGET = Budget.model_construct(chunk_size=8192, max_seqs=1024)  # with no engine


class Software(TypedDict, total=False):
    """How a model is stored and run."""

    dtype: str | None
    weight_dtype: str | None
    kv_dtype: str | None
    routing: str | None
    impl: str | None
    engine: EngineLike | None
    memory_fraction: float | None
    weight_bytes: float | None


class Options(Software, total=False):
    """The software, and how the model is split over GPUs."""

    tp: int | None
    pp: int | None
    ep: int | None
    dp_attention: bool | None


@dataclass(frozen=True)
class Deployment:
    """One replica: `pp` stages of max(`tp`, `ep`) GPUs, over which experts are dealt `ep` ways."""

    model: Model
    gpu: Gpu
    tp: int
    pp: int
    ep: int
    dp_attention: bool  # each GPU attends for its own sequences, with all heads
    dtype: str
    weight_dtype: str
    expert_dtype: str
    kv_dtype: str
    routing: str
    impl: str | None
    engine: Engine | None
    memory_fraction: float
    weight_bytes: int | None

    def __post_init__(self) -> None:
        model, moe = self.model, self.model.moe
        if self.impl == OWN:
            stored = {"weight_dtype": self.weight_dtype, "kv_dtype": self.kv_dtype}
            require_own_setup(model, self.gpus, bool(self.engine), self.dtype, **stored)
        if self.gpus > MAX_GPUS:
            raise InputError(f"`tp`, `ep` and `pp` ask for {self.gpus:,} GPUs; the most is {MAX_GPUS:,}")
        if not model.splits(self.attention_tp):
            choices = ", ".join(str(tp) for tp in range(1, MAX_GPUS + 1) if model.splits(tp))
            raise InputError(f"`tp` {self.tp} does not divide {model.name}'s heads; choose from {choices}")
        if self.pp > model.layers:
            raise InputError(f"`pp` ({self.pp}) cannot exceed {model.name}'s {model.layers} layers")
        if self.ep > 1 and not moe:
            raise InputError(f"{model.name} has no experts; leave `ep` out")
        if moe and self.ep > moe.experts:
            raise InputError(f"`ep` ({self.ep}) cannot exceed {model.name}'s {moe.experts} experts")
        if self.stage_gpus % min(self.tp, self.ep):
            raise InputError(f"one of `tp` ({self.tp}) and `ep` ({self.ep}) must be a multiple of the other")

    @property
    def stage_gpus(self) -> int:
        return max(self.tp, self.ep)

    @property
    def gpus(self) -> int:
        return self.stage_gpus * self.pp

    @property
    def attention_tp(self) -> int:
        return 1 if self.dp_attention else self.tp

    @property
    def attention_groups(self) -> int:
        """Groups of GPUs that each attend for their own share of the batch."""
        return self.stage_gpus // self.attention_tp

    @property
    def expert_tp(self) -> int:
        return self.stage_gpus // self.ep

    @property
    def stage_share(self) -> float:
        """The fullest stage's share of the layers."""
        return ceil_div(self.model.layers, self.pp) / self.model.layers

    @property
    def budget(self) -> Budget:
        """The most tokens and sequences in a step."""
        return self.engine.budget(self.gpu) if self.engine else PLAIN_BUDGET

    @property
    def wide_dtype(self) -> str:
        """The type of whatever is never quantised: the residual stream, the embedding and the head."""
        return self.dtype if ELEMENT_BYTES[self.dtype] >= 2 else "bf16"

    def product_dtype(self, weight_dtype: str) -> str:
        """The type in which activations meet such a weight. Engines run fp8 weights as fp8 where they can."""
        narrow = weight_dtype == "fp8" or (weight_dtype == self.dtype and weight_dtype in ("int8", "fp4"))
        return weight_dtype if narrow and has_tensor_cores(self.gpu, weight_dtype) else self.wide_dtype

    @property
    def layout(self) -> str:
        """Such as "TP 8, EP 8, DP attention"."""
        degrees = [f"{name} {degree}" for name, degree in (("PP", self.pp), ("EP", self.ep)) if degree > 1]
        return ", ".join([f"TP {self.tp}", *degrees, *["DP attention"] * (self.attention_groups > 1)])

    @property
    def cache_copies(self) -> float:
        """How many times over the GPUs hold a token's cache."""
        split, whole = (
            sum(kind.layers * rows.values for kind in self.model.attention for rows in kind.cache(tp))
            for tp in (self.attention_tp, 1)
        )
        return self.attention_tp * split / whole if whole else 1.0


def deploy(model: ModelLike, gpu: GpuLike, **options: Unpack[Options]) -> Deployment:
    """Fill in the defaults of options that a public call has checked."""
    given: dict[str, Any] = DEFAULTS | options
    model, dtype, stated = load_model(model), given["dtype"], given["weight_dtype"]
    weight_dtype = stated or _narrower(dtype, model.weight_dtype)
    engine = load_engine(given["engine"])
    return Deployment(
        model,
        load_gpu(gpu),
        given["tp"],
        given["pp"],
        given["ep"],
        given["dp_attention"],
        dtype,
        weight_dtype,
        stated or _narrower(weight_dtype, model.expert_dtype),
        given["kv_dtype"] or (dtype if ELEMENT_BYTES[dtype] > 1 or dtype == "fp8" else "bf16"),
        parse_routing(given["routing"]),
        given["impl"],
        engine,
        options.get("memory_fraction") or (engine.memory.fraction if engine else DEFAULTS["memory_fraction"]),
        given["weight_bytes"],
    )


def _narrower(dtype: str, stored: str | None) -> str:
    return stored if stored and ELEMENT_BYTES[stored] <= ELEMENT_BYTES[dtype] else dtype
