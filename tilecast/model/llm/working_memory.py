"""What a step takes beside the weights and the cache: activations, logits, graphs and libraries' buffers."""

from tilecast.hw_profiles.engine_memory import Runner
from tilecast.model.dtypes import ELEMENT_BYTES
from tilecast.model.llm.deployment import NODE_GPUS, Deployment
from tilecast.model.llm.layers import LatentAttention, Mlp, Moe

LIVE_STREAMS = 4  # vectors of the hidden size in a layer: embedding, residual, input and output


def activation_bytes(deployment: Deployment) -> int:
    """The peak of the largest step. An engine's is its layers' or its sampler's, over its workspaces."""
    model, tokens = deployment.model, deployment.budget.chunk_size
    size = ELEMENT_BYTES[deployment.wide_dtype]
    if not deployment.engine:
        widest = max(_inner_values(kind, deployment) for kind in model.feed_forward)
        return round(tokens * ((1 + model.streams) * model.hidden + widest) * size)
    inner = max(tokens * _dense_values(kind, deployment) for kind in model.feed_forward)
    layers = tokens * (LIVE_STREAMS - 1 + model.streams) * model.hidden + max(inner, _expansion(deployment))
    logits = deployment.budget.max_seqs * model.vocab * (size + 4 * _runner(deployment).logit_copies)
    sampler = logits + 2 * tokens * model.hidden * size  # the step's embeddings and outputs are still held
    experts = max((_expert_workspace(moe, deployment) for moe in model.mixtures), default=0)
    return round(max(layers * size, sampler) + experts * size)


def graph_bytes(deployment: Deployment) -> int:
    """The CUDA graphs, where the engine counts them inside its fraction."""
    if not (_runner(deployment).counts_graphs and deployment.gpu.has("cuda")):
        return 0
    return round(deployment.memory_rules.graph_layer_bytes * deployment.model.layers * deployment.stage_share)


def outside_torch_bytes(deployment: Deployment) -> int:
    rules = deployment.memory_rules
    linked = deployment.stage_gpus > 1 and deployment.gpu.link_bandwidth > 0
    held = rules.outside_torch_bytes + rules.collective_bytes * linked
    # An engine with a reserve takes its fraction of what these leave free.
    return round(held * deployment.memory_fraction) if rules.reserve else held


def _runner(deployment: Deployment) -> Runner:
    runners, model = deployment.memory_rules.runners, deployment.model
    model_type = "" if model.vision else model.model_type  # with a tower it is another class
    return next((one for one in runners if model_type in one.model_types or not one.model_types), Runner())


def _inner_values(kind: Mlp | Moe, deployment: Deployment) -> float:
    """What a token has in flight inside an MLP, before and after its activation."""
    if isinstance(kind, Mlp):
        return _dense_values(kind, deployment)
    inner = (2 + kind.gated) * kind.width / deployment.expert_tp
    return kind.topk * (inner + (kind.latent_dim or deployment.model.hidden)) / deployment.ep


def _dense_values(kind: Mlp | Moe, deployment: Deployment) -> float:
    width = kind.width if isinstance(kind, Mlp) else kind.shared_width
    return (2 + kind.gated) * width / deployment.tp_of(kind)


def _expert_workspace(moe: Moe, deployment: Deployment) -> float:
    """Two buffers with a row for every routed token, even one whose expert is on another GPU."""
    tokens = deployment.budget.chunk_size * min(deployment.attention_groups, NODE_GPUS)
    hidden, width = moe.latent_dim or deployment.model.hidden, moe.width / deployment.expert_tp
    return tokens * moe.topk * (max(hidden, width) + max(hidden, (1 + moe.gated) * width))


def _expansion(deployment: Deployment) -> float:
    latent = (kind for kind in deployment.model.attention if isinstance(kind, LatentAttention))
    values = max((kind.q_heads * (kind.nope_dim + kind.v_head_dim) for kind in latent), default=0)
    return deployment.memory_rules.latent_workspace_tokens * values / deployment.attention_tp
