"""The kinds of question: for each, its marker column, the call that answers it and the keys of its result."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

from tilecast.model import calls
from tilecast.tables import records
from tilecast.tables.inputs import INPUTS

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
    results: Mapping[str, Callable[[Any], Any]]  # each key, and how to read it from the call's result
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


ATTENTION = Kind("attention", "q_heads", calls.attention, records.KERNEL, not_columns=("regs",))
MOE = Kind("MoE layers", "experts", calls.experts, records.KERNEL)
COLLECTIVE = Kind("collectives", "op", calls.collective, records.KERNEL)
GEMM = Kind("GEMM", "m", calls.gemm, records.KERNEL)
OCCUPANCY = Kind("occupancy", "threads", calls.occupancy, records.OCCUPANCY)

# A table is of the first kind whose marker column it has.
KINDS = (ATTENTION, MOE, COLLECTIVE, GEMM, OCCUPANCY)
