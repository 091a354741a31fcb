"""Number formats: their names, their sizes, and how fast a GPU multiplies them."""

from tilecast.errors import unknown
from tilecast.hw_profiles import Gpu


class _Sizes(dict[str, float]):
    def __missing__(self, dtype: str) -> float:
        """A type with scales of its own size states its bits per value, as in "fp4:4.5"."""
        base, _, bits = dtype.partition(":")
        if base not in self or not bits:
            raise KeyError(dtype)
        return float(bits) / 8


ELEMENT_BYTES = _Sizes(
    {
        "bf16": 2.0,
        "fp16": 2.0,
        "fp32": 4.0,
        "fp8": 1.0,
        "int8": 1.0,
        "int4": 0.5 + 2.5 / 128,  # AWQ and GPTQ: a 16-bit scale and a 4-bit zero for 128 values
        "fp4": 0.5 + 1 / 32,  # MXFP4: an 8-bit scale for 32 values
    }
)

_SPELLINGS = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "half": "fp16",
    "float32": "fp32",
    "float8": "fp8",
    "float8_e4m3fn": "fp8",
    "fp8_e4m3": "fp8",
    "fp8_e5m2": "fp8",
    "e4m3": "fp8",
    "awq": "int4",
    "gptq": "int4",
    "mxfp4": "fp4",
}


def parse_dtype(text: str, argument: str = "dtype") -> str:
    """Our name for a format as people write it: BF16, float16, torch.bfloat16, awq."""
    name = str(text).strip().lower().removeprefix("torch.")
    name = _SPELLINGS.get(name, name)
    if name not in ELEMENT_BYTES:
        raise unknown(f"`{argument}`", str(text), ELEMENT_BYTES)
    return name


def output_bytes(dtype: str) -> float:
    """Bytes of one result: products of narrow operands come out in 16 bits."""
    return 4.0 if dtype == "fp32" else 2.0


def has_tensor_cores(gpu: Gpu, dtype: str) -> bool:
    return dtype in ("bf16", "fp16") or _speedup(gpu, dtype) > 0


def matrix_flops_per_clock(gpu: Gpu, dtype: str) -> float:
    """One SM's rated rate. A narrow format with no hardware of its own is widened to 16 bits."""
    if dtype in ("bf16", "fp16"):
        return gpu.tensor_flops_per_clock
    if dtype == "fp32":
        return gpu.vector_flops_per_clock
    return gpu.tensor_flops_per_clock * (_speedup(gpu, dtype) or 1)


def _speedup(gpu: Gpu, dtype: str) -> float:
    return getattr(gpu, f"{dtype.partition(':')[0]}_speedup", 0)


def peak_flops(gpu: Gpu, dtype: str) -> float:
    """The whole GPU's rated FLOPs a second."""
    clock = gpu.clock if dtype == "fp32" else gpu.tensor_clock
    return gpu.sms * matrix_flops_per_clock(gpu, dtype) * clock
