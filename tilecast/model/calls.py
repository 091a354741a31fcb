"""The predictions for one call, with the arguments and defaults of the commands that share their names."""

import re
from collections.abc import Iterable

from tilecast.errors import require_choice, require_sizes
from tilecast.hw_profiles import EngineLike, GpuLike, load_engine, load_gpu
from tilecast.model.dtypes import parse_dtype
from tilecast.model.estimate import Estimate
from tilecast.model.launch import ceil_div
from tilecast.model.predict import predict
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.sequences import read_sequences
from tilecast.model.timing.occupancy import Occupancy, occupancy_of
from tilecast.model.workloads import Attention, Collective, Experts, Gemm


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
    q_lens: Iterable[int] | None = None,
    kv_lens: Iterable[int] | None = None,
    causal: bool = False,
    window: int = 0,
    phase: str | None = None,
    dtype: str = "bf16",
    kv_dtype: str | None = None,
    impl: str | None = None,
    engine: EngineLike | None = None,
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
    """One attention call. `q_lens` and `kv_lens` give each sequence its own new tokens and keys."""
    sequences = read_sequences(batch, q_len, kv_len, q_lens, kv_lens, packed=phase in ("prefill", "backward"))
    dtype = parse_dtype(dtype)
    workload = Attention(
        sequences,
        q_heads,
        q_heads if kv_heads is None else kv_heads,
        head_dim,
        head_dim if v_head_dim is None else v_head_dim,
        phase or ("decode" if all(run.q_len == 1 for run in sequences) else "prefill"),
        causal,
        window,
        dtype,
        parse_dtype(kv_dtype, "kv_dtype") if kv_dtype else dtype,
    )
    choice = KernelChoice(
        impl,
        load_engine(engine),
        page_size,
        splits,
        split_policy,
        block_m,
        block_n,
        stages,
        warps,
        regs,
        tile_order,
    )
    return predict(workload, load_gpu(gpu), choice, is_warm(cache))


def mla(
    *,
    gpu: GpuLike,
    q_heads: int,
    latent_dim: int = 512,
    rope_dim: int = 64,
    batch: int | None = None,
    q_len: int | None = None,
    kv_len: int | None = None,
    q_lens: Iterable[int] | None = None,
    kv_lens: Iterable[int] | None = None,
    phase: str = "decode",
    dtype: str = "bf16",
    kv_dtype: str | None = None,
    impl: str | None = None,
    engine: EngineLike | None = None,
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
        read_sequences(batch, q_len, kv_len, q_lens, kv_lens, packed=phase == "prefill" and kv_len is None),
        q_heads,
        1,
        latent_dim + rope_dim,
        latent_dim,
        phase,
        causal=True,
        dtype=dtype,
        kv_dtype=parse_dtype(kv_dtype, "kv_dtype") if kv_dtype else dtype,
        latent=True,
    )
    choice = KernelChoice(impl, load_engine(engine), page_size, splits, split_policy)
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
    require_sizes(m=m, n=n, k=k)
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
