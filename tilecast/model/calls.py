"""The predictions for one call, with the arguments and defaults of the commands that share their names."""

import re
from collections import Counter
from collections.abc import Iterable

from tilecast.errors import InputError, require_choice, require_sizes
from tilecast.hw_profiles import GpuLike, load_gpu
from tilecast.model.dtypes import parse_dtype
from tilecast.model.estimate import Estimate
from tilecast.model.launch import ceil_div
from tilecast.model.predict import predict
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.timing.occupancy import Occupancy, occupancy_of
from tilecast.model.workloads import Attention, Collective, Experts, Gemm, Sequences


def attention(
    *,
    gpu: GpuLike,
    q_heads: int,
    head_dim: int,
    batch: int | None = None,
    kv_heads: int | None = None,
    v_head_dim: int | None = None,
    q_len: int | None = None,
    kv_len: int | None = None,
    kv_lens: Iterable[int] | None = None,
    causal: bool = False,
    window: int = 0,
    phase: str | None = None,
    dtype: str = "bf16",
    kv_dtype: str | None = None,
    impl: str | None = None,
    engine: str | None = None,
    cache: str = "cold",
    page_size: int | None = None,
    splits: int | None = None,
    split_policy: str | None = None,
    block_m: int | None = None,
    block_n: int | None = None,
    stages: int | None = None,
    warps: int | None = None,
    regs: int | None = None,
    tile_order: str | None = None,
) -> Estimate:
    """One attention call. `kv_lens` gives each sequence of an uneven batch its own length."""
    sequences = _sequences(batch, q_len if kv_len is None and kv_lens is None else kv_len, kv_lens)
    if q_len is None:
        q_len = min(run.kv_len for run in sequences) if phase in ("prefill", "backward") else 1
    dtype = parse_dtype(dtype)
    workload = Attention(
        sequences,
        q_heads,
        q_heads if kv_heads is None else kv_heads,
        head_dim,
        head_dim if v_head_dim is None else v_head_dim,
        q_len,
        phase or ("decode" if q_len == 1 else "prefill"),
        causal,
        window,
        dtype,
        parse_dtype(kv_dtype, "kv_dtype") if kv_dtype else dtype,
    )
    choice = KernelChoice(
        impl, engine, page_size, splits, split_policy, block_m, block_n, stages, warps, regs, tile_order
    )
    return predict(workload, load_gpu(gpu), choice, is_warm(cache))


def mla(
    *,
    gpu: GpuLike,
    q_heads: int,
    latent_dim: int = 512,
    rope_dim: int = 64,
    batch: int | None = None,
    q_len: int = 1,
    kv_len: int | None = None,
    kv_lens: Iterable[int] | None = None,
    phase: str = "decode",
    dtype: str = "bf16",
    kv_dtype: str | None = None,
    impl: str | None = None,
    engine: str | None = None,
    cache: str = "cold",
    page_size: int | None = None,
    splits: int | None = None,
    split_policy: str | None = None,
) -> Estimate:
    """Absorbed latent attention: all heads read one cached row of `latent_dim` + `rope_dim` values."""
    require_sizes(latent_dim=latent_dim)
    require_sizes(0, rope_dim=rope_dim)
    require_choice("phase", phase, ("decode", "prefill"))
    dtype = parse_dtype(dtype)
    workload = Attention(
        _sequences(batch, kv_len, kv_lens),
        q_heads,
        1,
        latent_dim + rope_dim,
        latent_dim,
        q_len,
        phase,
        causal=True,
        dtype=dtype,
        kv_dtype=parse_dtype(kv_dtype, "kv_dtype") if kv_dtype else dtype,
        latent=True,
    )
    choice = KernelChoice(impl, engine, page_size, splits, split_policy)
    return predict(workload, load_gpu(gpu), choice, is_warm(cache))


def gemm(
    *,
    gpu: GpuLike,
    m: int,
    n: int,
    k: int,
    dtype: str = "bf16",
    weight_dtype: str | None = None,
    impl: str | None = None,
    cache: str = "cold",
) -> Estimate:
    """One matrix product of an m x k activation and an n x k weight."""
    dtype = parse_dtype(dtype)
    workload = Gemm(m, n, k, dtype, parse_dtype(weight_dtype, "weight_dtype") if weight_dtype else dtype)
    return predict(workload, load_gpu(gpu), KernelChoice(impl), is_warm(cache))


def experts(
    *,
    gpu: GpuLike,
    tokens: int,
    hidden: int,
    inter: int,
    experts: int,
    topk: int,
    tp: int = 1,
    ep: int = 1,
    routing: str = "uniform",
    dtype: str = "bf16",
    weight_dtype: str | None = None,
    impl: str | None = None,
    cache: str = "cold",
) -> Estimate:
    """One GPU's share of a gated expert layer: `inter` / `tp` of the width of `experts` / `ep` experts."""
    require_sizes(inter=inter, tp=tp)
    dtype = parse_dtype(dtype)
    weight_dtype = parse_dtype(weight_dtype, "weight_dtype") if weight_dtype else dtype
    workload = Experts(tokens, hidden, ceil_div(inter, tp), experts, topk, routing, dtype, weight_dtype, ep)
    return predict(workload, load_gpu(gpu), KernelChoice(impl), is_warm(cache))


def collective(*, gpu: GpuLike, op: str, gpus: int, bytes: int, impl: str | None = None) -> Estimate:
    """One exchange among `gpus` GPUs of a node. `bytes` is the whole buffer, as nccl-tests counts it."""
    require_sizes(bytes=bytes)
    workload = Collective(re.sub(r"[-_\s]", "", op.lower()), gpus, bytes)
    return predict(workload, load_gpu(gpu), KernelChoice(impl))


def occupancy(*, gpu: GpuLike, threads: int, regs: int = 0, smem_bytes: int = 0) -> Occupancy:
    """Resident blocks on one SM, and what limits them. `regs` is a thread's; 0 sets no limit."""
    require_sizes(threads=threads)
    require_sizes(0, regs=regs, smem_bytes=smem_bytes)
    return occupancy_of(load_gpu(gpu), threads, regs, smem_bytes)


def is_warm(cache: str) -> bool:
    require_choice("cache", cache, ("cold", "warm"))
    return cache == "warm"


def _sequences(batch: int | None, kv_len: int | None, kv_lens: Iterable[int] | None) -> tuple[Sequences, ...]:
    if kv_lens is None:
        if kv_len is None:
            raise InputError("give `kv_len`, or `kv_lens` for an uneven batch")
        return (Sequences(1 if batch is None else batch, kv_len),)
    if kv_len is not None:
        raise InputError("give `kv_len` or `kv_lens`, not both")
    lengths = Counter(kv_lens)
    if not lengths:
        raise InputError("`kv_lens` must hold at least one length")
    if batch not in (None, lengths.total()):
        raise InputError(
            f"`batch` is {batch}, but `kv_lens` holds {lengths.total()} lengths; leave `batch` out"
        )
    return tuple(Sequences(count, length) for length, count in lengths.items())
