"""Number formats: their names, their sizes, and how fast a GPU multiplies them."""

from tilecast.errors import InputError, unknown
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

# Each way of scaling, and the weights that it applies to. The first that names a type is its usual one.
SCALES = {
    "tensor": ("fp8", "int8"),
    "channel": ("fp8", "int8"),
    "block": ("fp8",),
    "mxfp4": ("fp4",),
    "nvfp4": ("fp4",),
}
FP4_SCHEMES = ("mxfp4", "nvfp4")  # as a weights' type, each is fp4 with those scales
NVFP4 = "fp4:4.5"  # an 8-bit scale for 16 values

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
    if argument == "weight_dtype" and name in FP4_SCHEMES:
        return name
    name = _SPELLINGS.get(name, name)
    if name not in ELEMENT_BYTES:
        raise unknown(f"`{argument}`", str(text), ELEMENT_BYTES)
    return name


def base_dtype(dtype: str) -> str:
    return dtype.partition(":")[0]


def usual_scales(weight_dtype: str) -> str | None:
    return next((name for name, dtypes in SCALES.items() if base_dtype(weight_dtype) in dtypes), None)


def scaled(weight_dtype: str, scales: str | None) -> tuple[str, str | None]:
    """The weights' type and their scales, which must suit each other."""
    if weight_dtype in FP4_SCHEMES:
        weight_dtype, scales = "fp4", scales or ("nvfp4" if weight_dtype == "nvfp4" else None)
    if scales and weight_dtype not in SCALES[scales]:
        raise InputError(
            f"`scales` {scales} needs {' or '.join(SCALES[scales])} weights, and these are {weight_dtype}; "
            "give `dtype` or `weight_dtype`"
        )
    return weight_dtype, scales


def sized(dtype: str, weight_dtype: str, scales: str | None) -> tuple[str, str]:
    """The two types, with the size that their scales give them."""
    if scales != "nvfp4":
        return dtype, weight_dtype
    return NVFP4 if dtype == "fp4" else dtype, NVFP4 if weight_dtype == "fp4" else weight_dtype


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
    return getattr(gpu, f"{base_dtype(dtype)}_speedup", 0)


def peak_flops(gpu: Gpu, dtype: str) -> float:
    """The whole GPU's rated FLOPs a second."""
    clock = gpu.clock if dtype == "fp32" else gpu.tensor_clock
    return gpu.sms * matrix_flops_per_clock(gpu, dtype) * clock
