"""Launch compiled kernels on torch's current stream.

numba's own launcher cannot pass tensor maps by value, overlap a launch with the kernel before it, or
allow a block more than 48 KB of shared memory, so launches go straight to the CUDA driver.
"""

import ctypes
import functools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from cuda.bindings import driver as cu

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu, load_gpu
from tilecast.kernels.compiler import HOPPER, TENSOR_MAP_BYTES, Capability, Kernel, cached_cubin
from tilecast.kernels.language import float32, int32

Tensor: TypeAlias = Any  # torch is optional, so its types are not named

DTYPES = {"torch.bfloat16": "bf16", "torch.float16": "fp16"}
LARGEST_GRID = (2**31 - 1, 65535, 65535)


@dataclass(frozen=True)
class Device:
    index: int
    name: str
    capability: Capability
    sms: int
    smem_bytes: int  # the most that one block may have

    @functools.cached_property
    def profile(self) -> Gpu:
        """The model's picture of this GPU: its own if built in, or else its nearest relative's."""
        try:
            gpu = load_gpu(self.name)
        except InputError:
            # What decides the choice of tiles is wgmma, and the size of shared memory.
            gpu = load_gpu(
                "h100" if self.capability == HOPPER else "a100" if self.smem_bytes > 2**17 else "l40s"
            )
        return gpu if gpu.sms == self.sms else load_gpu(gpu, {"sms": self.sms})


@functools.cache
def device_at(index: int) -> Device:
    import torch

    gpu = torch.cuda.get_device_properties(index)
    capability = (gpu.major, gpu.minor)
    return Device(index, gpu.name, capability, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


def launch(
    kernel: Kernel, grid: Sequence[int], *arguments: Any, tensor_maps: bytes = b"", overlap: bool = True
) -> None:
    """Queues a kernel. Its first argument is a 16-bit tensor, which decides the GPU and the type.

    Without `overlap`, neither it nor any later kernel starts before all earlier work is done.
    """
    import torch

    device = device_at(arguments[0].device.index)
    blocks = (*grid, 1, 1)[:3]
    if any(count > most for count, most in zip(blocks, LARGEST_GRID, strict=True)):
        raise InputError(f"a grid of {blocks} blocks is more than CUDA allows; use a smaller batch")
    fields = [tensor_maps] if tensor_maps else []
    for argument, kind in zip(arguments, kernel.signature, strict=True):
        fields += _fields(argument, kind)
    pointers = (ctypes.c_char_p * len(fields))(*fields)

    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
    config.sharedMemBytes = kernel.smem_bytes
    config.hStream = cu.CUstream(torch.cuda.current_stream(device.index).cuda_stream)
    if overlap and device.capability >= HOPPER:
        config.attrs, config.numAttrs = [_early_start()], 1
    _checked(cu.cuCtxPushCurrent(_context(device)))
    try:
        function = _load(kernel, DTYPES[str(arguments[0].dtype)], device)
        _checked(cu.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0))
    finally:
        _checked(cu.cuCtxPopCurrent())


def tensor_map(x: Tensor, rows: int) -> bytes:
    """Tells Hopper's copy engine how to fetch `rows` tokens of one head, 64 columns at a time, swizzled."""
    # An axis of one element may carry any stride, but the driver checks them all.
    strides = [x.stride(axis) * x.itemsize if x.shape[axis] > 1 else 16 for axis in (2, 1, 0)]
    _checked(cu.cuCtxPushCurrent(_context(device_at(x.device.index))))
    try:
        encoded = _checked(
            cu.cuTensorMapEncodeTiled(
                cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
                x.ndim,
                x.data_ptr(),
                [cu.cuuint64_t(size) for size in reversed(x.shape)],
                [cu.cuuint64_t(stride) for stride in strides],
                [cu.cuuint32_t(size) for size in (64, 1, rows, 1)],
                [cu.cuuint32_t(1)] * x.ndim,
                cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
    finally:
        _checked(cu.cuCtxPopCurrent())
    return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)


def _fields(argument: Any, kind: Any) -> Iterator[bytes]:
    """An argument as numba's kernels take it. None stands for an array that the kernel will not touch."""
    if kind in (int32, float32):
        yield struct.pack("i" if kind == int32 else "f", argument)
        return
    numbers = [0] * (5 + 2 * kind.ndim)
    if argument is not None:
        strides = (stride * argument.itemsize for stride in argument.stride())
        numbers[2:] = argument.numel(), argument.itemsize, argument.data_ptr(), *argument.shape, *strides
    yield from (struct.pack("q", number) for number in numbers)


@functools.cache
def _context(device: Device) -> Any:
    """The primary context, which is torch's too."""
    return _checked(cu.cuDevicePrimaryCtxRetain(_checked(cu.cuDeviceGet(device.index))))


@functools.cache
def _load(kernel: Kernel, dtype: str, device: Device) -> Any:
    if kernel.smem_bytes > device.smem_bytes:
        raise InputError(
            f"these tiles need {kernel.smem_bytes:,} bytes of shared memory, and a block on {device.name} "
            f"may have {device.smem_bytes:,}; choose smaller `tiles`"
        )
    module = _checked(cu.cuModuleLoadData(cached_cubin(kernel, dtype, device.capability)))
    function = _checked(cu.cuModuleGetFunction(module, kernel.name.encode()))
    limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(cu.cuFuncSetAttribute(function, limit, kernel.smem_bytes))
    return function


@functools.cache
def _early_start() -> Any:
    """Programmatic dependent launch: see `ptx.await_inputs`."""
    attribute = cu.CUlaunchAttribute()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


def _checked(reply: tuple[Any, ...]) -> Any:
    status, *values = reply
    if status != cu.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"The CUDA driver reported {status.name}.")
    return values[0] if values else None
