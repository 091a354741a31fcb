"""The GEMMs and attention calls of a trace, from their arguments."""

import math
import re

from tilecast.explain.diagnosis import Work
from tilecast.model.launch import ceil_div, round_up
from tilecast.model.workloads import Attention, Gemm, Sequences
from tilecast.tables.profiles.tensors import tensor_at
from tilecast.tables.profiles.trace import Op

# The place of each product's left operand among its arguments. The right one follows it.
GEMMS = {
    **dict.fromkeys(("mm", "bmm", "matmul", "linear", "mv", "_int_mm", "_scaled_mm", "_scaled_mm_v2"), 0),
    **dict.fromkeys(("_grouped_mm", "_scaled_grouped_mm"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addmv", "_addmm_activation", "cutlass_scaled_mm"), 1),
}
GEMM_TYPES = ("bf16", "fp16", "fp32", "fp8", "int8")
ALIGNMENT = 16  # bytes, of a matrix's rows, that cuBLAS's fast kernels need
FULL_GROUP = 16  # rows per expert, from which every expert can be assumed to get some

# Each attention operation's library and its arguments, in order. BHSD marks heads before tokens.
_SDPA_BACKWARD = "BHSD _ q k v _*6 dropout causal"
_CUDNN_BACKWARD = "BHSD _ q k v _*4 mask _*4 dropout causal"
_FA3 = "q k v _*4 cu_q _*3 used_k max_q max_k pages _*9 causal window"
_FA3_BACKWARD = "_ q k v _*2 cu_q _*2 used_k max_q max_k _*4 causal window"
ATTENTION = {
    "aten::_scaled_dot_product_flash_attention": ("fa2", "BHSD q k v dropout causal"),
    "aten::_scaled_dot_product_flash_attention_backward": ("fa2", _SDPA_BACKWARD),
    "aten::_flash_attention_forward": ("fa2", "q k v cu_q _ max_q max_k dropout causal _*2 window _ used_k"),
    "aten::_flash_attention_backward": ("fa2", "_ q k v _*2 cu_q _ max_q max_k dropout causal _*3 window"),
    "aten::_scaled_dot_product_cudnn_attention": ("cudnn", "BHSD q k v mask _ dropout causal"),
    "aten::_scaled_dot_product_cudnn_attention_backward": ("cudnn", _CUDNN_BACKWARD),
    "aten::_cudnn_attention_forward": ("cudnn", "BHSD q k v mask cu_q _ max_q max_k _ dropout causal"),
    "aten::_cudnn_attention_backward": ("cudnn", _CUDNN_BACKWARD),
    "aten::_efficient_attention_forward": ("", "q k v mask cu_q _ max_q max_k dropout causal"),
    "aten::_efficient_attention_backward": ("", "_ q k v mask _ cu_q _ max_q max_k _ dropout _*2 causal"),
    "flash_attn::_flash_attn_forward": ("fa2", "q k v dropout _ causal window"),
    "flash_attn::_flash_attn_backward": ("fa2", "_ q k v _*5 dropout _ causal window"),
    "flash_attn::_flash_attn_varlen_forward": (
        "fa2",
        "q k v cu_q _ max_q max_k dropout _ causal window _*4 pages _ used_k",
    ),
    "flash_attn::_flash_attn_varlen_backward": (
        "fa2",
        "_ q k v _*5 cu_q _ max_q max_k dropout _ causal window",
    ),
    **{f"{library}::fwd": ("fa3", _FA3) for library in ("flash_attn_3", "fa3_fwd")},
    "flash_attn_3::_flash_attn_forward": ("fa3", _FA3),
    "flash_attn_3::_flash_attn_backward": ("fa3", _FA3_BACKWARD),
}
_AOTRITON = re.compile(r"attn_fwd|bwd_kernel_")  # what both SDPA backends launch on ROCm
_UNALIGNED = re.compile(r"cutlass_\d+_(wmma_)?tensorop\w*_align[124]\b")
_TF32 = re.compile(r"tf32|xf32|tensorop|nvjet")


def gemm(op: Op, place: int, kernel: str) -> Work:
    left, right = tensor_at(op, place), tensor_at(op, place + 1)
    if left.dtype not in GEMM_TYPES or right.dtype not in GEMM_TYPES or not left.elements * right.elements:
        raise LookupError
    k, rows = left.dims[-1], math.prod(left.dims[:-1])
    batch = math.prod(right.dims[:-2])
    n = right.elements // (batch * k)
    work = Gemm(ceil_div(rows, batch), n, k, left.dtype, right.dtype, batch)
    shape = f"{batch} x " * (batch > 1) + f"m{work.m} n{n} k{k} {left.dtype}"
    if "grouped" in op.name:
        if len(right.dims) != 3:
            raise LookupError
        if work.m < FULL_GROUP:
            return Work(
                shape, remark="its time depends on the experts that got a token, which is not recorded"
            )
        return Work(shape, work, remark="the rows are taken to be spread evenly", stand_in=True)
    found = Work(shape, work, remark="fp32 leaves the tensor cores unused" * (left.dtype == "fp32"))
    if left.dtype == "fp32" and _TF32.search(kernel):
        # TF32 has half of bf16's rate and twice its bytes, as a bf16 product twice as deep does.
        work = work._replace(k=2 * k, dtype="bf16", weight_dtype="bf16")
        found = Work(
            shape.replace("fp32", "tf32"), work, remark="TF32 is counted as twice the bf16", stand_in=True
        )
    granule = ALIGNMENT // left.element_bytes
    if _UNALIGNED.search(kernel) and any(size % granule for size in (rows, n, k)):
        padded = work._replace(n=round_up(n, granule), k=round_up(work.k, granule))
        remark = f"its rows are not aligned to {ALIGNMENT} bytes, so cuBLAS falls back to a slow kernel"
        return Work(found.shape, padded, remark=remark, instead=f"with sizes that are multiples of {granule}")
    return found


def attention(op: Op, kernel: str) -> Work:
    impl, signature = ATTENTION[op.name]
    names = re.sub(
        r"_\*(\d+)", lambda skipped: "_ " * int(skipped[1]), signature.removeprefix("BHSD")
    ).split()
    dims, values = dict(zip(names, op.dims, strict=False)), dict(zip(names, op.values, strict=False))
    q, k, v = (tensor_at(op, names.index(name)) for name in "qkv")
    if dims.get("pages") or dims.get("used_k"):
        return Work(
            f"{q}, {k} {q.dtype}", remark="the lengths of the sequences in its cache are not recorded"
        )
    tokens, heads = (-2, -3) if signature.startswith("BHSD") and not dims.get("cu_q") else (-3, -2)
    if dims.get("cu_q"):
        longest = int(values["max_q"]), int(values["max_k"])
        runs = _packed(dims["cu_q"][0] - 1, q.dims[tokens], k.dims[tokens], *longest)
    else:
        runs = (Sequences(q.dims[0], q.dims[tokens], k.dims[tokens]),)
    causal = values["causal"] not in ("False", "0") and runs[0].q_len > 1
    window = int(values.get("window") or -1) + 1 if causal else 0
    phase = "backward" if op.name.endswith("backward") else "decode" if runs[0].q_len == 1 else "prefill"
    sizes = q.dims[heads], k.dims[heads], q.dims[-1], v.dims[-1]
    work = Attention(runs, *sizes, phase, causal, window, q.dtype, k.dtype)

    dropout = float(values.get("dropout") or 0) > 0
    extras = ["a mask tensor"] * bool(dims.get("mask") and phase != "decode") + ["dropout"] * dropout
    shape = f"b{work.batch} h{work.q_heads}/{work.kv_heads} q{work.q_len} kv{work.kv_len} d{work.head_dim} "
    shape += (
        q.dtype + " causal" * causal + f" window {window}" * bool(window) + " masked" * bool(dims.get("mask"))
    )
    shape += " dropout" * dropout + f" {work.tokens} tokens" * (len(runs) > 1)
    if not impl or _AOTRITON.match(kernel):
        backend = (
            "AOTriton's kernels, which are"
            if _AOTRITON.match(kernel)
            else "its memory-efficient backend, which is"
        )
        return Work(
            shape, work, remark=f"SDPA ran {backend} not modelled", instead="with the GPU's best library"
        )
    if extras:
        remark = f"the cost of {' and '.join(extras)} is not modelled"
        return Work(shape, work, impl, remark, instead=f"without {' or '.join(extras)}")
    remark = "only the longest sequence is recorded, so the others are taken to be equal" * (len(runs) > 1)
    return Work(shape, work, impl, remark, stand_in=len(runs) > 1)


def _packed(count: int, queries: int, keys: int, most_queries: int, most_keys: int) -> tuple[Sequences, ...]:
    """Sequences that add up to these tokens: one of the greatest length, and the rest alike."""
    if count == 1 or (queries, keys) == (count * most_queries, count * most_keys):
        return (Sequences(count, queries // count, keys // count),)
    rest = (
        max(1, (total - most) // (count - 1)) for total, most in ((queries, most_queries), (keys, most_keys))
    )
    return Sequences(1, most_queries, most_keys), Sequences(count - 1, *rest)
