"""What the attention libraries were compiled for, and how they refuse the rest."""

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.schedules.choice import TILE_OPTIONS, KernelChoice
from tilecast.model.workloads import Attention

MAX_HEAD_DIM = 256
HALF = ("bf16", "fp16")


def needs_generic_kernel(work: Attention, gpu: Gpu, choice: KernelChoice) -> bool:
    """Whether no library has a kernel for this call."""
    too_wide = not work.latent and max(work.head_dim, work.v_head_dim) > MAX_HEAD_DIM
    fp8 = work.dtype == "fp8" and gpu.has("fp8_attention") and work.phase != "backward"
    return choice.has_tiles or bool(work.block_mask) or too_wide or not (work.dtype in HALF or fp8)


def require_compiled(
    impl: str, work: Attention, choice: KernelChoice, fp8: bool = False, max_head_dim: int = MAX_HEAD_DIM
) -> int:
    """The larger of the call's head dims, if the library has a kernel for it."""
    dim = max(work.head_dim, work.v_head_dim)
    if choice.has_tiles:
        option = next(name for name in TILE_OPTIONS if getattr(choice, name) is not None)
        raise InputError(f"{impl} picks its own tiles; `{option}` needs `impl` triton")
    if dim > max_head_dim:
        raise InputError(f"{impl} takes a `head_dim` of up to {max_head_dim}, not {dim}; try `impl` triton")
    if work.dtype not in HALF and not (fp8 and work.dtype == "fp8" and work.phase != "backward"):
        raise InputError(
            f"{impl} has no {work.phase} kernel in `dtype` {work.dtype} on this GPU; try `impl` triton"
        )
    return dim
