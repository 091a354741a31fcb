"""What each kind of attention layer launches on one GPU, from its first projection to its last."""

from collections.abc import Iterable
from dataclasses import replace

from tilecast.grouping import grouped
from tilecast.model.dtypes import ELEMENT_BYTES
from tilecast.model.launch import ceil_div, round_up
from tilecast.model.llm.deployment import Deployment, Weight
from tilecast.model.llm.layers import (
    CompressedAttention,
    GroupedAttention,
    IndexedAttention,
    LatentAttention,
    Layer,
    LinearAttention,
    Mamba2,
)
from tilecast.model.llm.operations import Call, Calls, Part, Parts, count_tokens, one_pass, product
from tilecast.model.schedules.attention.engines import backend
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention, Elementwise, Gemm, Sequences

DELTA_CHUNK = 64  # tokens that the chunked delta rule handles with one set of products
SPARSE_TILE_HEADS = 64  # rows of the sparse kernels' tile, which one query's heads fill or leave empty


def attention_calls(deployment: Deployment, layer: Layer, parts: Parts) -> Calls:
    if isinstance(layer, GroupedAttention) and layer.cross:  # text alone skips it
        return
    tokens = count_tokens(parts)
    matrices = deployment.weights[layer]
    for name, matrix in matrices.items():
        if "output" not in name and name != "KV expansion":  # how that is applied depends on the phase
            yield product(name, tokens, matrix)
    match layer:
        case GroupedAttention():
            yield from _grouped(deployment, layer, parts, tokens)
        case LatentAttention():
            yield from _latent(deployment, layer, parts, tokens)
        case CompressedAttention():
            yield from _compressed(deployment, layer, parts, tokens)
        case LinearAttention():
            yield from _linear(deployment, layer, parts, tokens)
    for name, matrix in matrices.items():
        if "output" in name:
            if matrix not in deployment.self_quantising:
                yield from _quantise(deployment, matrix.dtype, tokens, matrix.batch * matrix.k)
            yield product(name, tokens, matrix)


def _quantise(deployment: Deployment, narrow: str, tokens: int, width: int) -> Calls:
    """Norms and activations quantise their results as they write them. Attention cannot."""
    wide = deployment.wide_dtype
    if narrow != wide:
        writes = width * ELEMENT_BYTES[narrow] / ELEMENT_BYTES[wide]
        yield one_pass(deployment, f"quantise to {narrow.partition(':')[0]}", tokens, width, writes, flops=2)


def _grouped(deployment: Deployment, layer: GroupedAttention, parts: Parts, tokens: int) -> Calls:
    q_heads, kv_heads = layer.heads(deployment.attention_tp)
    dim = layer.head_dim
    rotated = (q_heads + kv_heads) * dim
    if deployment.engine:  # which runs the norm apart, and writes the cache in its attention call
        if layer.qk_norm:
            yield one_pass(deployment, "Q and K norm", tokens, rotated, rotated, flops=3, reduces=True)
        if not deployment.model.positions:
            yield one_pass(deployment, "RoPE", tokens, rotated, rotated, flops=3)
    else:
        name = "KV append" if deployment.model.positions else "RoPE and KV append"
        yield one_pass(deployment, name, tokens, rotated + kv_heads * dim, rotated + kv_heads * dim, flops=3)
    name = "sliding-window attention" if layer.window else "chunked attention" if layer.chunk else "attention"
    pieces = (
        [piece for part in parts for piece in _within_chunks(part, layer.chunk)] if layer.chunk else parts
    )

    def call(its: Parts) -> Attention:
        work = _workload(deployment, its, q_heads, kv_heads, dim, layer.v_dim, window=layer.window)
        return replace(work, sinks=True) if layer.sinks else work

    works = [call(pieces)]
    if any(part.phase != pieces[0].phase for part in pieces) and _runs_apart(deployment, works[0]):
        works = [call(its) for its in grouped(pieces, lambda part: part.phase).values()]
    for work in works:
        yield Call(name, "attention", work)
    if layer.gated:
        yield one_pass(deployment, "output gate", tokens, 2 * q_heads * dim, q_heads * dim, flops=3, exps=1)


def _runs_apart(deployment: Deployment, work: Attention) -> bool:
    """Whether the engine spares a mixed step's decodes the prompts' tall tile."""
    if not (engine := deployment.engine):
        return False
    impl = deployment.impl or backend(work, deployment.gpu, KernelChoice(None, engine))
    return impl in engine.attention.splits_phases


def _within_chunks(part: Part, chunk: int) -> list[Part]:
    """A query sees only its own chunk, so the new tokens are up to three sets of shorter sequences."""
    cached = (part.kv_len - part.q_len) % chunk
    first = min(part.q_len, chunk - cached) if cached else 0
    whole, last = divmod(part.q_len - first, chunk)
    pieces = ((1, first, cached + first), (whole, chunk, chunk), (1, last, last))
    return [Part(part.phase, part.batch * n, q_len, kv_len) for n, q_len, kv_len in pieces if n and q_len]


def _latent(deployment: Deployment, layer: LatentAttention, parts: Parts, tokens: int) -> Calls:
    heads, row = layer.q_heads // deployment.attention_tp, layer.latent_dim + layer.rope_dim
    latents, wide = layer.q_rank + layer.latent_dim, deployment.wide_dtype
    yield one_pass(deployment, "latent norms", tokens, latents, latents, flops=3, reduces=True)
    rotated = heads * layer.rope_dim + row
    yield one_pass(deployment, "RoPE and KV append", tokens, rotated, rotated, flops=3)
    paths = grouped(parts, lambda part: "sparse" if 0 < layer.index_topk < part.kv_len else part.phase)
    for path, its in paths.items():  # engines too run prompts and decodes through different kernels here
        if path == "prefill":
            yield from _expanded(deployment, layer, its, heads)
            continue
        absorb = Weight(layer.latent_dim, layer.nope_dim, wide, wide, heads)
        yield product("absorb K into the query", count_tokens(its), absorb)
        if path == "sparse":
            yield from _index(deployment, layer, its if layer.index_heads else ())
            kept = [part._replace(kv_len=layer.index_topk) for part in its]
            yield from _gathered(deployment, "sparse latent attention", kept, heads, row, layer.latent_dim)
        else:
            work = _workload(deployment, its, heads, 1, row, layer.latent_dim)
            yield Call("latent attention", "attention", replace(work, latent=True))
        expand = Weight(layer.v_head_dim, layer.latent_dim, wide, wide, heads)
        yield product("expand V from the latent", count_tokens(its), expand)


def _expanded(deployment: Deployment, layer: LatentAttention, parts: Parts, heads: int) -> Calls:
    """Prefill rebuilds every head's K and V from the latents, the cached ones included."""
    rows, dim = sum(part.batch * part.kv_len for part in parts), layer.nope_dim + layer.rope_dim
    expansion = deployment.weights[layer]["KV expansion"]
    yield product("KV expansion", rows, expansion)
    yield one_pass(deployment, "join K's parts", rows, heads * layer.nope_dim + layer.rope_dim, heads * dim)
    work = _workload(deployment, parts, heads, heads, dim, layer.v_head_dim)
    yield Call("attention", "attention", replace(work, kv_dtype=work.dtype))


def _compressed(deployment: Deployment, layer: CompressedAttention, parts: Parts, tokens: int) -> Calls:
    heads, dim = layer.q_heads // deployment.attention_tp, layer.head_dim
    rotated = (heads + 1) * dim
    yield one_pass(deployment, "norms, RoPE and KV append", tokens, rotated, rotated, flops=6, reduces=True)
    if layer.ratio:
        pooled = layer.pooled_values
        yield one_pass(deployment, f"pool {layer.ratio} tokens", tokens, pooled, pooled / 2, flops=3, exps=1)
    indexed, kept = [], []
    for part in parts:
        mean_len = part.kv_len - part.q_len // 2
        pools = mean_len // layer.ratio if layer.ratio else 0
        indexed += [part] * (0 < layer.index_topk < pools)
        kept.append(part._replace(kv_len=min(mean_len, layer.window) + min(pools, layer.index_topk or pools)))
    yield from _index(deployment, layer, indexed, layer.ratio)
    name = f"compressed attention, {layer.ratio}:1" if layer.ratio else "sliding-window attention"
    yield from _gathered(deployment, name, kept, heads, dim, dim)


def _index(deployment: Deployment, layer: IndexedAttention, parts: Parts, ratio: int = 1) -> Calls:
    """Every GPU scores a sequence's rows, one for `ratio` tokens, and keeps each query's best.

    The scores are one fp8 product, for which an attention call with half the heads, and so two, stands in.
    """

    def as_the_mean_query_sees(part: Part) -> Part:
        rows = part.kv_len // ratio
        return part._replace(kv_len=max(1, rows - rows * part.q_len // (2 * part.kv_len)))

    heads, dim = ceil_div(layer.index_heads, 2), layer.index_dim
    for seen in _by_phase(map(as_the_mean_query_sees, parts)).values():
        scores = _workload(deployment, seen, heads, 1, dim, dim, causal=False)
        dtype = "fp8" if deployment.gpu.has("async_mma") else scores.dtype  # where DeepGEMM runs
        yield Call("indexer scores", "attention", replace(scores, dtype=dtype, kv_dtype="fp8"), stand_in=True)
        rows = sum(part.tokens * part.kv_len for part in seen) / scores.tokens
        best = one_pass(
            deployment, "indexer top-k", scores.tokens, 2 * rows, 2 * layer.index_topk, reduces=True
        )
        yield best._replace(stand_in=True)


def _gathered(deployment: Deployment, name: str, parts: Parts, heads: int, dim: int, v_dim: int) -> Calls:
    """Each query attends to `kv_len` rows of the cache that are its own, so no tile holds two queries."""
    for phase, its in _by_phase(parts).items():
        if phase == "decode":
            rows, its = heads, [Part("decode", part.tokens, 1, part.kv_len) for part in its]
        else:  # a prompt's queries find each other's rows in L2
            rows = round_up(heads, SPARSE_TILE_HEADS)
        work = _workload(deployment, its, rows, 1, dim, v_dim, causal=False)
        yield Call(name, "attention", replace(work, latent=True), stand_in=True)


def _by_phase(parts: Iterable[Part]) -> dict[str, list[Part]]:
    return grouped(parts, lambda part: part.phase)


def _linear(deployment: Deployment, layer: LinearAttention, parts: Parts, tokens: int) -> Calls:
    tp, size = deployment.attention_tp, ELEMENT_BYTES[deployment.wide_dtype]
    channels, heads = layer.conv_channels(tp), layer.value_heads // tp
    outputs, state_values = heads * layer.value_dim, heads * layer.key_dim * layer.value_dim
    decays_only = isinstance(layer, Mamba2) or not layer.conv_width  # with no delta rule to correct the write
    rule, flops, products_per_chunk = ("scan", 5.0, 3) if decays_only else ("delta rule", 7.0, 5)
    if layer.conv_width:
        yield one_pass(
            deployment, "convolution", tokens, channels, channels, flops=2 * layer.conv_width, exps=1
        )
    for phase, its in _by_phase(parts).items():
        if phase == "decode":  # decay, read out, write and read out again, on the CUDA cores
            batch, new = sum(part.batch for part in its), count_tokens(its)
            reads, writes = (
                batch * deployment.state_bytes(layer) + new * values * size for values in (channels, outputs)
            )
            update = Elementwise(rule, batch, reads, writes, flops * new * state_values)
            yield Call("recurrent state update", "attention", update, stand_in=True)
            continue
        # Each chunk of each head meets the state twice or three times, and itself about as much again.
        chunks = heads * sum(part.batch * ceil_div(part.q_len, DELTA_CHUNK) for part in its)
        wide = deployment.wide_dtype
        products = Gemm(DELTA_CHUNK, layer.value_dim, layer.key_dim, wide, wide, chunks)
        yield Call(f"chunked {rule}", "attention", products, repeats=products_per_chunk, stand_in=True)
    yield one_pass(deployment, "gated norm", tokens, 2 * outputs, outputs, flops=6, exps=1, reduces=True)


def _workload(
    deployment: Deployment,
    parts: Parts,
    q_heads: int,
    kv_heads: int,
    head_dim: int,
    v_head_dim: int,
    causal: bool = True,
    window: int = 0,
) -> Attention:
    """One launch for all the parts."""
    sequences = tuple([Sequences(*part[1:]) for part in parts])
    phase = "prefill" if any(part.phase == "prefill" for part in parts) else "decode"
    causal = causal and any(part.q_len > 1 for part in parts)
    window = window if window and any(window < part.kv_len for part in parts) else 0
    dtypes = deployment.wide_dtype, deployment.kv_dtype
    return Attention(sequences, q_heads, kv_heads, head_dim, v_head_dim, phase, causal, window, *dtypes)
