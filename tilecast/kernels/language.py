"""What the kernels add to numba.cuda: inline PTX, addresses, device functions and argument types."""

import re
from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, TypeAlias, TypeVar

import numpy as np

if not hasattr(np, "row_stack"):  # numba-cuda 0.30 looks this up, and NumPy 2.5 removed it
    vars(np)["row_stack"] = np.vstack

from llvmlite import ir
from numba import cuda
from numba.cuda import types
from numba.cuda.extending import intrinsic, register_jitable

__all__ = ["cuda", "float32", "int32", "uint32"]

float32, int32, uint32 = types.float32, types.int32, types.uint32

# A kernel's annotations are its signature. A 16-bit float travels as its bits, whichever kind it is.
Heads: TypeAlias = Annotated[Any, types.Array(types.uint16, 4, "A")]  # [batch, length, heads, head_dim]
Matrix: TypeAlias = Annotated[Any, types.Array(types.uint16, 2, "A")]
Floats1: TypeAlias = Annotated[Any, types.Array(float32, 1, "C")]
Floats3: TypeAlias = Annotated[Any, types.Array(float32, 3, "C")]
Ints1: TypeAlias = Annotated[Any, types.Array(int32, 1, "A")]
Ints2: TypeAlias = Annotated[Any, types.Array(int32, 2, "A")]
Tokens: TypeAlias = Annotated[Any, types.Array(types.int64, 2, "A")]  # [batch, length]
Flags: TypeAlias = Annotated[Any, types.Array(types.uint8, 3, "C")]
Int: TypeAlias = Annotated[int, int32]
Float: TypeAlias = Annotated[float, float32]
Registers: TypeAlias = Any  # a local array, which stays in registers while its loops can be unrolled

P = ParamSpec("P")
R = TypeVar("R")

REGISTER_TYPES = {"h": types.uint16, "r": uint32, "l": types.uint64, "f": float32}


def device(function: Callable[P, R]) -> Callable[P, R]:
    """Lets kernels call a function. It is always inlined, so their constants fold into it."""
    register_jitable(forceinline=True)(function)
    return function


class Operand:
    """One operand of a PTX statement, from a code such as `r`, `=f` or `+f4`.

    The letter is the register's kind. `=` is written and `+` updated. With a count, the operand is
    that many leading elements of a local array; without, a value, which if written is returned.
    """

    def __init__(self, code: str) -> None:
        self.access, self.kind, count = re.split(r"([hrlf])", code)
        self.count = int(count or 0)
        self.returned = self.access == "=" and not self.count
        self.type = REGISTER_TYPES[self.kind]


def statement(text: str, *codes: str, pure: bool = False) -> Callable[..., Any]:
    """A device function for PTX whose operands are $0, $1, ..., the written ones first.

    `HALF` in the text becomes `bf16` or `f16` when the kernel is assembled. The compiler may move or
    drop a `pure` statement; any other keeps its place among statements and memory accesses.
    """
    operands = [Operand(code) for code in codes]
    names: list[str] = []
    constraints: list[str] = []
    ties: list[str] = []  # an updated register is an output, and an input tied to it by number
    for operand in operands:
        numbers = range(len(constraints), len(constraints) + (operand.count or 1))
        listed = ", ".join(f"${number}" for number in numbers)
        names.append(f"{{{listed}}}" if operand.count else listed)
        constraints += [("=" if operand.access else "") + operand.kind] * len(numbers)
        ties += map(str, numbers) if operand.access == "+" else []
    text = re.sub(r"\$(\d+)", lambda match: names[int(match[1])], text)
    constraint = ",".join(constraints + ties + ([] if pure else ["~{memory}"]))
    result_type = next((operand.type for operand in operands if operand.returned), types.void)

    def emit(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        given = ((builder.extract_value(packed[0], i), t) for i, t in enumerate(signature.args[0]))
        read, written = [], []
        updated: list[Any] = []
        for operand in operands:
            if operand.returned:
                continue
            value, value_type = next(given)
            if not operand.count:
                read.append(context.cast(builder, value, value_type, operand.type))
                continue
            data = context.make_array(value_type)(context, builder, value).data
            slots = [builder.gep(data, [ir.IntType(32)(i)]) for i in range(operand.count)]
            read += map(builder.load, slots) if not operand.access else []
            updated += map(builder.load, slots) if operand.access == "+" else []
            written += slots if operand.access else []
        returns = ir.VoidType() if result_type == types.void else context.get_value_type(result_type)
        if written:
            returns = ir.LiteralStructType([slot.type.pointee for slot in written])
        call_type = ir.FunctionType(returns, [value.type for value in read + updated])
        result = builder.asm(call_type, text, constraint, read + updated, not pure)
        for i, slot in enumerate(written):
            builder.store(builder.extract_value(result, i), slot)
        return context.get_dummy_value() if result_type == types.void else result

    def typer(_: Any, *arguments: Any) -> Any:
        return result_type(types.StarArgTuple.from_types(arguments)), emit

    return intrinsic(typer)  # type: ignore[no-any-return]


def _address(_: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return builder.ptrtoint(data, ir.IntType(64))

    return types.int64(array), emit


def _shared_address(_: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        in_shared = builder.addrspacecast(data, ir.PointerType(data.type.pointee, addrspace=3))
        return builder.ptrtoint(in_shared, ir.IntType(32))

    return int32(array), emit


def _divide(_: Any, numerator: Any, denominator: Any) -> Any:
    return int32(int32, int32), lambda _, builder, __, arguments: builder.udiv(*arguments)


divide: Callable[[int, int], int] = intrinsic(_divide)
"""a // b in 32 bits, for a >= 0 and b > 0. Python's own is 64-bit and signed, and costs a subroutine."""

address: Callable[[Any], int] = intrinsic(_address)
"""Where an array's first element lies in global memory."""

shared_address: Callable[[Any], int] = intrinsic(_shared_address)
"""Where a shared array's first element lies in the block's shared memory."""
