"""What each kind of attention layer launches on one GPU, from its first projection to its last."""

from tilecast.model.dtypes import ELEMENT_BYTES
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
from tilecast.model.llm.operations import Call, Calls, Part, one_pass, product
from tilecast.model.workloads import Attention, Elementwise, Gemm, Sequences

DELTA_CHUNK = 64  # tokens that the chunked delta rule handles with one set of products


def attention_calls(deployment: Deployment, layer: Layer, parts: tuple[Part, ...]) -> Calls:
    tokens = sum(part.tokens for part in parts)
    matrices = layer.matrices(deployment.model.hidden, deployment.attention_tp)
    matrices.pop("KV expansion", None)  # how it is applied depends on the phase
    for name, matrix in matrices.items():
        if "output" not in name:
            yield from product(deployment, name, tokens, matrix)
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
            yield from product(deployment, name, tokens, matrix)


def _grouped(deployment: Deployment, layer: GroupedAttention, parts: tuple[Part, ...], tokens: int) -> Calls:
    q_heads, kv_heads = layer.heads(deployment.attention_tp)
    dim = layer.head_dim
    rotated = (q_heads + kv_heads) * dim
    if layer.qk_norm:
        yield one_pass(deployment, "Q and K norm", tokens, rotated, rotated, flops=3, reduces=True)
    if not deployment.engine:
        name = "KV append" if deployment.model.positions else "RoPE and KV append"
        yield one_pass(deployment, name, tokens, rotated + kv_heads * dim, rotated + kv_heads * dim, flops=3)
    elif not deployment.model.positions:  # an engine's attention call writes the cache itself
        yield one_pass(deployment, "RoPE", tokens, rotated, rotated, flops=3)
    name = "sliding-window attention" if layer.window else "chunked attention" if layer.chunk else "attention"
    for part in parts:
        for piece in _within_chunks(part, layer.chunk) if layer.chunk else (part,):
            window = layer.window if layer.window < piece.kv_len else 0
            label = f"{name} ({part.phase})" if len(parts) > 1 else name
            yield _attend(deployment, label, piece, q_heads, kv_heads, dim, dim, window)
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
        if sparse:
            yield from _index(deployment, layer, part, part.kv_len)
            part = _each_with_its_own(part, layer.index_topk)
        absorb = Matrix(layer.latent_dim, layer.nope_dim, heads, quantised=False)
        yield from product(deployment, "absorb K into the query", part.tokens, absorb)
        name = "sparse latent attention" if sparse else "latent attention"
        yield _attend(deployment, name, part, heads, 1, row, layer.latent_dim, latent=True)
        expand = Matrix(layer.v_head_dim, layer.latent_dim, heads, quantised=False)
        yield from product(deployment, "expand V from the latent", part.tokens, expand)


def _expanded(deployment: Deployment, layer: LatentAttention, part: Part, heads: int) -> Calls:
    """Prefill rebuilds every head's K and V from the latents, the cached ones included."""
    rows, dim = part.batch * part.kv_len, layer.nope_dim + layer.rope_dim
    expansion = layer.matrices(deployment.model.hidden, deployment.attention_tp)["KV expansion"]
    yield from product(deployment, "KV expansion", rows, expansion)
    yield one_pass(deployment, "join K's parts", rows, heads * layer.nope_dim + layer.rope_dim, heads * dim)
    yield _attend(deployment, "attention", part, heads, heads, dim, layer.v_head_dim, cached=False)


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
        yield _attend(deployment, name, _each_with_its_own(part, rows), heads, 1, dim, dim, latent=True)


def _index(deployment: Deployment, layer: IndexedAttention, part: Part, rows: int) -> Calls:
    """Every GPU scores all `rows` of each sequence, and keeps each query's best.

    The scores are an attention call's first product without its second, which half the head size stands for.
    """
    whole = part._replace(
        kv_len=rows, q_len=min(part.q_len, rows), batch=part.tokens // min(part.q_len, rows)
    )
    half = layer.index_dim // 2 or 1
    yield _attend(deployment, "indexer scores", whole, layer.index_heads, 1, half, half)
    yield one_pass(deployment, "indexer top-k", part.tokens, 2 * rows, 2 * layer.index_topk, reduces=True)


def _each_with_its_own(part: Part, rows: int) -> Part:
    """Where each query gathers its own `rows` of the cache, each is a sequence of one token."""
    return Part("decode", part.tokens, 1, rows)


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
            yield Call("recurrent state update", "attention", update)
            continue
        # Each chunk of each head meets the state three times, and itself about as much again.
        chunks = part.batch * heads * -(-part.q_len // DELTA_CHUNK)
        wide = deployment.wide_dtype
        products = Gemm(DELTA_CHUNK, layer.value_dim, layer.key_dim, wide, wide, chunks)
        yield Call("chunked delta rule", "attention", products, repeats=5)
    yield one_pass(deployment, "gated norm", tokens, 2 * outputs, outputs, flops=6, exps=1, reduces=True)


def _attend(
    deployment: Deployment,
    name: str,
    part: Part,
    q_heads: int,
    kv_heads: int,
    head_dim: int,
    v_head_dim: int,
    window: int = 0,
    latent: bool = False,
    cached: bool = True,
) -> Call:
    work = Attention(
        (Sequences(part.batch, part.kv_len),),
        q_heads,
        kv_heads,
        head_dim,
        v_head_dim,
        part.q_len,
        part.phase,
        part.q_len > 1,
        window,
        deployment.wide_dtype,
        deployment.kv_dtype if cached else deployment.wide_dtype,
        latent,
    )
    return Call(name, "attention", work)
