"""What a GPU generation fixes: how it allots registers and shared memory, and which kernels it runs."""

from typing import Literal, NamedTuple


class Architecture(NamedTuple):
    vendor: Literal["nvidia", "amd"]
    default_impl: str
    reference_gpu: str  # lends its figures to a profile that has no `base`
    # Where a kernel family has no constants for this architecture, it takes the first of these that has.
    relatives: tuple[str, ...]
    max_regs: int = 256  # a thread
    regs_granule: int = 8
    smem_granule_bytes: int = 128
    smem_reserved_bytes: int = 1024  # a block
    merged_reads: float = (
        0.0  # of the reads that neighbouring SMs make of a line at once, those L2 never sees
    )


ARCHITECTURES = {
    "ampere": Architecture("nvidia", "fa2", "a100-sxm-80gb", ("ada", "hopper")),
    "ada": Architecture("nvidia", "fa2", "l40s", ("ampere", "hopper")),
    "hopper": Architecture("nvidia", "fa3", "h100-sxm", ("ampere",), merged_reads=0.4),
    "blackwell": Architecture("nvidia", "fa4", "b200", ("hopper", "ampere")),
    "cdna2": Architecture("amd", "ck", "mi210", ("cdna3", "ampere"), 512, 8, 512, 0),
    "cdna3": Architecture("amd", "aiter", "mi300x", ("ampere", "hopper"), 512, 8, 512, 0),
    "rdna3": Architecture("amd", "ck", "rx-7900-xtx", ("cdna3", "ampere"), 256, 24, 512, 0),
}
