"""GPU files of format version 1, whose stalls are in microseconds and whose host costs are kernels."""

from typing import Annotated, Any

from pydantic import Field

from tilecast.hw_profiles.constants import KernelConstants
from tilecast.hw_profiles.engine import builtin_engine
from tilecast.hw_profiles.figures import amend, table_in
from tilecast.hw_profiles.reading import checked
from tilecast.hw_profiles.schema import Gpu

# Its kernel families for host time, and whose cost each now is.
HOST_FAMILIES = {
    "step-layer": ("layer_us", ("vllm", "sglang")),
    "step-sequence": ("sequence_us", ("vllm", "sglang")),
    "vllm-replay": ("graph_launch_us", ("vllm",)),
    "sglang-replay": ("graph_launch_us", ("sglang",)),
}
# In these a step's latency held its one trip to L2, which is now added to it.
ONE_BUFFER = ("combine", "elementwise", "fa2-combine", "fa3-idle", "fa3-scheduler", "vllm-kv-write")


class _Version1(KernelConstants):
    step_latency_us: Annotated[float, Field(ge=0, le=5)] = 0.0
    block_latency_us: Annotated[float, Field(ge=0, le=20)] = 0.0
    refetch_us: Annotated[float, Field(ge=0, le=50)] = 0.0


def with_kernel_tables(gpu: Gpu, keys: dict[str, Any]) -> Gpu:
    """The GPU with a file's `[kernels]` tables, of either version, laid over it."""
    tables = table_in(keys, "kernels")
    for family in tables:
        table = table_in(tables, family)
        if family in HOST_FAMILIES:
            gpu = _with_host_cost(gpu, family, checked(_Version1, table), table_in(keys, "host"))
            continue
        if table.keys() & _Version1.model_fields.keys() - KernelConstants.model_fields.keys():
            table = _in_cycles(gpu, family, checked(_Version1, table, f"kernels.{family}"))
        gpu = amend(gpu, {"kernels": {family: table}})
    return gpu


def _in_cycles(gpu: Gpu, family: str, constants: _Version1) -> dict[str, float]:
    """Each stall less the wait for memory that timing now derives, in today's units and within its bounds."""
    table, l2_us, per_us = (
        constants.model_dump(exclude_unset=True),
        gpu.measured.l2_latency_us,
        gpu.clock / 1e6,
    )
    for old, new, value in (
        (
            "step_latency_us",
            "step_cycles",
            (constants.step_latency_us - l2_us * (family in ONE_BUFFER)) * per_us,
        ),
        ("block_latency_us", "block_cycles", (constants.block_latency_us - 2 * l2_us) * per_us),
        ("refetch_us", "code_fetches", constants.refetch_us / l2_us),
    ):
        if table.pop(old, None) is not None:
            table.setdefault(new, min(max(0.0, value), KernelConstants.model_fields[new].metadata[1].le))
    return table


def _with_host_cost(gpu: Gpu, family: str, constants: _Version1, stated: dict[str, Any]) -> Gpu:
    cost, engines = HOST_FAMILIES[family]
    for name in engines:
        if cost not in table_in(stated, name):
            # Only these two constants moved a launch that did no work.
            given = "setup_us" in constants.model_fields_set
            setup_us = constants.setup_us if given else builtin_engine(name).host_us(gpu, cost)
            gpu = amend(gpu, {"host": {name: {cost: setup_us + constants.block_latency_us}}})
    return gpu
