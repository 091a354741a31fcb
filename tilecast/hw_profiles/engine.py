"""A serving engine as data: its attention backends, its budgets, its memory rules and its host's costs."""

import re
from functools import cache, lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from tilecast.errors import MAX_SIZE, InputError, unknown
from tilecast.hw_profiles.architectures import ARCHITECTURES, Capability
from tilecast.hw_profiles.constants import HostCosts, Table
from tilecast.hw_profiles.engine_memory import EngineMemory, Layouts
from tilecast.hw_profiles.families import kernel_constants
from tilecast.hw_profiles.reading import checked, is_path, read_profile
from tilecast.hw_profiles.schema import Bytes, Count, Gpu

ENGINE_FOLDER = Path(__file__).parent / "engines"
ENGINES = tuple(sorted(path.stem for path in ENGINE_FOLDER.glob("*.toml")))

# By architecture. One number serves them all.
Costs = Annotated[
    dict[str, Annotated[float, Field(ge=0, le=1e6)]],
    BeforeValidator(lambda us: us if isinstance(us, dict) else dict.fromkeys(ARCHITECTURES, us)),
    Field(min_length=1),
]


Dtype = Literal["bf16", "fp16", "fp8", "int8", "int4", "fp4"]


class Rule(Table):
    """An entry of a list, of which the first that matches applies."""

    capability: Capability | None = None
    min_hbm_capacity: Bytes = 0

    def matches(self, gpu: Gpu) -> bool:
        return gpu.hbm_capacity >= self.min_hbm_capacity and (not self.capability or gpu.has(self.capability))


class Budget(Rule):
    chunk_size: Count = Field(gt=0)  # tokens in a step
    max_seqs: Count = Field(gt=0)


class Backend(Rule):
    impl: str
    latent: bool = False  # it is for MLA, and for nothing else
    kv_dtype: Literal["bf16", "fp16", "fp8"] | None = None
    max_q_len: int = Field(MAX_SIZE, gt=0)
    max_kv_len: int = Field(MAX_SIZE, gt=0)
    max_page_size: int = Field(MAX_SIZE, gt=0)
    max_group: int = Field(MAX_SIZE, gt=0)
    head_dims: tuple[Count, ...] = ()
    windows: bool = True
    sinks: bool = True
    page_size: Count = Field(0, ge=0)  # no condition: this backend's pages, if they differ from the engine's


class Fa3Build(Table):
    """How the engine builds and calls FlashAttention-3."""

    family: str = "fa3"
    plans_once: bool = False  # the tile scheduler runs once in a step, for all layers
    sorts_batch: bool = True  # the scheduler puts long sequences first
    two_level_fp8: bool = False  # each step's fp8 products are added to a second accumulator
    graph_tokens: Count = Field(0, ge=0)  # decode steps of up to so many tokens are captured in a graph,
    graph_splits: Count = Field(0, ge=0)  # whose buffers allow this many splits

    @field_validator("family")
    @classmethod
    def _known(cls, family: str) -> str:
        families = kernel_constants(next(iter(ARCHITECTURES)))
        if family not in (builds := [name for name in families if f"{name}-decode" in families]):
            raise unknown("build", family, builds)
        return family


class EngineAttention(Table):
    page_size: Count = Field(gt=0)
    kv_write: Literal["block-per-token", "streamed"] = "streamed"
    backends: tuple[Backend, ...] = ()
    splits_phases: tuple[str, ...] = ()  # backends that run a mixed step's prompts and decodes apart
    fuses_fp8_casts: bool = True  # on Blackwell, into the kernel that writes the queries
    fa3: Fa3Build = Field(default_factory=Fa3Build)


class Product(Rule):
    """The kernel of a GEMM or an expert layer. With no `weight_dtypes`, they have the activations' type."""

    impl: str | None = None  # None is the GPU's usual one
    dtypes: tuple[Dtype, ...] = ()
    weight_dtypes: tuple[Dtype, ...] = ()
    scales: tuple[Literal["tensor", "channel", "block", "nvfp4", "mxfp4"], ...] = ()
    max_rows: int = Field(MAX_SIZE, gt=0)
    in_models: bool = True  # else the rule is only for a layer on its own
    # The rest are no conditions.
    quantiser: Literal["per-token", "streamed", "staged", "inductor", "whole-input", "none"] | None = None
    block_k: Count = Field(0, ge=0)  # the step of CUTLASS's tall tiles, where the engine's build differs
    fuses: bool = False  # in a model, the norm or activation before it quantises its input
    tiles: Literal["tuned", "vllm", "sglang"] | None = None  # of Triton's expert kernel
    widens_weights: bool = False  # to 16 bits, when it loads them


class TunedLayer(Table):
    """A range of 16-bit expert layers for which the engine ships tuned tiles."""

    max_experts: Count = Field(gt=0)
    min_width: Count = Field(1, gt=0)
    max_width: Count = Field(gt=0)
    gpus: tuple[str, ...] = ()  # it looks them up by the device's name

    def covers(self, experts: int, width: int, gpu: Gpu) -> bool:
        named = not self.gpus or gpu.name in self.gpus
        return named and experts <= self.max_experts and self.min_width <= width <= self.max_width


class Products(Table):
    gemms: tuple[Product, ...] = ()
    experts: tuple[Product, ...] = ()
    tuned_layers: tuple[
        TunedLayer, ...
    ] = ()  # the others get SGLang's small tiles. With none, all are tuned.


class Scheduler(Table):
    runs_ahead: bool = True  # it prepares a step while the GPU runs the one before
    ahead_since: tuple[int, ...] = ()  # the first release that did so by default
    mixes_phases: bool = True  # else a step with prompts has no decodes
    graph_tokens: Count = Field(512, ge=0)  # the largest step that is captured in a graph
    piecewise: bool = True  # steps with prompts are captured too, in pieces between the attention calls
    piecewise_drafts: bool = False  # a draft model runs in such pieces too, and stops it from running ahead
    cache_page_size: Count = Field(16, gt=0)  # tokens that it allocates, and finds again, together


class Fusions(Table):
    """Work that an engine hides inside other kernels, or beside them, from Hopper on."""

    allreduce_norm_bytes: Bytes = 0  # an all-reduce up to this size also adds the residual and normalises
    shared_expert_tokens: Count = Field(0, ge=0)  # up to so many, a shared expert runs on a second stream
    router_tokens: Count = Field(0, ge=0)  # up to so many, a router has a small kernel of its own
    mxfp4_takes_fp8: bool = False  # with fp4 tensor cores, MXFP4 experts' activations are cast to MXFP8


class Host(Table):
    checked_on: tuple[str, ...] = ()  # GPUs whose published requests check these costs
    layer_us: Costs
    sequence_us: Costs
    graph_launch_us: Costs
    # Those that a file leaves out are vLLM's.
    step_us: Costs = Field(default_factory=dict)
    schedule_us: Costs = Field(default_factory=dict)
    piecewise_layer_us: Costs = Field(default_factory=dict)
    eager_step_us: Costs = Field(default_factory=dict)
    eager_launch_us: Costs = Field(default_factory=dict)
    eager_experts_us: Costs = Field(default_factory=dict)
    draft_us: Costs = Field(default_factory=dict)
    request_us: Costs = Field(default_factory=dict)
    prompt_token_us: Costs = Field(default_factory=dict)
    reply_us: Costs = Field(default_factory=dict)
    transit_us: Costs = Field(default_factory=dict)
    crowding_us: Costs = Field(default_factory=dict)

    @field_validator(*HostCosts.model_fields)
    @classmethod
    def _known(cls, costs: dict[str, float]) -> dict[str, float]:
        if stray := costs.keys() - ARCHITECTURES.keys():
            raise unknown("architecture", min(stray), ARCHITECTURES)
        return costs


class Engine(Table):
    name: str  # a built-in's name, or a file's path
    title: str = Field(min_length=1)
    release: str = ""  # that the file describes
    capability: Capability | None = None  # without which a GPU cannot run it
    budgets: tuple[Budget, ...]
    attention: EngineAttention
    products: Products = Field(default_factory=Products)
    fusions: Fusions = Field(default_factory=Fusions)
    memory: EngineMemory
    layouts: Layouts = Field(default_factory=Layouts)
    scheduler: Scheduler = Field(default_factory=Scheduler)
    host: Host

    @field_validator("budgets")
    @classmethod
    def _cover_every_gpu(cls, budgets: tuple[Budget, ...]) -> tuple[Budget, ...]:
        if not budgets or budgets[-1].capability or budgets[-1].min_hbm_capacity:
            raise InputError("the last one must have no condition, so that every GPU has one")
        return budgets

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"<Engine: {self.name}>"

    def __str__(self) -> str:
        """What `engine` takes to get it again."""
        earlier = self.name in ENGINES and self.release != builtin_engine(self.name).release
        return f"{self.name}-{self.release}" if earlier else self.name

    def runs_on(self, gpu: Gpu) -> bool:
        return not self.capability or gpu.has(self.capability)

    def budget(self, gpu: Gpu) -> Budget:
        return next(budget for budget in self.budgets if budget.matches(gpu))

    def host_us(self, gpu: Gpu, cost: str) -> float:
        """One of HostCosts. What a GPU's file measured for this engine comes first."""
        if (measured := getattr(gpu.host.get(self.name), cost, None)) is not None:
            return float(measured)
        costs: dict[str, float] = getattr(self.host, cost) or getattr(builtin_engine("vllm").host, cost)
        return costs[gpu.arch.nearest(costs)]


EngineLike = Engine | str | Path


def load_engine(engine: EngineLike | None) -> Engine | None:
    """A built-in engine, whose name may have a version after it, or a TOML file. "none" is no engine."""
    if engine is None or isinstance(engine, Engine):
        return engine
    if engine in ENGINES:
        return builtin_engine(engine)
    if is_path(engine):
        return read_profile(Path(engine), lambda keys: _from_file(keys | {"name": str(engine)}))
    if (text := str(engine).strip().lower()) in ("", "none"):
        return None
    if name := next((name for name in ENGINES if text.startswith(name)), None):
        return _as_released(name, tuple(map(int, re.findall(r"[0-9]{1,4}", text)[:3])))
    raise unknown("`engine`", text, (*ENGINES, "a TOML file"))


@cache
def builtin_engine(name: str) -> Engine:
    return read_profile(ENGINE_FOLDER / f"{name}.toml", lambda keys: checked(Engine, keys | {"name": name}))


@lru_cache(maxsize=16)
def _as_released(name: str, version: tuple[int, ...]) -> Engine:
    """Of all that differs between releases, only scheduling a step ahead is modelled."""
    engine = builtin_engine(name)
    if not version or version >= engine.scheduler.ahead_since:
        return engine
    scheduler = engine.scheduler.model_copy(update={"runs_ahead": False})
    return engine.model_copy(update={"scheduler": scheduler, "release": ".".join(map(str, version))})


def _from_file(keys: dict[str, Any]) -> Engine:
    engine = checked(Engine, keys)
    if any(engine.host == builtin_engine(name).host for name in ENGINES):
        return engine
    # The timings that checked a built-in engine's costs say nothing of other ones.
    return engine.model_copy(update={"host": engine.host.model_copy(update={"checked_on": ()})})
