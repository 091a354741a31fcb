"""A model on its GPUs: the parallel layout, the number formats and the software."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypedDict, Unpack

from tilecast.errors import InputError
from tilecast.hw_profiles import Engine, EngineLike, Gpu, GpuLike, load_engine, load_gpu, schema
from tilecast.hw_profiles.engine import Budget, Fusions
from tilecast.hw_profiles.engine_memory import EngineMemory
from tilecast.model.dtypes import ELEMENT_BYTES, FP4_SCHEMES, has_tensor_cores
from tilecast.model.inputs import DEFAULTS
from tilecast.model.launch import ceil_div
from tilecast.model.llm.checkpoints.load import ModelLike, load_model
from tilecast.model.llm.checkpoints.quantisation import NVFP4
from tilecast.model.llm.description import Model
from tilecast.model.llm.formats import PLAIN, Format
from tilecast.model.llm.layers import Layer, LinearAttention, Matrix, Mlp
from tilecast.model.llm.own_decoder import require_own_setup
from tilecast.model.llm.reserve import default_fraction
from tilecast.model.routing import parse_routing
from tilecast.model.schedules import OWN
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.gemm.engines import quantiser
from tilecast.model.workloads import NETWORK_GBPS, Gemm

MAX_GPUS, NODE_GPUS = 1024, schema.NODE_GPUS
PLAIN_BUDGET = Budget.model_construct(chunk_size=8192, max_seqs=1024)  # with no engine
NO_FUSIONS = Fusions.model_construct()
PLAIN_MEMORY = EngineMemory.model_construct(fraction=DEFAULTS["memory_fraction"])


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
    network: float | str | None


class Options(Software, total=False):
    """The software, and how the model is split over GPUs."""

    tp: int | None
    pp: int | None
    ep: int | None
    dp_attention: bool | None


class Weight(NamedTuple):
    """One GPU's share of a matrix, as a GEMM meets it."""

    n: int
    k: int
    dtype: str  # of the activations
    weight_dtype: str
    batch: int = 1
    scales: str | None = None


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
    given_weight_dtype: str | None  # for every matrix, in place of the checkpoint's formats
    kv_dtype: str
    routing: str
    impl: str | None
    engine: Engine | None
    given_fraction: float | None
    weight_bytes: int | None
    network: float = NETWORK_GBPS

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
    def nodes(self) -> int:
        return ceil_div(self.gpus, self.gpu.node_gpus)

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

    def tp_of(self, kind: Layer) -> int:
        """The GPUs that share a layer's matrices, apart from its routed experts."""
        return self.tp if isinstance(kind, Mlp) else self.attention_tp

    @property
    def stage_share(self) -> float:
        """The fullest stage's share of the layers."""
        return ceil_div(self.model.layers, self.pp) / self.model.layers

    @property
    def budget(self) -> Budget:
        """The most tokens and sequences in a step."""
        return self.engine.budget(self.gpu) if self.engine else PLAIN_BUDGET

    @property
    def fusions(self) -> Fusions:
        return self.engine.fusions if self.engine and self.gpu.has("async_mma") else NO_FUSIONS

    @property
    def memory_rules(self) -> EngineMemory:
        return self.engine.memory if self.engine else PLAIN_MEMORY

    @cached_property
    def memory_fraction(self) -> float:
        rules = self.memory_rules
        if fraction := self.given_fraction or rules.fraction:
            return fraction
        assert rules.reserve
        return default_fraction(self, rules.reserve)

    @property
    def weight_dtype(self) -> str:
        """Of most of the layers' matrices."""
        return self._given_dtype or _narrower(self.dtype, self.model.weight_dtype)

    @property
    def expert_dtype(self) -> str:
        return self._given_dtype or _narrower(self.dtype, self.model.expert_dtype or self.model.weight_dtype)

    @property
    def _given_dtype(self) -> str | None:
        return "fp4" if self.given_weight_dtype == "nvfp4" else self.given_weight_dtype

    @property
    def wide_dtype(self) -> str:
        """The type of whatever is never quantised: the residual stream, the embedding and the head."""
        return self.dtype if ELEMENT_BYTES[self.dtype] >= 2 else "bf16"

    def format(self, kind: Layer, matrix: str) -> Format:
        """Of a matrix that may be quantised: the checkpoint's, unless another type was asked for."""
        if self.given_weight_dtype == "nvfp4":  # NVIDIA's recipe spares the attention of a model with experts
            return PLAIN[self.wide_dtype] if self.model.moe and kind in self.model.attention else NVFP4
        return _format(self.model.stored(kind, matrix), self.given_weight_dtype, self.dtype)

    @property
    def head_format(self) -> Format:
        stored = self.model.head_format
        return (
            stored if stored and self.given_weight_dtype in (None, stored.dtype) else PLAIN[self.wide_dtype]
        )

    def gemm_dtypes(self, stored: Format) -> tuple[str, str]:
        """The type in which activations meet such a weight, and the weight's own."""
        return _gemm_dtypes(stored, self.dtype, self.wide_dtype, self.gpu)

    def scales(self, stored: Format) -> str | None:
        """With no engine, every kernel is the vendor's for the type's usual scales."""
        return stored.scales if self.engine else None

    @cached_property
    def self_quantising(self) -> set[Weight]:
        """The weights whose GEMM, in this engine, starts by quantising its own input."""
        choice = KernelChoice(engine=self.engine, in_model_graph=True)
        weights = (weight for its in self.weights.values() for weight in its.values())
        return {weight for weight in weights if quantiser(Gemm(1, *weight), self.gpu, choice)}

    @cached_property
    def weights(self) -> dict[Layer, dict[str, Weight]]:
        """Each kind of layer's matrices, by name."""

        def weight(kind: Layer, name: str, matrix: Matrix) -> Weight:
            stored = self.format(kind, name) if matrix.quantised else PLAIN[self.wide_dtype]
            return Weight(matrix.n, matrix.k, *self.gemm_dtypes(stored), matrix.batch, self.scales(stored))

        shares = {kind: kind.matrices(self.model.hidden, self.tp_of(kind)) for kind in self.model.kinds}
        return {kind: {name: weight(kind, name, its[name]) for name in its} for kind, its in shares.items()}

    def state_bytes(self, kind: Layer) -> int:
        """Of one sequence, in one layer."""
        tp = self.attention_tp
        if not (self.engine and isinstance(kind, LinearAttention)):
            return kind.state_bytes(tp)
        size = int(ELEMENT_BYTES[self.wide_dtype])
        state_size = size if self.memory_rules.narrow_state and not kind.fp32_state else 4
        return state_size * kind.state_values(tp) + size * kind.conv_channels(tp) * max(
            0, kind.conv_width - 1
        )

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
    model, dtype, engine = load_model(model), given["dtype"], load_engine(given["engine"])
    weight_dtype = given["weight_dtype"]
    if weight_dtype in FP4_SCHEMES:
        stored = {its.scales for kind in model.kinds for _, its in kind.formats}
        if weight_dtype in stored and (engine or weight_dtype == "nvfp4"):  # it names the checkpoint as it is
            weight_dtype = None
        elif weight_dtype == "mxfp4":
            weight_dtype = "fp4"
    return _deployment(
        id(model),
        model,
        load_gpu(gpu),
        given["tp"],
        given["pp"],
        given["ep"],
        given["dp_attention"],
        dtype,
        weight_dtype,
        given["kv_dtype"]
        or model.kv_dtype
        or ("fp8" if weight_dtype == "nvfp4" else None)
        or (dtype if ELEMENT_BYTES[dtype] > 1 or dtype == "fp8" else "bf16"),
        parse_routing(given["routing"]),
        given["impl"],
        engine,
        options.get("memory_fraction"),
        given["weight_bytes"],
        given["network"] or NETWORK_GBPS,
    )


@lru_cache(maxsize=64)
def _deployment(identity: int, *fields: Any) -> Deployment:
    """Steps of one deployment share what it has worked out. Equal models can differ in their caveats."""
    return Deployment(*fields)


def _narrower(dtype: str, stored: str | None) -> str:
    return stored if stored and ELEMENT_BYTES[stored] <= ELEMENT_BYTES[dtype] else dtype


def _format(stored: Format | None, given: str | None, dtype: str) -> Format:
    wanted = given or _narrower(dtype, stored.dtype if stored else None)
    return stored if stored and stored.dtype == wanted else PLAIN[wanted]


@lru_cache(maxsize=256)
def _gemm_dtypes(stored: Format, dtype: str, wide_dtype: str, gpu: Gpu) -> tuple[str, str]:
    """A narrow `dtype` also narrows the activations of weights that have that type."""
    narrow = dtype if dtype == stored.dtype and dtype in ("fp8", "int8", "fp4") else stored.activations
    if narrow not in ("fp8", "int8", "fp4") or not has_tensor_cores(gpu, narrow):
        return wide_dtype, stored.sized_dtype
    return stored.sized_dtype if narrow == stored.dtype else narrow, stored.sized_dtype
