"""The GPU profile. Capacities are held in bytes, rates a second and clocks in hertz.

"SM" also stands for an AMD CU, "warp" for a wave, and "HBM" for whatever memory the card has.
"""

import re
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tilecast.errors import InputError
from tilecast.hw_profiles.architectures import ARCHITECTURES, Architecture, Capability
from tilecast.hw_profiles.constants import Accuracy, HostCosts, KernelConstants, Measured, Table
from tilecast.hw_profiles.units import BANDWIDTH, CAPACITY, FLOP_RATE, FREQUENCY, NUMBER, POWER, Dimension

NODE_GPUS = 8
_BRAND = re.compile("(NVIDIA|AMD|GeForce|Instinct|Radeon) ")

Count = Annotated[int, NUMBER, BeforeValidator(NUMBER.parse), Field(le=2**20)]
Number = Annotated[float, NUMBER, BeforeValidator(NUMBER.parse), Field(le=1e9)]
Bytes = Annotated[int, CAPACITY, BeforeValidator(lambda size: round(CAPACITY.parse(size))), Field(le=2**60)]
Bandwidth = Annotated[float, BANDWIDTH, BeforeValidator(BANDWIDTH.parse), Field(le=1e21)]
Hertz = Annotated[float, FREQUENCY, BeforeValidator(FREQUENCY.parse), Field(le=1e15)]
Watts = Annotated[float, POWER, BeforeValidator(POWER.parse)]


def _figure(meaning: str) -> Any:
    return Field(gt=0, description=meaning)


def _optional(meaning: str) -> Any:
    return Field(0, ge=0, description=f"{meaning}; 0 for none")


# Each chip rate is SMs x a per-SM figure x a clock. Setting one sets its per-SM figure.
CHIP_RATES: dict[str, tuple[str, str, Dimension]] = {
    "tensor_rate": ("tensor_flops_per_clock", "tensor_clock", FLOP_RATE),
    "vector_rate": ("vector_flops_per_clock", "clock", FLOP_RATE),
    "sram_bandwidth": ("sram_bytes_per_clock", "clock", BANDWIDTH),
    "l2_bandwidth": ("l2_bytes_per_clock", "clock", BANDWIDTH),
}


class Gpu(Table):
    """One GPU: its rated figures, and apart from them what was measured and fitted."""

    name: str = Field(min_length=1)
    title: str = ""
    architecture: str
    sources: dict[str, str] = Field(default_factory=dict)

    sms: Count = _figure("streaming multiprocessors")
    clock: Hertz = _figure("boost clock")
    tensor_clock_ratio: Number = _figure("the clock at which tensor peaks are rated, over boost")
    tensor_flops_per_clock: Number = _figure("dense 16-bit FLOPs of one SM, with fp32 accumulation")
    fp8_speedup: Number = _optional("fp8 tensor rate over 16-bit")
    int8_speedup: Number = _optional("int8 tensor rate over 16-bit")
    fp4_speedup: Number = _optional("fp4 tensor rate over 16-bit")
    vector_flops_per_clock: Number = _figure("fp32 FLOPs of one SM's CUDA cores")
    exps_per_clock: Number = _figure("exponentials of one SM")
    power_limit: Watts = _figure("the most board power that it may draw for long, as nvidia-smi sets it")
    tdp: Watts = _figure("the power limit that it is sold with, at which its efficiencies hold")

    hbm_capacity: Bytes = _figure("memory, as the driver reports it")
    hbm_bandwidth: Bandwidth = _figure("memory bandwidth")
    llc_capacity: Bytes = _optional("last-level cache behind L2 (Infinity Cache)")
    llc_bandwidth: Bandwidth = _optional("its bandwidth")
    l2_capacity: Bytes = _figure("L2, all partitions together")
    l2_partitions: Count = _figure("parts of L2, each of which keeps its own copy of shared data")
    l2_bytes_per_clock: Number = _figure("one SM's port to L2")
    sram_bytes_per_clock: Number = _figure("one SM's shared memory")

    smem_per_sm: Bytes = _figure("shared memory of an SM")
    smem_per_block: Bytes = _figure("the most that one block may ask for")
    register_file: Bytes = _figure("registers of an SM")
    warp_size: Count = _figure("threads of a warp")
    max_warps_per_sm: Count = _figure("resident warps")
    max_blocks_per_sm: Count = _figure("resident blocks")

    link_topology: Literal["switch", "mesh", "pcie"] = "pcie"
    link_bandwidth: Bandwidth = _optional("NVLink or xGMI, one way, all links together")
    link_gpus: Count = _optional("GPUs that those links join")
    pcie_bandwidth: Bandwidth = _figure("PCIe, one way")

    measured: Measured
    kernels: dict[str, KernelConstants] = Field(default_factory=dict)  # by family
    host: dict[str, HostCosts] = Field(default_factory=dict)  # by engine, in place of its file's
    # By family and kind of workload. Empty once a figure changes.
    accuracy: dict[str, dict[str, Accuracy]] = Field(default_factory=dict)
    borrowed_from: str = ""  # the GPU that lent its efficiencies, if this one has none of its own
    unstated: tuple[str, ...] = ()  # the figures that a file with no base left to its reference GPU
    overrides: tuple[str, ...] = ()
    file: str = ""  # the profile's whole path, unless it is built in

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        if self.power_limit <= (idle_w := self.measured.idle_power * self.tdp):
            raise InputError(f"power_limit must be over the {idle_w:.0f} W that this GPU draws when idle")
        return self

    def __hash__(self) -> int:
        return self._fingerprint

    def __copy__(self) -> Self:
        copy = super().__copy__()
        copy.__dict__.pop("_fingerprint", None)  # model_copy is about to change some figure
        return copy

    def __getstate__(self) -> dict[str, Any]:
        return Table.__getstate__(self.__copy__())  # another process hashes strings differently

    def __repr__(self) -> str:
        return f"<Gpu: {self.label}, {self.sms} SMs, {BANDWIDTH.format(self.hbm_bandwidth)}>"

    __str__ = __repr__

    @cached_property
    def _fingerprint(self) -> int:
        figures = (getattr(self, name) for name in type(self).model_fields)
        return hash(
            (*(f for f in figures if not isinstance(f, dict)), *self.kernels.values(), *self.host.values())
        )

    @property
    def label(self) -> str:
        """As a headline names it: H100 SXM. A file goes by its name, since it may share its card's title."""
        name = self.name if self.file or not self.title else _BRAND.sub("", self.title)
        return f"{name} with {', '.join(self.overrides)}" if self.overrides else name

    @property
    def arch(self) -> Architecture:
        return ARCHITECTURES[self.architecture]

    def has(self, capability: Capability) -> bool:
        return capability in ARCHITECTURES[self.architecture].capabilities

    @property
    def tensor_clock(self) -> float:
        return self.clock * self.tensor_clock_ratio

    @property
    def tensor_rate(self) -> float:
        return self.sms * self.tensor_flops_per_clock * self.tensor_clock

    @property
    def vector_rate(self) -> float:
        return self.sms * self.vector_flops_per_clock * self.clock

    @property
    def sram_bandwidth(self) -> float:
        return self.sms * self.sram_bytes_per_clock * self.clock

    @property
    def l2_bandwidth(self) -> float:
        return self.sms * self.l2_bytes_per_clock * self.clock

    @property
    def node_gpus(self) -> int:
        """Beyond these, GPUs talk over the network."""
        return max(NODE_GPUS, self.link_gpus)

    def sums_in_switch(self, gpus: int) -> bool:
        """Whether the switch that joins a group of `gpus` can do their all-reduce."""
        linked = self.link_topology == "switch" and self.link_bandwidth > 0 and 2 < gpus <= self.link_gpus
        return linked and self.has("nvlink_sharp")

    def peer_bandwidth(self, gpus: int) -> float:
        """Bytes a second that one of a group of `gpus` can send to the others."""
        if self.link_topology == "pcie" or gpus > self.link_gpus or not self.link_bandwidth:
            return self.pcie_bandwidth
        if self.link_topology == "mesh":  # one link to each peer, so a small group leaves links idle
            return self.link_bandwidth * max(gpus - 1, 1) / max(self.link_gpus - 1, 1)
        return self.link_bandwidth
