"""Refuse, before any launch, whatever the kernels cannot take."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from tilecast.errors import InputError
from tilecast.kernels.driver import DTYPES, Device, Tensor, device_at

AMPERE = (8, 0)
ALIGNMENT_BYTES = 16  # the kernels move 16 bytes at a time
# The kernels count in 32 bits: along any axis, and in bytes across the rows that a block copies at once.
LONGEST_AXIS, WIDEST_ROW_BYTES = 2**29, 2**26
HEAD_AXES = ("batch", "length", "heads", "head_dim")
PAGE_AXES = ("pages", "page_size", "kv_heads", "head_dim")
FP8 = "torch.float8_e4m3fn"


def checked_device(axes: Sequence[str], **tensors: Any) -> Device:
    """The GPU that holds these tensors, if they have such axes and are laid out as the kernels need."""
    first_name, first = next(iter(tensors.items()))
    for name, x in tensors.items():
        _require_axes(name, x, axes)
        if str(x.dtype) not in DTYPES:
            raise InputError(f"`{name}` must be bfloat16 or float16, not {x.dtype}")
        if (x.dtype, x.device) != (first.dtype, first.device):
            raise InputError(
                f"`{name}` is {x.dtype} on {x.device}, but `{first_name}` is {first.dtype} on {first.device}"
            )
        _require_layout(name, x)
    return capable_device(first.device.index)


def capable_device(index: int) -> Device:
    device = device_at(index)
    if device.capability < AMPERE:
        raise InputError(f"the kernels need an Ampere GPU or a later one, not {device.name}")
    return device


def require_shape(name: str, x: Tensor, shape: Sequence[int], why: str) -> None:
    if tuple(x.shape) != tuple(shape):
        raise InputError(f"`{name}` must be {list(shape)} {why}, not {list(x.shape)}")


def require_angles(q: Tensor, **tables: Any) -> None:
    for name, x in tables.items():
        if getattr(x, "device", None) != q.device or str(x.dtype) != "torch.float32":
            raise InputError(f"`{name}` must be a float32 tensor on {q.device}")
        require_shape(name, x, [q.shape[3] // 2], "for the new token's position")
        _require_layout(name, x)


def require_pages(q: Tensor, k_pages: Any, v_pages: Any) -> None:
    for name, x in (("k_pages", k_pages), ("v_pages", v_pages)):
        _require_axes(name, x, PAGE_AXES)
        if x.device != q.device or str(x.dtype) not in (str(q.dtype), FP8):
            raise InputError(
                f"`{name}` must be {q.dtype}, as `q` is, or {FP8}, on {q.device}; "
                f"it is {x.dtype} on {x.device}"
            )
        _require_layout(name, x)
    require_shape("k_pages", k_pages, (*k_pages.shape[:3], q.shape[3]), "to match `q`")
    require_shape("v_pages", v_pages, k_pages.shape, "to match `k_pages`")
    if v_pages.dtype != k_pages.dtype:
        raise InputError(f"`v_pages` is {v_pages.dtype}, but `k_pages` is {k_pages.dtype}")


def require_indices(name: str, x: Any, axes: Sequence[str], q: Tensor) -> None:
    """Their values stay on the GPU, so the kernel itself must survive any of them."""
    _require_axes(name, x, axes)
    if x.device != q.device or str(x.dtype) != "torch.int32":
        raise InputError(f"`{name}` must be torch.int32 on {q.device}, not {x.dtype} on {x.device}")
    require_shape(name, x, (q.shape[0], *x.shape[1:]), "to match `q`")


def require_scales(**scales: Any) -> None:
    for name, scale in scales.items():
        if not (isinstance(scale, Real) and 1e-30 <= float(scale) <= 1e30):
            raise InputError(f"`{name}` must be a plain number from 1e-30 to 1e30, not {scale!r:.60}")


def _require_axes(name: str, x: Any, axes: Sequence[str]) -> None:
    if not getattr(x, "is_cuda", False):
        raise InputError(f"`{name}` must be a torch tensor on an NVIDIA GPU")
    if x.ndim != len(axes):
        raise InputError(f"`{name}` must be [{', '.join(axes)}], not {list(x.shape)}")
    if not all(0 < size <= LONGEST_AXIS for size in x.shape):
        raise InputError(
            f"each axis of `{name}` must be from 1 to {LONGEST_AXIS:,} long, not {list(x.shape)}"
        )


def _require_layout(name: str, x: Tensor) -> None:
    import torch

    if x.requires_grad and torch.is_grad_enabled():
        raise InputError(f"the kernels have no backward pass; detach `{name}`, or use torch.no_grad()")
    if x.shape[-1] * x.itemsize % ALIGNMENT_BYTES:
        multiple = ALIGNMENT_BYTES // x.itemsize
        raise InputError(
            f"the last axis of `{name}` must be a multiple of {multiple} long, not {x.shape[-1]}"
        )
    strides = [x.stride(axis) * x.itemsize if x.shape[axis] > 1 else 0 for axis in range(x.ndim - 1)]
    row_bytes = strides[min(1, x.ndim - 2)] if strides else 0  # between tokens, or a matrix's rows
    misaligned = any(offset % ALIGNMENT_BYTES for offset in (x.data_ptr(), *strides))
    if x.stride(-1) != 1 or misaligned or row_bytes > WIDEST_ROW_BYTES:
        raise InputError(
            f"`{name}` needs a contiguous last axis, and rows that start on {ALIGNMENT_BYTES}-byte "
            "boundaries at most 64 MiB apart; copy it with .clone(memory_format=torch.contiguous_format)"
        )
