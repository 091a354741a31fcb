"""The command line that starts a plan's servers in vLLM or SGLang."""

import json
import shlex
from pathlib import Path

from tilecast.model.llm.deployment import Deployment
from tilecast.model.llm.description import Model
from tilecast.serving.simulation import Plan

Flags = dict[str, object]  # True is a switch, and whatever is false is left out

DTYPES = {"fp16": "float16", "fp32": "float32"}
WIDE = ("bf16", "fp16", "fp32")


class _Variable(str):
    """The shell fills it in, so it alone is not quoted as text."""


CHECKPOINT, HEAD, HEAD_PORT = map(_Variable, ('"$MODEL"', '"$HEAD_NODE"', '"$HEAD_NODE:5000"'))


def launch_command(plan: Plan, longest: int) -> str | None:
    """For one replica's first node. With separate prefill, a second line starts a prefill worker."""
    engine = plan.deployment.engine
    if not engine or engine.name not in ("vllm", "sglang"):
        return None
    workers = {"decode": plan.deployment, "prefill": plan.prefill} if plan.prefill else {"": plan.deployment}
    program, flags = (
        ("vllm serve", _vllm)
        if engine.name == "vllm"
        else ("python -m sglang.launch_server --model-path", _sglang)
    )
    lines = []
    for role, layout in workers.items():
        words = [program, _quoted(_checkpoint(layout))]
        for name, value in flags(plan, layout, role, longest).items():
            words += [f"--{name}"] if value is True else [f"--{name}", _quoted(value)] if value else []
        lines.append(" ".join(words))
    return "\n".join(lines)


def _vllm(plan: Plan, layout: Deployment, role: str, longest: int) -> Flags:
    groups, chunk_size = layout.attention_groups, plan.chunk_size or layout.budget.chunk_size
    draft = (
        {"method": "draft_model", "model": plan.draft.source}
        if isinstance(plan.draft, Model)
        else {"method": "ngram"}
    )
    transfer = {
        "kv_connector": "NixlConnector",
        "kv_role": "kv_producer" if role == "prefill" else "kv_consumer",
    }
    deepep = "deepep_low_latency" if role == "decode" else "deepep_high_throughput"
    return {
        "tensor-parallel-size": layout.attention_tp,
        "pipeline-parallel-size": layout.pp > 1 and layout.pp,
        "data-parallel-size": groups > 1 and groups,
        "enable-expert-parallel": layout.ep > 1,
        "all2all-backend": _uses_deepep(layout) and deepep,
        "max-num-batched-tokens": chunk_size,
        "max-num-seqs": min(plan.max_seqs or layout.budget.max_seqs, chunk_size),
        "max-model-len": longest,
        "gpu-memory-utilization": layout.given_fraction,
        **_types(layout, "fp8"),
        "speculative-config": _drafts(plan)
        and json.dumps(draft | {"num_speculative_tokens": plan.draft_len}),
        "kv-transfer-config": role and json.dumps(transfer),
        **({"nnodes": layout.nodes, "node-rank": "0", "master-addr": HEAD} if layout.nodes > 1 else {}),
    }


def _sglang(plan: Plan, layout: Deployment, role: str, longest: int) -> Flags:
    """Its TP counts all of a stage's GPUs, and it divides the budgets among the groups of DP attention."""
    groups, has_model = layout.attention_groups, isinstance(plan.draft, Model)
    speculation: Flags = {
        "speculative-algorithm": "STANDALONE" if has_model else "NGRAM",
        "speculative-draft-model-path": isinstance(plan.draft, Model) and plan.draft.source,
        "speculative-num-steps": has_model and plan.draft_len,
        "speculative-eagle-topk": int(has_model),
        "speculative-num-draft-tokens": plan.draft_len + 1,
    }
    return {
        "tp-size": layout.stage_gpus,
        "pp-size": layout.pp > 1 and layout.pp,
        "dp-size": groups > 1 and groups,
        "enable-dp-attention": groups > 1,
        "ep-size": layout.ep > 1 and layout.ep,
        "moe-a2a-backend": _uses_deepep(layout) and "deepep",
        "chunked-prefill-size": groups * (plan.chunk_size or layout.budget.chunk_size),
        "max-running-requests": groups * (plan.max_seqs or layout.budget.max_seqs),
        "context-length": longest,
        "mem-fraction-static": layout.given_fraction,
        **_types(layout, "fp8_e4m3"),
        **(speculation if _drafts(plan) else {}),
        "disaggregation-mode": role,
        **(
            {"nnodes": layout.nodes, "node-rank": "0", "dist-init-addr": HEAD_PORT}
            if layout.nodes > 1
            else {}
        ),
    }


def _types(layout: Deployment, fp8: str) -> Flags:
    return {
        "dtype": DTYPES.get(layout.dtype),
        "quantization": _quantises(layout) and "fp8",
        "kv-cache-dtype": layout.kv_dtype == "fp8" and fp8,
    }


def _quantises(layout: Deployment) -> bool:
    """Both engines can narrow 16-bit weights to fp8 as they load them."""
    return layout.weight_dtype == "fp8" and _stored(layout) == {None}


def _stored(layout: Deployment) -> set[str | None]:
    types = layout.model.weight_dtype, layout.model.expert_dtype or layout.model.weight_dtype
    return {None if dtype in WIDE else dtype for dtype in types}


def _checkpoint(layout: Deployment) -> str:
    """Its Hub id or its folder, unless we only know a config, or the weights must be stored another way."""
    source, asked = layout.model.source, layout.given_weight_dtype
    if asked and not _quantises(layout) and _stored(layout) != {None if asked in WIDE else asked}:
        return CHECKPOINT
    if Path(source).name == "config.json":
        return str(Path(source).absolute().parent)
    return CHECKPOINT if not source or source.endswith(".json") or "@" in source else source


def _drafts(plan: Plan) -> bool:
    """A draft that is given as a share of a step names no method."""
    return isinstance(plan.draft, Model) or plan.draft == 0


def _uses_deepep(layout: Deployment) -> bool:
    return (
        layout.ep > 1
        and layout.attention_groups > 1
        and layout.stage_gpus > layout.gpu.node_gpus
        and layout.gpu.has("cuda")
    )


def _quoted(value: object) -> str:
    return value if isinstance(value, _Variable) else shlex.quote(str(value))
