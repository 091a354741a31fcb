"""The memory-bound operations of a trace: what each reads and writes, from its arguments and its kernel."""

import json
import math
import re

import numpy as np

from tilecast.errors import require_sizes
from tilecast.explain.diagnosis import Work
from tilecast.model.workloads import Elementwise
from tilecast.tables.profiles.tensors import TYPES, shape_of, tensor_at, tensors_of
from tilecast.tables.profiles.trace import Op

# Operations that work row by row: how many tensors like their first argument they read, and write.
BY_ROW = {
    **dict.fromkeys(("native_layer_norm", "_fused_rms_norm", "rms_norm", "rmsnorm"), (1, 1)),
    **dict.fromkeys(("native_layer_norm_backward", "_fused_rms_norm_backward"), (4, 1)),  # two kernels
    **dict.fromkeys(("fused_add_rms_norm", "fused_add_rmsnorm", "add_rmsnorm"), (2, 2)),
    **dict.fromkeys(("_softmax", "_log_softmax"), (1, 1)),
    **dict.fromkeys(("_softmax_backward_data", "_log_softmax_backward_data"), (2, 1)),
}
STREAMS = {
    "silu_and_mul": (2, 1),
    "gelu_and_mul": (2, 1),
    "gelu_tanh_and_mul": (2, 1),
    "native_dropout": (1, 1.5),
}
# With `out=`, the result follows this many inputs.
INPUTS = {"where": 3, "add": 2, "sub": 2, "mul": 2, "div": 2}
UNVECTORISED = "a strided, broadcast or cast operand makes torch load one element at a time"

_POINTWISE = re.compile(
    r"\b(vectorized_|vectorized_templated_|unrolled_)?elementwise_kernel(_manual_unroll)?<|DtoD"
)
_ONE_AT_A_TIME = re.compile(r"\b(unrolled_)?elementwise_kernel<")
_TESTS = re.compile(r"eq|ne|[lg][te]|is(nan|inf|neginf|posinf)|logical_\w+")
_PARTLY_READ = re.compile("embedding|index|gather|scatter|slice|split|select|nll_loss")


def one_pass(op: Op, name: str, kernel: str) -> Work:
    """A LookupError if the operation is none that we know."""
    if name in BY_ROW or name in STREAMS:
        return _by_row(op, name)
    if re.match("triton_(poi|red|per)_", name) and not _PARTLY_READ.search(name):
        tensors = tensors_of(op)
        work = _pass(name, tensors[0].elements, sum(tensor.bytes for tensor in tensors), 0)
        remark = "torch.compile fused it, and the trace does not say which tensors are both read and written"
        return Work(shape_of(op), work, remark=remark, instead="")
    if not op.name.startswith("aten::"):
        raise LookupError
    if name == "cat" or "multi_tensor_apply" in kernel:
        return _of_lists(op, name, kernel)
    if "reduce_kernel<" in kernel and name in ("sum", "mean"):
        source = tensor_at(op, 0)
        axes = json.loads(op.values[1] or "[]") or range(len(source.dims))
        shape, elements, read = f"{shape_of(op)} over {list(axes)}", source.elements, source.bytes
        written = elements * source.element_bytes // math.prod(source.dims[axis] for axis in axes)
    elif _POINTWISE.search(kernel):
        shape, elements, read, written = _pointwise(op, name)
    else:
        raise LookupError
    work = _pass(name, elements, read, written)
    if _ONE_AT_A_TIME.search(kernel):
        return Work(f"{shape} unvectorised", work, "torch-unvectorised", UNVECTORISED)
    return Work(shape, work)


def _pass(name: str, elements: int, read_bytes: float, write_bytes: float) -> Elementwise:
    """Arithmetic counts as one FLOP per element."""
    require_sizes(elements=elements)
    moves = name in ("copy", "cat", "fill", "zero", "_foreach_copy", "_foreach_zero")
    return Elementwise(name, elements, read_bytes, write_bytes, 0 if moves else elements)


def _by_row(op: Op, name: str) -> Work:
    first = tensor_at(op, 0)
    reads, writes = BY_ROW.get(name) or STREAMS[name]
    size, softmax = first.elements * first.element_bytes, "softmax" in name
    width = first.dims[int(op.values[reads]) if softmax else -1]  # a softmax's `dim` follows its tensors
    work = _pass(name, first.elements, reads * size, writes * size)
    work = work._replace(rows=first.elements // width, exps=first.elements * softmax, reduces=name in BY_ROW)
    impl = (
        "torch-softmax"
        if softmax
        else "torch-norm"
        if op.name.startswith("aten::") and work.reduces
        else None
    )
    return Work(f"{first} {first.dtype}", work, impl, stand_in=True)


def _pointwise(op: Op, name: str) -> tuple[str, int, int, int]:
    """The result has its inputs' broadcast shape and their widest type, unless it replaces the first."""
    inputs = tensors_of(op)[: INPUTS.get(name)] or [tensor_at(op, 0)]
    elements = math.prod(np.broadcast_shapes(*(tensor.dims for tensor in inputs)))
    widest = 1 if _TESTS.fullmatch(name) else max(tensor.element_bytes for tensor in inputs)
    written = elements * (inputs[0].element_bytes if op.name.endswith("_") else widest)
    read = sum(tensor.bytes for tensor in (inputs[1:] if name in ("copy", "fill", "zero") else inputs))
    return shape_of(op), elements, read, written


def _of_lists(op: Op, name: str, kernel: str) -> Work:
    """The types in a list of tensors are not recorded, so they come from the kernel's name."""
    lists = [dims for dims, kind in zip(op.dims, op.types, strict=True) if kind == "TensorList" and dims]
    if not lists:
        return Work(remark="the profiler leaves out the shapes of a long list of tensors")
    sizes = list(map(math.prod, lists[0]))
    if opaque := re.search(r"OpaqueType<(\d+)u", kernel):
        dtype, element_bytes = f"{8 * int(opaque[1])}-bit", int(opaque[1])
    elif not re.search(r"c10::(BFloat16|Half)|\bfloat\b", kernel):
        raise LookupError
    else:
        # A 16-bit kernel's name also has the float in which it computes.
        dtype, element_bytes = TYPES[(re.findall(r"c10::(?:BFloat16|Half)", kernel) or ["float"])[0]]
    reads, writes = len(lists) - ("copy" in name or "zero" in name), int("norm" not in name)
    if "adam" in name:  # weights, gradients and two moments
        reads, writes = 4, 3
    size = sum(sizes) * element_bytes
    work = _pass(name, sum(sizes), reads * size, writes * size)
    if name != "cat":
        return Work(
            f"{len(sizes)} tensors of {sum(sizes)} in all {dtype}", work, "torch-foreach", stand_in=True
        )
    pieces = ["x".join(map(str, dims)) for dims in lists[0][:2]] + ["..."] * (len(sizes) > 2)
    shape = f"{' + '.join(pieces)} {dtype}"
    if "CatArrayBatchedCopy<" not in kernel:  # its vectorised variants have longer names
        return Work(shape, work)
    impl = "torch-cat-several" if sum(sizes) >= 1.5 * max(sizes) else "torch-cat"
    return Work(f"{shape} unvectorised", work, impl, UNVECTORISED)
