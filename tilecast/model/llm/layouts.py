"""Layouts that an engine refuses to start with, and the nearest one that it takes."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from tilecast.errors import InputError
from tilecast.model.llm.deployment import Deployment
from tilecast.model.llm.layers import EXPERTS


class Refusal(NamedTuple):
    """`size` split `ways` ways is not a multiple of `unit`; or the engine never splits in both ways."""

    rule: Literal["scale groups", "uneven experts", "TP within EP"]
    matrix: str = EXPERTS
    size: int = 0
    ways: int = 1
    unit: int = 1


def refusal(deployment: Deployment) -> Refusal | None:
    if not deployment.engine or deployment.stage_gpus == 1:
        return None
    allowed, ep, moe = deployment.engine.layouts, deployment.ep, deployment.model.moe
    if not allowed.tp_within_ep and ep > 1 and deployment.expert_tp > 1:
        return Refusal("TP within EP")
    if not allowed.uneven_experts and moe and moe.experts % ep:
        return Refusal("uneven experts", size=moe.experts, ways=ep)
    return None if allowed.splits_scale_groups else next(_split_groups(deployment), None)


def _split_groups(deployment: Deployment) -> Iterator[Refusal]:
    """The checkpoint's own groups run along K, which is the side on which an output projection is split."""
    model = deployment.model
    for moe in model.mixtures:
        stored, ways = deployment.format(moe, EXPERTS), deployment.expert_tp
        if (
            stored.rows > 1 and ways > 1 and moe.width % (ways * stored.group)
        ):  # other groups are made smaller
            yield Refusal("scale groups", EXPERTS, moe.width, ways, stored.group)
    for kind in model.kinds:
        ways, whole = deployment.tp_of(kind), kind.matrices(model.hidden, 1)
        for name, share in kind.matrices(model.hidden, ways).items():
            own = dict(kind.formats).get(name)
            split = own and own.group and own == deployment.format(kind, name) and share.k < whole[name].k
            if own and split and share.k % own.group:
                yield Refusal("scale groups", name, whole[name].k, ways, own.group)


def accepted(deployment: Deployment) -> Deployment | None:
    """On as many GPUs: with whole experts, then with DP attention too, then with stages in place of TP."""
    gpus = deployment.stage_gpus
    changes: list[dict[str, Any]] = [{"ep": gpus}, {"ep": gpus, "dp_attention": True}]
    for tp in range(gpus, 0, -1):
        if gpus % tp == 0:
            changes += [{"tp": tp, "ep": ep, "pp": deployment.gpus // tp} for ep in (1, tp)]
    for change in changes:
        with suppress(InputError):  # the model cannot be split that way
            if not refusal(other := replace(deployment, **change)):
                return other
    return None
