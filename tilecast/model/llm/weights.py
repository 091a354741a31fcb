"""The weights on the fullest GPU, and what an engine loads beside them."""

from collections import Counter
from functools import lru_cache

from tilecast.model.dtypes import ELEMENT_BYTES
from tilecast.model.launch import ceil_div, round_up
from tilecast.model.llm.deployment import Deployment
from tilecast.model.llm.formats import Format
from tilecast.model.llm.layers import EXPERTS, GroupedAttention, LatentAttention, Moe


def weight_bytes(deployment: Deployment) -> int:
    model, wide = deployment.model, ELEMENT_BYTES[deployment.wide_dtype]
    layer_bytes = (model.vectors + model.layer_embeddings / deployment.tp) * wide
    for kind in model.kinds:
        for name, matrix in kind.matrices(model.hidden, deployment.tp_of(kind)).items():
            size = deployment.format(kind, name).element_bytes if matrix.quantised else wide
            layer_bytes += kind.layers * matrix.values * size
    layer_bytes += sum(_expert_bytes(deployment, moe) for moe in model.mixtures)
    tables = [wide] if model.tied_head else [wide, deployment.head_format.element_bytes]
    size = sum(tables) if deployment.pp == 1 else max(tables)  # a stage has the embedding or the head
    return round(
        layer_bytes * deployment.stage_share + ceil_div(model.vocab, deployment.tp) * model.hidden * size
    )


def _expert_bytes(deployment: Deployment, moe: Moe) -> float:
    values = ceil_div(moe.experts, deployment.ep) * moe.expert_values(
        deployment.model.hidden, deployment.expert_tp
    )
    return moe.layers * values * deployment.format(moe, EXPERTS).element_bytes


def vision_bytes(deployment: Deployment) -> int:
    """Only an engine loads the tower. It is split as attention is, and taken to be unquantised."""
    if not (deployment.engine and (vision := deployment.model.vision)):
        return 0
    return round(vision.parameters * ELEMENT_BYTES[deployment.wide_dtype] / deployment.attention_tp)


def loaded_bytes(deployment: Deployment) -> int:
    """What an engine logs as weights and the checkpoint lacks: RoPE's tables, and the padding of experts."""
    model, rules = deployment.model, deployment.memory_rules
    dims = {kind.head_dim for kind in model.attention if isinstance(kind, GroupedAttention)}
    dims |= {kind.rope_dim for kind in model.attention if isinstance(kind, LatentAttention)}
    tables = 0 if model.positions else model.max_context * sum(dims) * rules.rope_value_bytes
    padding = 0.0
    for moe in model.mixtures:
        if deployment.format(moe, EXPERTS).name == "MXFP4":
            sides = moe.latent_dim or model.hidden, ceil_div(moe.width, deployment.expert_tp)
            tall, wide = (
                round_up(side, unit or 1) / side
                for side, unit in zip(sides, rules.mxfp4_multiples, strict=True)
            )
            padding += _expert_bytes(deployment, moe) * (tall * wide - 1)
    return round(tables + padding * deployment.stage_share)


@lru_cache(maxsize=64)  # every row of a sweep names them
def formats_by_part(deployment: Deployment) -> dict[str, Counter[Format]]:
    """The parameters that each format holds, in each part of the layers that may be quantised."""
    model, parts = deployment.model, {part: Counter[Format]() for part in ("experts", "MLPs", "attention")}
    for kind in model.kinds:
        for name, values in kind.values(model.hidden).items():
            part = "experts" if name == EXPERTS else "attention" if kind in model.attention else "MLPs"
            parts[part][deployment.format(kind, name)] += kind.layers * values
    return parts
