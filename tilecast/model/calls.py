"""The predictions for one call, with the arguments and defaults of the commands that share their names."""

import re
from collections.abc import Iterable
from typing import Any, TypedDict, Unpack

from tilecast.errors import InputError, require_choice
from tilecast.hw_profiles import EngineLike, GpuLike, load_engine, load_gpu
from tilecast.model.dtypes import scaled
from tilecast.model.estimate import Estimate
from tilecast.model.inputs import DEFAULTS
from tilecast.model.inputs.keywords import declared
from tilecast.model.launch import ceil_div
from tilecast.model.predict import predict
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.sequences import read_sequences
from tilecast.model.timing.occupancy import Occupancy, occupancy_of
from tilecast.model.workloads import NETWORK_GBPS, Attention, Collective, Experts, Gemm


class Kernel(TypedDict, total=False):
    impl: str | None
    page_size: int | None
    splits: int | None
    split_policy: str | None


class Tiles(Kernel, total=False):
    block_m: int | None
    block_n: int | None
    stages: int | None
    warps: int | None
    regs: int | None
    smem_bytes: int | None
    tile_order: str | None


@declared()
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
    causal: bool = DEFAULTS["causal"],
    window: int = DEFAULTS["window"],
    block_mask: Any = None,
    shared_prefix: int = DEFAULTS["shared_prefix"],
    phase: str | None = None,
    dtype: str = DEFAULTS["dtype"],
    kv_dtype: str | None = None,
    engine: EngineLike | None = None,
    cache: str = DEFAULTS["cache"],
    **options: Unpack[Tiles],
) -> Estimate:
    """Predict one attention call. `q_lens` and `kv_lens` give each sequence its own new tokens and keys."""
    sequences = read_sequences(batch, q_len, kv_len, q_lens, kv_lens, packed=phase in ("prefill", "backward"))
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
        kv_dtype or dtype,
        block_mask=block_mask,
        shared_prefix=shared_prefix,
    )
    choice = KernelChoice(engine=load_engine(engine), **options)
    return predict(workload, load_gpu(gpu), choice, cache == "warm")


@declared()
def mla(
    *,
    gpu: GpuLike,
    q_heads: int,
    latent_dim: int = DEFAULTS["latent_dim"],
    rope_dim: int = DEFAULTS["rope_dim"],
    batch: int | None = None,
    q_len: int | None = None,
    kv_len: int | None = None,
    q_lens: Iterable[int] | None = None,
    kv_lens: Iterable[int] | None = None,
    phase: str = "decode",
    dtype: str = DEFAULTS["dtype"],
    kv_dtype: str | None = None,
    engine: EngineLike | None = None,
    cache: str = DEFAULTS["cache"],
    **options: Unpack[Kernel],
) -> Estimate:
    """Absorbed latent attention: all heads read one cached row of `latent_dim` + `rope_dim` values."""
    require_choice("phase", phase, ("decode", "prefill"))
    workload = Attention(
        read_sequences(batch, q_len, kv_len, q_lens, kv_lens, packed=phase == "prefill" and kv_len is None),
        q_heads,
        1,
        latent_dim + rope_dim,
        latent_dim,
        phase,
        causal=True,
        dtype=dtype,
        kv_dtype=kv_dtype or dtype,
        latent=True,
    )
    choice = KernelChoice(engine=load_engine(engine), **options)
    return predict(workload, load_gpu(gpu), choice, cache == "warm")


@declared()
def gemm(
    *,
    gpu: GpuLike,
    m: int,
    n: int,
    k: int,
    dtype: str = DEFAULTS["dtype"],
    weight_dtype: str | None = None,
    scales: str | None = None,
    impl: str | None = None,
    engine: EngineLike | None = None,
    cache: str = DEFAULTS["cache"],
) -> Estimate:
    """Predict one GEMM of an m x k activation and an n x k weight."""
    weight_dtype, scales = scaled(weight_dtype or dtype, scales)
    return _product(Gemm(m, n, k, dtype, weight_dtype, 1, scales), gpu, impl, engine, cache)


@declared()
def experts(
    *,
    gpu: GpuLike,
    tokens: int,
    hidden: int,
    inter: int,
    experts: int,
    topk: int,
    tp: int = DEFAULTS["tp"],
    ep: int = DEFAULTS["ep"],
    routing: str = DEFAULTS["routing"],
    dtype: str = DEFAULTS["dtype"],
    weight_dtype: str | None = None,
    scales: str | None = None,
    impl: str | None = None,
    engine: EngineLike | None = None,
    cache: str = DEFAULTS["cache"],
) -> Estimate:
    """One GPU's share of a gated expert layer: `inter` / `tp` of the width of `experts` / `ep` experts."""
    weight_dtype, scales = scaled(weight_dtype or dtype, scales)
    shape = tokens, hidden, ceil_div(inter, tp), experts, topk
    return _product(Experts(*shape, routing, dtype, weight_dtype, ep, scales), gpu, impl, engine, cache)


def _product(
    work: Gemm | Experts, gpu: GpuLike, impl: str | None, engine: EngineLike | None, cache: str
) -> Estimate:
    gpu, engine = load_gpu(gpu), load_engine(engine)
    if engine and not engine.runs_on(gpu):
        raise InputError(f"`engine` {engine} does not run on {gpu.name}")
    return predict(work, gpu, KernelChoice(impl, engine), cache == "warm")


@declared()
def collective(
    *,
    gpu: GpuLike,
    op: str,
    gpus: int,
    bytes: int,
    impl: str | None = None,
    network: float | str | None = None,
) -> Estimate:
    """One exchange among `gpus` GPUs. `bytes` is the whole buffer, as nccl-tests counts it."""
    workload = Collective(re.sub(r"[-_\s]", "", op), gpus, bytes, float(network or NETWORK_GBPS))
    return predict(workload, load_gpu(gpu), KernelChoice(impl))


@declared()
def occupancy(*, gpu: GpuLike, threads: int, regs: int = 0, smem_bytes: int = 0) -> Occupancy:
    """Count the blocks that an SM holds at once, and say what limits them."""
    return occupancy_of(load_gpu(gpu), threads, regs, smem_bytes)
