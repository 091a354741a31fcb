"""What one forward step launches on one GPU, in order, with how often each call runs."""

from collections.abc import Iterable, Iterator

from tilecast.model.dtypes import ELEMENT_BYTES
from tilecast.model.launch import ceil_div
from tilecast.model.llm.attention import attention_calls
from tilecast.model.llm.deployment import Deployment
from tilecast.model.llm.layers import EXPERTS, Mlp, Moe
from tilecast.model.llm.operations import (
    Call,
    Calls,
    Parts,
    count_tokens,
    exchange,
    fullest_share,
    one_pass,
    product,
)
from tilecast.model.workloads import Collective, Experts, Gemm, HostWork, Workload

LOW_LATENCY_TOKENS = 256  # of one GPU, the most for which engines size DeepEP's low-latency buffers


def forward_calls(deployment: Deployment, parts: Parts) -> Iterator[tuple[int, Iterable[Call]]]:
    """The replica's `parts` through every stage: each kind of layer's count, and its calls."""
    model, layers = deployment.model, deployment.model.layers
    own = fullest_share(parts, deployment.attention_groups)  # what one GPU attends for
    tp_group = fullest_share(parts, deployment.stage_gpus // deployment.tp)
    own_tokens = count_tokens(own)

    yield 1, _residual(deployment, own_tokens)
    for layer in model.attention:
        yield layer.layers, attention_calls(deployment, layer, own)
    attentions = sum([layer.layers for layer in model.attention])
    yield attentions, _all_reduce(deployment, deployment.attention_tp, own_tokens)
    for kind in model.feed_forward:
        if isinstance(kind, Mlp):
            yield kind.layers, _dense(deployment, kind, count_tokens(tp_group))
        else:
            yield kind.layers, _mixture(deployment, kind, own_tokens, count_tokens(parts))
    if deployment.pp > 1:
        yield from _between_stages(deployment, own_tokens * model.hidden * (1 + model.streams))
    yield 1, head_calls(deployment, sum([part.sampled for part in tp_group]))
    if engine := deployment.engine:
        sequences = sum([part.batch for part in own])
        yield layers, [Call(f"{engine.name} fixed cost a layer", "engine", HostWork(engine, "layer_us"))]
        yield (
            sequences,
            [Call(f"{engine.name} fixed cost a sequence", "engine", HostWork(engine, "sequence_us"))],
        )


def _residual(deployment: Deployment, tokens: int) -> Calls:
    """What the layers do to the residual stream, around each attention and MLP."""
    model = deployment.model
    hidden, streams = model.hidden, model.streams
    adds = model.layers if model.norms == 1 else model.sublayers
    reduced_bytes = tokens * hidden * ELEMENT_BYTES[deployment.wide_dtype]
    all_reduces = deployment.attention_groups == 1 and 1 < deployment.tp <= deployment.gpu.link_gpus
    fused = all_reduces and reduced_bytes <= deployment.fusions.allreduce_norm_bytes
    yield Call("add and norm", "elementwise", _add_and_norm(deployment, tokens), adds, hidden=fused)
    if model.norms > 2 and deployment.engine:  # a bare step fuses these too
        alone = one_pass(deployment, "norm", tokens, hidden, hidden, flops=3, reduces=True)
        yield alone._replace(repeats=model.layers * (model.norms - 2))
    if streams > 1:
        values = (streams + 1) * hidden
        mix = one_pass(deployment, "mix residual streams", tokens, values, values, 2 * streams, reduces=True)
        yield mix._replace(repeats=2 * model.sublayers)


def _add_and_norm(deployment: Deployment, tokens: int) -> Workload:
    both = 2 * deployment.model.hidden  # a token's residual, and a sublayer's output or input
    return one_pass(deployment, "add and norm", tokens, both, both, flops=2, reduces=True).workload


def _mlp(deployment: Deployment, layer: Mlp | Moe, tokens: int) -> Calls:
    """A dense MLP, or a mixture's shared expert."""
    *_, (up_name, up), (down_name, down) = deployment.weights[layer].items()
    activation = "activation times up" if layer.gated else "activation"
    activation = activation if isinstance(layer, Mlp) else f"shared {activation}"
    yield product(up_name, tokens, up)
    yield one_pass(deployment, activation, tokens, up.n, down.k, flops=4, exps=1)
    yield product(down_name, tokens, down)


def _dense(deployment: Deployment, mlp: Mlp, tokens: int) -> Calls:
    yield from _mlp(deployment, mlp, tokens)
    if deployment.dp_attention:
        yield from _gather_and_scatter(deployment, deployment.tp, tokens)
    else:
        yield from _all_reduce(deployment, deployment.tp, tokens)


def _mixture(deployment: Deployment, moe: Moe, own_tokens: int, tokens: int) -> Calls:
    """A GPU routes its own tokens and runs the shared expert on them; its routed experts serve everyone's."""
    hidden, gpus = deployment.model.hidden, deployment.stage_gpus
    for name, weight in deployment.weights[moe].items():
        if name == "router" and own_tokens <= deployment.fusions.router_tokens:
            # A block for each expert reads its row of the weight.
            yield one_pass(
                deployment, name, moe.experts, hidden, own_tokens, 2 * hidden, reduces=True
            )._replace(stand_in=True)
        elif not name.startswith("shared"):
            yield product(name, own_tokens, weight)
    hidden, stored = moe.latent_dim or hidden, deployment.format(moe, EXPERTS)
    # For experts with no gate, gated ones with the same weights and FLOPs stand in.
    width = ceil_div((2 + moe.gated) * moe.width, 3 * deployment.expert_tp)
    shape = tokens, hidden, width, moe.experts, moe.topk, deployment.routing
    dtype, weight_dtype = deployment.gemm_dtypes(stored)
    if stored.scales == "mxfp4" and dtype == deployment.wide_dtype and deployment.fusions.mxfp4_takes_fp8:
        dtype = "fp8" if deployment.gpu.fp4_speedup else dtype
    routed = Experts(*shape, dtype, weight_dtype, deployment.ep, deployment.scales(stored))
    yield Call(EXPERTS, "experts", routed, stand_in=not moe.gated)
    if moe.shared_width:
        beside = tokens <= deployment.fusions.shared_expert_tokens
        yield from (call._replace(hidden=beside) for call in _mlp(deployment, moe, own_tokens))
    if deployment.attention_groups == 1:  # every GPU already has every token
        yield from _all_reduce(deployment, gpus, tokens)
    elif deployment.ep == 1:
        yield from _gather_and_scatter(deployment, gpus, tokens)
    else:
        yield from _dispatch_and_combine(deployment, routed, own_tokens / deployment.attention_tp)
        yield from _all_reduce(deployment, deployment.attention_tp, own_tokens)


def _dispatch_and_combine(deployment: Deployment, routed: Experts, tokens: float) -> Calls:
    gpus, copies = deployment.stage_gpus, routed.topk * deployment.expert_tp
    (combine,) = exchange(deployment, "all-to-all", "alltoall", gpus, tokens * copies * routed.hidden)
    if gpus <= deployment.gpu.node_gpus:
        yield combine._replace(repeats=2)
        return
    # DeepEP sends tokens in the type that the experts take. In a large step, each goes once to a node.
    fanout = routed.topk if tokens > LOW_LATENCY_TOKENS else 1
    for dtype in (routed.dtype, deployment.wide_dtype):
        sent_bytes = tokens * copies * routed.hidden * ELEMENT_BYTES[dtype]
        yield combine._replace(workload=Collective("alltoall", gpus, sent_bytes, deployment.network, fanout))


def _between_stages(deployment: Deployment, values: int) -> Iterator[tuple[int, Calls]]:
    """Between nodes, each GPU of a TP group sends one share, and its counterpart gathers the rest."""
    node_gpus, tp = deployment.gpu.node_gpus, deployment.attention_tp
    crossings = min(deployment.pp, deployment.nodes) - 1
    if within := deployment.pp - 1 - crossings:
        yield within, exchange(deployment, "send to next stage", "send", 2, values)
    if crossings:
        yield crossings, exchange(deployment, "send to next node", "send", 2 * node_gpus, values / tp)
        yield crossings, exchange(deployment, "all-gather", "allgather", tp, values)


def head_calls(deployment: Deployment, rows: int) -> Calls:
    model, tp = deployment.model, deployment.tp
    yield Call("last norm", "elementwise", _add_and_norm(deployment, rows))
    stored = deployment.head_format
    types = *deployment.gemm_dtypes(stored), 1, deployment.scales(stored)
    yield Call("head", "matmul", Gemm(rows, ceil_div(model.vocab, tp), model.hidden, *types))
    yield from exchange(deployment, "gather logits", "allgather", tp, rows * model.vocab)


def _all_reduce(deployment: Deployment, gpus: int, tokens: int) -> Calls:
    return exchange(deployment, "all-reduce", "allreduce", gpus, tokens * deployment.model.hidden)


def _gather_and_scatter(deployment: Deployment, gpus: int, tokens: int) -> Calls:
    values = tokens * deployment.model.hidden
    yield from exchange(deployment, "all-gather", "allgather", gpus, values)
    yield from exchange(deployment, "reduce-scatter", "reducescatter", gpus, values)
