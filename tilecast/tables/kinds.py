"""The kinds of question: for each, its marker column, the call that answers it and the keys of its result."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, get_args

from tilecast.model import calls
from tilecast.tables import records
from tilecast.tables.inputs import INPUTS
from tilecast.tables.records import Record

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

    def settled(self, result: Any) -> Record:
        """The inputs whose default depends on the question, as the model settled them."""
        settled = {}
        for source in (getattr(result, "workload", None), getattr(result, "deployment", None), result):
            settled |= {name: getattr(source, name) for name in self._open if hasattr(source, name)}
        return settled

    @cached_property
    def _open(self) -> list[str]:
        return [name for name, default in self.defaults.items() if default is None]


MLA = Kind("MLA", "latent_dim", calls.mla)
ATTENTION = Kind("attention", "q_heads", calls.attention, not_columns=("regs",))
MOE = Kind("MoE layers", "experts", calls.experts)
COLLECTIVE = Kind("collectives", "op", calls.collective)
GEMM = Kind("GEMM", "m", calls.gemm)
OCCUPANCY = Kind(
    "occupancy", "threads", calls.occupancy, records.OCCUPANCY, records.occupancy_detail, "-occupancy"
)

# A table is of the first kind whose marker column it has.
KINDS = (MLA, ATTENTION, MOE, COLLECTIVE, GEMM, OCCUPANCY)
