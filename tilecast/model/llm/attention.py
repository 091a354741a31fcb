"""What each kind of attention layer launches on one GPU, from its first projection to its last."""

from dataclasses import replace

from tilecast.model.dtypes import ELEMENT_BYTES
from tilecast.model.launch import ceil_div, round_up
from tilecast.model.llm.deployment import Deployment
from tilecast.model.llm.layers import (
    CompressedAttention,
    GroupedAttention,
    IndexedAttention,
    LatentAttention,
    Layer,
    LinearAttention,
    Matrix,
)
from tilecast.model.llm.operations import Call, Calls, Part, count_tokens, one_pass, product
from tilecast.model.workloads import Attention, Elementwise, Gemm, Sequences

DELTA_CHUNK = 64  # tokens that the chunked delta rule handles with one set of products
FP8_INDEXERS = ("hopper", "blackwell")  # where DeepGEMM runs
SPARSE_TILE_HEADS = 64  # rows of the sparse kernels' tile, which one query's heads fill or leave empty


def attention_calls(deployment: Deployment, layer: Layer, parts: tuple[Part, ...]) -> Calls:
    tokens = count_tokens(parts)
    matrices = layer.matrices(deployment.model.hidden, deployment.attention_tp)
    matrices.pop("KV expansion", None)  # how it is applied depends on the phase
    for name, matrix in matrices.items():
        if "output" not in name:
            yield product(deployment, name, tokens, matrix)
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
            yield from _quantise(deployment, tokens, matrix.batch * matrix.k)
            yield product(deployment, name, tokens, matrix)


def _quantise(deployment: Deployment, tokens: int, width: int) -> Calls:
    """Norms and activations quantise their results as they write them. Attention cannot."""
    narrow, wide = deployment.product_dtype(deployment.weight_dtype), deployment.wide_dtype
    if narrow != wide:
        writes = width * ELEMENT_BYTES[narrow] / ELEMENT_BYTES[wide]
        yield one_pass(deployment, f"quantise to {narrow}", tokens, width, writes, flops=2)


def _grouped(deployment: Deployment, layer: GroupedAttention, parts: tuple[Part, ...], tokens: int) -> Calls:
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
    for part in parts:
        for piece in _within_chunks(part, layer.chunk) if layer.chunk else (part,):
            work = _workload(deployment, piece, q_heads, kv_heads, dim, dim, window=layer.window)
            yield Call(f"{name} ({part.phase})" if len(parts) > 1 else name, "attention", work)
    if layer.gated:
        yield one_pass(deployment, "output gate", tokens, 2 * q_heads * dim, q_heads * dim, flops=3, exps=1)


def _within_chunks(part: Part, chunk: int) -> list[Part]:
    """A query sees only its own chunk, so the new tokens are up to three sets of shorter sequences."""
    cached = (part.kv_len - part.q_len) % chunk
    first = min(part.q_len, chunk - cached) if cached else 0
    whole, last = divmod(part.q_len - first, chunk)
    pieces = ((1, first, cached + first), (whole, chunk, chunk), (1, last, last))
    return [Part(part.phase, part.batch * n, q_len, kv_len) for n, q_len, kv_len in pieces if n and q_len]


def _latent(deployment: Deployment, layer: LatentAttention, parts: tuple[Part, ...], tokens: int) -> Calls:
    heads, row = layer.q_heads // deployment.attention_tp, layer.latent_dim + layer.rope_dim
    latents = layer.q_rank + layer.latent_dim
    yield one_pass(deployment, "latent norms", tokens, latents, latents, flops=3, reduces=True)
    rotated = heads * layer.rope_dim + row
    yield one_pass(deployment, "RoPE and KV append", tokens, rotated, rotated, flops=3)
    for part in parts:
        sparse = 0 < layer.index_topk < part.kv_len
        if part.phase == "prefill" and not sparse:
            yield from _expanded(deployment, layer, part, heads)
            continue
        absorb = Matrix(layer.latent_dim, layer.nope_dim, heads, quantised=False)
        yield product(deployment, "absorb K into the query", part.tokens, absorb)
        if sparse:
            yield from _index(deployment, layer, part, part.kv_len)
            name = "sparse latent attention"
            yield _gathered(deployment, name, part, layer.index_topk, heads, row, layer.latent_dim)
        else:
            work = _workload(deployment, part, heads, 1, row, layer.latent_dim)
            yield Call("latent attention", "attention", replace(work, latent=True))
        expand = Matrix(layer.v_head_dim, layer.latent_dim, heads, quantised=False)
        yield product(deployment, "expand V from the latent", part.tokens, expand)


def _expanded(deployment: Deployment, layer: LatentAttention, part: Part, heads: int) -> Calls:
    """Prefill rebuilds every head's K and V from the latents, the cached ones included."""
    rows, dim = part.batch * part.kv_len, layer.nope_dim + layer.rope_dim
    expansion = layer.matrices(deployment.model.hidden, deployment.attention_tp)["KV expansion"]
    yield product(deployment, "KV expansion", rows, expansion)
    yield one_pass(deployment, "join K's parts", rows, heads * layer.nope_dim + layer.rope_dim, heads * dim)
    work = _workload(deployment, part, heads, heads, dim, layer.v_head_dim)
    yield Call("attention", "attention", replace(work, kv_dtype=work.dtype))


def _compressed(
    deployment: Deployment, layer: CompressedAttention, parts: tuple[Part, ...], tokens: int
) -> Calls:
    heads, dim = layer.q_heads // deployment.attention_tp, layer.head_dim
    rotated = (heads + 1) * dim
    yield one_pass(deployment, "norms, RoPE and KV append", tokens, rotated, rotated, flops=6, reduces=True)
    if layer.ratio:
        pooled = layer.pooled_values
        yield one_pass(deployment, f"pool {layer.ratio} tokens", tokens, pooled, pooled / 2, flops=3, exps=1)
    for part in parts:
        mean_len = part.kv_len - part.q_len // 2
        pools = mean_len // layer.ratio if layer.ratio else 0
        if 0 < layer.index_topk < pools:
            yield from _index(deployment, layer, part, part.kv_len // layer.ratio)
        rows = min(mean_len, layer.window) + min(pools, layer.index_topk or pools)
        name = f"compressed attention, {layer.ratio}:1" if layer.ratio else "sliding-window attention"
        yield _gathered(deployment, name, part, rows, heads, dim, dim)


def _index(deployment: Deployment, layer: IndexedAttention, part: Part, rows: int) -> Calls:
    """Every GPU scores a sequence's `rows`, and keeps each query's best.

    The scores are one fp8 product, for which an attention call with half the heads, and so two, stands in.
    """
    seen = max(1, rows - rows * part.q_len // (2 * part.kv_len))  # by the mean query
    heads, dim = ceil_div(layer.index_heads, 2), layer.index_dim
    scores = _workload(deployment, part._replace(kv_len=seen), heads, 1, dim, dim, causal=False)
    dtype = "fp8" if deployment.gpu.architecture in FP8_INDEXERS else scores.dtype
    yield Call("indexer scores", "attention", replace(scores, dtype=dtype, kv_dtype="fp8"), stand_in=True)
    best = one_pass(deployment, "indexer top-k", part.tokens, 2 * seen, 2 * layer.index_topk, reduces=True)
    yield best._replace(stand_in=True)


def _gathered(
    deployment: Deployment, name: str, part: Part, rows: int, heads: int, head_dim: int, v_head_dim: int
) -> Call:
    """Each query attends to its own `rows` of the cache, so no tile holds two queries."""
    if part.phase == "decode":
        part = Part("decode", part.tokens, 1, rows)
    else:  # a prompt's queries find each other's rows in L2
        part, heads = part._replace(kv_len=rows), round_up(heads, SPARSE_TILE_HEADS)
    work = _workload(deployment, part, heads, 1, head_dim, v_head_dim, causal=False)
    return Call(name, "attention", replace(work, latent=True), stand_in=True)


def _linear(deployment: Deployment, layer: LinearAttention, parts: tuple[Part, ...], tokens: int) -> Calls:
    tp, size = deployment.attention_tp, ELEMENT_BYTES[deployment.wide_dtype]
    channels, heads = layer.conv_channels(tp), layer.value_heads // tp
    outputs, state_values = heads * layer.value_dim, heads * layer.key_dim * layer.value_dim
    yield one_pass(deployment, "convolution", tokens, channels, channels, flops=2 * layer.conv_width, exps=1)
    for part in parts:
        state_bytes = part.batch * layer.state_bytes(tp)
        if part.phase == "decode":  # decay, read out, write and read out again, on the CUDA cores
            reads, writes = (state_bytes + part.tokens * values * size for values in (channels, outputs))
            update = Elementwise("delta rule", part.batch, reads, writes, 7.0 * part.tokens * state_values)
            yield Call("recurrent state update", "attention", update, stand_in=True)
            continue
        # Each chunk of each head meets the state three times, and itself about as much again.
        chunks = part.batch * heads * ceil_div(part.q_len, DELTA_CHUNK)
        wide = deployment.wide_dtype
        products = Gemm(DELTA_CHUNK, layer.value_dim, layer.key_dim, wide, wide, chunks)
        yield Call("chunked delta rule", "attention", products, repeats=5, stand_in=True)
    yield one_pass(deployment, "gated norm", tokens, 2 * outputs, outputs, flops=6, exps=1, reduces=True)


def _workload(
    deployment: Deployment,
    part: Part,
    q_heads: int,
    kv_heads: int,
    head_dim: int,
    v_head_dim: int,
    causal: bool = True,
    window: int = 0,
) -> Attention:
    sequences, shape = (Sequences(part.batch, part.kv_len),), (q_heads, kv_heads, head_dim, v_head_dim)
    masks = causal and part.q_len > 1, window if window < part.kv_len else 0
    return Attention(
        sequences, *shape, part.q_len, part.phase, *masks, deployment.wide_dtype, deployment.kv_dtype
    )
