"""The kinds of question: for each, its marker column, the call that answers it and the keys of its result."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, wraps
from typing import Any, Unpack, get_args

from tilecast import serving
from tilecast.errors import require_choice
from tilecast.explain.remedies import Ask
from tilecast.hw_profiles import Gpu, load_gpu
from tilecast.model import calls, llm
from tilecast.tables import records
from tilecast.tables.inputs import ANY_GPU, INPUTS
from tilecast.tables.records import Record
from tilecast.tables.sweep import Point

REQUIRED = inspect.Parameter.empty


def defaults_of(call: Callable[..., Any]) -> dict[str, Any]:
    """The inputs that a call takes beside its GPU, each with its default or REQUIRED."""
    defaults: dict[str, Any] = {}
    for name, parameter in inspect.signature(call).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:  # **options: Unpack[a TypedDict]
            defaults |= dict.fromkeys(get_args(parameter.annotation)[0].__annotations__)
        else:
            defaults[name] = parameter.default
    return {name: defaults[name] for name in INPUTS if name in defaults}


@dataclass(frozen=True)
class Kind:
    name: str
    marker: str
    call: Callable[..., Any]
    results: records.Keys = field(default_factory=lambda: records.KERNEL)
    detail: Callable[[Any], Record] = records.kernel_detail
    best_first: str = "time_us"  # what --top ranks by when there is no --sort
    not_columns: Collection[str] = ()  # inputs whose column holds a measurement instead

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return defaults_of(self.call)

    @cached_property
    def columns(self) -> list[str]:
        return [name for name in self.defaults if name not in self.not_columns]

    @cached_property
    def required(self) -> list[str]:
        return [name for name, default in self.defaults.items() if default is REQUIRED]

    @cached_property
    def blank(self) -> Record:
        """Every input at its default, and every result empty."""
        return dict.fromkeys([*self.defaults, *self.results]) | {
            name: default for name, default in self.defaults.items() if default is not REQUIRED
        }

    def ask(self, point: Point) -> Ask:
        return partial(self.call, gpu=point.gpu, **point.arguments)

    def settled(self, result: Any) -> Record:
        """The inputs whose default depends on the question, as the model settled them."""
        deployment = getattr(result, "deployment", None)
        settled: Record = {"model": deployment.model.name} if deployment else {}
        parts = (getattr(result, part, None) for part in ("workload", "speculation", "decode"))
        for source in filter(None, (deployment, *parts, result)):
            for name in self._open:
                if isinstance(value := getattr(source, name, None), str | int | float):
                    settled[name] = value
        return settled

    @cached_property
    def _open(self) -> list[str]:
        return [name for name, default in self.defaults.items() if default is None]


def _step(
    model: str,
    *,
    gpu: Gpu,
    phase: str = "decode",
    batch: int | None = None,
    context: int | None = None,
    **options: Unpack[llm.Options],
) -> llm.Step:
    require_choice("phase", phase, ("decode", "prefill"))
    call = llm.decode if phase == "decode" else llm.prefill
    return call(model, gpu=gpu, batch=batch, context=context, **options)


@wraps(serving.generate)
def _generate(*, gpu: Gpu, price: Mapping[str, float] | None = None, **arguments: Any) -> serving.Generation:
    """As `generate`, but it picks this GPU's price from a list."""
    prices = price or {}
    if prices and not prices.keys() & {gpu.name, ANY_GPU}:
        prices = {load_gpu(name).name: dollars for name, dollars in prices.items()}
    return serving.generate(gpu=gpu, price=prices.get(gpu.name, prices.get(ANY_GPU)), **arguments)


MLA = Kind("MLA", "latent_dim", calls.mla)
ATTENTION = Kind("attention", "q_heads", calls.attention, not_columns=("regs",))
MOE = Kind("MoE layers", "experts", calls.experts)
COLLECTIVE = Kind("collectives", "op", calls.collective)
REQUESTS = Kind(
    "requests", "input_len", _generate, records.REQUESTS, records.requests_detail, "-tokens_per_s"
)
STEP = Kind("model steps", "model", _step, records.STEP, records.step_detail)
GEMM = Kind("GEMM", "m", calls.gemm)
OCCUPANCY = Kind(
    "occupancy", "threads", calls.occupancy, records.OCCUPANCY, records.occupancy_detail, "-occupancy"
)

# A table is of the first kind whose marker column it has.
KINDS = (MLA, ATTENTION, MOE, COLLECTIVE, REQUESTS, STEP, GEMM, OCCUPANCY)

SIMULATED = replace(ATTENTION, results={**records.KERNEL, **records.SIMULATION})
DECODE, PREFILL = replace(STEP, call=llm.decode), replace(STEP, call=llm.prefill)
MEMORY = Kind("memory", "model", llm.memory, records.MEMORY, records.memory_detail, "-max_batch")
