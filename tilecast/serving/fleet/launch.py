"""The command line that starts a plan's servers in vLLM or SGLang."""

import json
import shlex
from itertools import count
from pathlib import Path

from tilecast.model.launch import ceil_div
from tilecast.model.llm.deployment import Deployment
from tilecast.model.llm.description import Model
from tilecast.model.llm.forward import LOW_LATENCY_TOKENS
from tilecast.serving.simulation import Plan

Flags = dict[str, object]  # True is a switch, and whatever is false is left out

DTYPES = {"fp16": "float16", "fp32": "float32"}
WIDE = ("bf16", "fp16", "fp32")
CACHE_DTYPES = {
    "vllm": {"fp8": "fp8", "int8": "int8_per_token_head", "fp4": "nvfp4"},
    "sglang": {"fp8": "fp8_e4m3", "fp4": "fp4_e2m1"},
}
# By a worker's role. The high-throughput kernels turn CUDA graphs off, so nothing that decodes uses them.
DEEPEP = {"prefill": "deepep_high_throughput", "decode": "deepep_low_latency", "": "deepep_v2"}
SGLANG_SPARE_TOKENS = 8  # it refuses a request that comes closer to its length limit
SGLANG_PAGE_TOKENS = 64  # its largest default page, which must divide a chunk


class _Variable(str):
    """The shell fills it in, so it alone is not quoted as text."""


DRAFT = "DRAFT_CHECKPOINT"  # no variable, since vLLM takes it inside quoted JSON
CHECKPOINT, HEAD, HEAD_PORT = map(_Variable, ('"$MODEL"', '"$HEAD_NODE"', '"$HEAD_NODE:5000"'))


def launch_command(plan: Plan, longest: int) -> str | None:
    """For one replica's first node. With separate prefill, a second line starts a prefill worker."""
    engine = plan.deployment.engine
    if not engine or engine.name not in CACHE_DTYPES:
        return None
    if plan.deployment.kv_dtype not in (*WIDE, *CACHE_DTYPES[engine.name]):
        return None
    workers = {"decode": plan.deployment, "prefill": plan.prefill} if plan.prefill else {"": plan.deployment}
    program, flags = (
        ("vllm serve", _vllm)
        if engine.name == "vllm"
        else ("python -m sglang.launch_server --model-path", _sglang)
    )
    lines = []
    for role, layout in workers.items():
        checkpoint, revision = (
            _checkpoint(layout.model, CHECKPOINT) if _is_loadable(layout) else (CHECKPOINT, "")
        )
        words = [program, _quoted(checkpoint)]
        for name, value in {"revision": revision, **flags(plan, layout, role, longest)}.items():
            words += [f"--{name}"] if value is True else [f"--{name}", _quoted(value)] if value else []
        lines.append(" ".join(words))
    return "\n".join(lines)


def _vllm(plan: Plan, layout: Deployment, role: str, longest: int) -> Flags:
    groups, tokens = layout.attention_groups, plan.chunk_size or layout.budget.chunk_size
    if _uses_deepep(layout) and role == "decode":  # whose buffers are sized for the whole budget
        tokens = min(tokens, LOW_LATENCY_TOKENS)
    seqs = min(plan.max_seqs or layout.budget.max_seqs, max(1, tokens // (1 + plan.draft_len)))
    draft: dict[str, object] = {"method": "ngram"}
    if isinstance(plan.draft, Model):
        checkpoint, revision = _checkpoint(plan.draft, DRAFT)
        draft = {"method": "draft_model", "model": checkpoint} | ({"revision": revision} if revision else {})
        tokens += seqs  # it keeps a token of the budget for each sequence's draft
    transfer = {
        "kv_connector": "NixlConnector",
        "kv_role": "kv_producer" if role == "prefill" else "kv_consumer",
    }
    return {
        "tensor-parallel-size": layout.attention_tp,
        "pipeline-parallel-size": layout.pp > 1 and layout.pp,
        "data-parallel-size": groups > 1 and groups,
        "enable-expert-parallel": layout.ep > 1,
        "all2all-backend": _uses_deepep(layout) and DEEPEP[role],
        "max-num-batched-tokens": tokens,
        "max-num-seqs": seqs,
        "max-model-len": longest,
        "gpu-memory-utilization": layout.given_fraction,
        **_types(layout, "vllm"),
        "speculative-config": _drafts(plan)
        and json.dumps(draft | {"num_speculative_tokens": plan.draft_len}),
        "kv-transfer-config": role and json.dumps(transfer),
        **_nodes(layout, {"master-addr": HEAD}),
    }


def _sglang(plan: Plan, layout: Deployment, role: str, longest: int) -> Flags:
    """Its TP counts all of a stage's GPUs, and it divides the budgets among the groups of DP attention."""
    groups, has_model = layout.attention_groups, isinstance(plan.draft, Model)
    checkpoint, revision = _checkpoint(plan.draft, DRAFT) if isinstance(plan.draft, Model) else ("", "")
    speculation: Flags = {
        "speculative-algorithm": "STANDALONE" if has_model else "NGRAM",
        "speculative-draft-model-path": checkpoint,
        "speculative-draft-model-revision": revision,
        "speculative-num-steps": has_model and plan.draft_len,
        "speculative-eagle-topk": int(has_model),
        "speculative-num-draft-tokens": plan.draft_len + 1,
    }
    pages = ceil_div(plan.chunk_size or layout.budget.chunk_size, SGLANG_PAGE_TOKENS)
    context = longest + SGLANG_SPARE_TOKENS
    return {
        "tp-size": layout.stage_gpus,
        "pp-size": layout.pp > 1 and layout.pp,
        "dp-size": groups > 1 and groups,
        "enable-dp-attention": groups > 1,
        "moe-dense-tp-size": int(groups > 1 and layout.tp == 1),
        "ep-size": layout.ep > 1 and layout.ep,
        "moe-a2a-backend": _uses_deepep(layout) and "deepep",
        "chunked-prefill-size": groups * pages * SGLANG_PAGE_TOKENS,
        "max-running-requests": groups * (plan.max_seqs or layout.budget.max_seqs),
        "context-length": max(longest, min(context, layout.model.max_context or context)),
        "mem-fraction-static": layout.given_fraction,
        **_types(layout, "sglang"),
        **(speculation if _drafts(plan) else {}),
        "disaggregation-mode": role,
        **_nodes(layout, {"dist-init-addr": HEAD_PORT}),
    }


def _nodes(layout: Deployment, head: Flags) -> Flags:
    """Both engines deal the GPUs evenly, so a node has whole stages or an even part of one."""
    if layout.nodes == 1:
        return {}
    nodes = next(
        nodes
        for nodes in count(layout.nodes)
        if layout.gpus % nodes == 0 and not (layout.pp % nodes and nodes % layout.pp)
    )
    return {"nnodes": nodes, "node-rank": "0", **head}


def _types(layout: Deployment, engine: str) -> Flags:
    widened = layout.model.kv_dtype and layout.model.kv_dtype not in WIDE  # or else the checkpoint's applies
    return {
        "dtype": DTYPES.get(layout.dtype),
        "quantization": _quantises(layout) and "fp8",
        "kv-cache-dtype": CACHE_DTYPES[engine].get(layout.kv_dtype, widened and "bfloat16"),
    }


def _quantises(layout: Deployment) -> bool:
    """Both engines can narrow 16-bit weights to fp8 as they load them."""
    return layout.weight_dtype == "fp8" and _stored(layout) == {None}


def _stored(layout: Deployment) -> set[str | None]:
    types = layout.model.weight_dtype, layout.model.expert_dtype or layout.model.weight_dtype
    return {None if dtype in WIDE else dtype for dtype in types}


def _is_loadable(layout: Deployment) -> bool:
    """Whether the model's own checkpoint gives the weights that were asked for."""
    used = {None if dtype in WIDE else dtype for dtype in (layout.weight_dtype, layout.expert_dtype)}
    return _quantises(layout) or _stored(layout) == used


def _checkpoint(model: Model, unknown: str) -> tuple[str, str]:
    """Its Hub id and revision, or its folder. A lone config, or a preset with no id, gives neither."""
    if (path := Path(model.source)).name == "config.json":
        folder = str(path.absolute().parent)
        return folder if folder.isprintable() else unknown, ""
    name, _, revision = model.source.partition("@")
    return (name, revision) if "/" in name and not path.is_file() else (unknown, "")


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
