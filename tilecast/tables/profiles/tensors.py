"""The tensors among an operation's arguments, as torch.profiler records them."""

import math
from typing import NamedTuple

from tilecast.tables.profiles.trace import Op

# C++ names of element types: our name for each, and its bytes.
TYPES = {
    "c10::BFloat16": ("bf16", 2),
    "c10::Half": ("fp16", 2),
    "float": ("fp32", 4),
    "double": ("fp64", 8),
    "bool": ("bool", 1),
    "signed char": ("int8", 1),
    "unsigned char": ("uint8", 1),
    "short int": ("int16", 2),
    "int": ("int32", 4),
    "long int": ("int64", 8),
    "long": ("int64", 8),
    **{f"c10::Float8_{form}": ("fp8", 1) for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
}


class Tensor(NamedTuple):
    dims: tuple[int, ...]
    dtype: str
    element_bytes: int
    strides: tuple[int, ...] = ()

    def __str__(self) -> str:
        return "x".join(map(str, self.dims))

    @property
    def elements(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> int:
        """A dimension that is expanded, and so has no stride, is stored once."""
        strides = self.strides or self.dims
        return self.element_bytes * math.prod(n for n, step in zip(self.dims, strides, strict=True) if step)


def tensor_at(op: Op, index: int) -> Tensor:
    """A LookupError if that argument is no tensor of a known type."""
    return Tensor(op.dims[index], *TYPES[op.types[index]], op.strides[index] if op.strides else ())


def tensors_of(op: Op) -> list[Tensor]:
    """Without the scalars."""
    return [tensor_at(op, index) for index, name in enumerate(op.types) if name in TYPES and op.dims[index]]


def shape_of(op: Op) -> str:
    """As in "4x2048x4096, 4096 bf16"."""
    tensors = tensors_of(op)[:3]
    sizes, dtypes = (dict.fromkeys(map(part, tensors)) for part in (str, lambda tensor: tensor.dtype))
    return f"{', '.join(sizes)} {'/'.join(dtypes)}".strip()
