"""How a matrix is stored, and the type in which activations meet it."""

from typing import NamedTuple

from tilecast.model.dtypes import ELEMENT_BYTES


class Format(NamedTuple):
    """Every `group` values along K, in each of `rows` rows, share `group_bytes` of scale and zero.

    With no group there is a scale per row or per tensor, which is too small to count.
    """

    dtype: str
    bits: int
    activations: str | None = None  # None is weight-only
    group: int = 0
    group_bytes: float = 0
    rows: int = 1
    per_channel: bool = False  # of fp8 with no group: a scale for each row, and not one for the tensor

    @property
    def element_bytes(self) -> float:
        return self.bits / 8 + (self.group_bytes / (self.group * self.rows) if self.group else 0)

    @property
    def sized_dtype(self) -> str:
        """The type to time it as: `dtype`, with its own size where that is not the usual one."""
        usual = self.dtype == "fp8" or self.element_bytes == ELEMENT_BYTES[self.dtype]
        return self.dtype if usual else f"{self.dtype}:{8 * self.element_bytes:g}"

    @property
    def scales(self) -> str | None:
        """As `gemm` takes them. Integers in groups have no such choice."""
        if self.dtype == "fp4":
            return "nvfp4" if self.group == 16 else "mxfp4"
        if self.dtype == "fp8":
            return "block" if self.group else "channel" if self.per_channel else "tensor"
        return "channel" if self.dtype == "int8" and not self.group else None

    @property
    def name(self) -> str:
        if self.group_bytes == 1 and (standard := _STANDARDS.get((self.dtype, self.group))):
            return standard
        return f"int{self.bits}" if self.dtype.startswith("int") else self.dtype


_STANDARDS = {("fp4", 16): "NVFP4", ("fp4", 32): "MXFP4", ("fp8", 32): "MXFP8"}

# What a type's bare name stands for.
PLAIN = {
    "bf16": Format("bf16", 16),
    "fp16": Format("fp16", 16),
    "fp32": Format("fp32", 32),
    "fp8": Format("fp8", 8, "fp8"),
    "int8": Format("int8", 8),
    "int4": Format("int4", 4, group=128, group_bytes=2.5),
    "fp4": Format("fp4", 4, group=32, group_bytes=1),
}
