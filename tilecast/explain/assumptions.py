"""What an answer assumed, and what may make it wrong, in sentences."""

from collections.abc import Iterator

from tilecast.explain.checkpoints import checkpoint_warnings, format_notes
from tilecast.explain.engine_memory import memory_notes, memory_warnings
from tilecast.explain.masks import mask_notes
from tilecast.explain.side_effects import idle_overrides, override_notes
from tilecast.explain.simulations import overload, simulation_notes
from tilecast.hw_profiles.engine import ENGINES
from tilecast.model.estimate import Estimate
from tilecast.model.launch import ceil_div
from tilecast.model.llm import Deployment, Memory, Step
from tilecast.model.llm.layers import IndexedAttention
from tilecast.model.result import Result
from tilecast.model.workloads import NETWORK_GBPS, Attention
from tilecast.readable import listed
from tilecast.serving import Comparison, Generation, Simulation


def notes(result: Result) -> Iterator[str]:
    if isinstance(result, Estimate):
        yield from override_notes(result)
    if isinstance(result, Step | Memory | Generation):
        yield from _deployment_notes(result.deployment)
    if isinstance(result, Simulation):
        yield from simulation_notes(result)
        yield from _deployment_notes(result.deployment, moves_caches=bool(result.prefill_replicas))
    if isinstance(result, Step | Generation):
        yield from _unused(result if isinstance(result, Step) else result.decode)
    if isinstance(result, Estimate):
        yield from mask_notes(result)
    if isinstance(result, Memory):
        yield from memory_notes(result)
    if isinstance(result, Generation):
        if result.deployment.pp > 1:
            yield "The batch runs as one micro-batch per stage, with no bubbles in steady state."
        if result.wait_ms:
            yield "A step's `chunk_size` or `max_seqs` holds some requests back, so TTFT includes a wait."


def warnings(result: Result) -> Iterator[str]:
    yield from idle_overrides(result)
    match result:
        case Step() | Generation():
            yield from warnings(result.memory)
        case Simulation():
            yield from warnings(result.memory)
            yield from () if result.sustained else [overload(result)]
        case Memory(context=context, deployment=Deployment(model=model) as deployment):
            if 0 < model.max_context < context:
                yield f"a context of {context:,} is past {model.name}'s limit of {model.max_context:,}"
            yield from checkpoint_warnings(deployment)
            yield from checkpoint_warnings(result.draft.deployment) if result.draft else ()
            yield from memory_warnings(result)
        case Comparison(choices=choices):
            yield from warnings(choices[0].fleet.simulation if choices[0].fleet else choices[0].best)
            unpriced = [choice.gpu.label for choice in choices if choice.best.price is None]
            if 0 < len(unpriced) < len(choices):
                yield f"not ranked by cost, since {listed(unpriced)} came with no price"


def _unused(step: Step) -> Iterator[str]:
    impl, engine, gpu = step.deployment.impl, step.deployment.engine, step.deployment.gpu
    if impl and any(isinstance(kind, IndexedAttention) for kind in step.deployment.model.attention):
        ran = {op.estimate.impl for op in step.operations if isinstance(op.estimate.workload, Attention)}
        if others := sorted(ran - {impl}):
            yield f"{impl} does not serve this latent or sparse attention, which runs on {listed(others)}."
    if engine and gpu.host and engine.name not in ENGINES:
        yield f"The host costs in {gpu.name} are a built-in engine's, so those of {engine} apply."


def _deployment_notes(deployment: Deployment, moves_caches: bool = False) -> Iterator[str]:
    gpu, ep, expert_tp = deployment.gpu, deployment.ep, deployment.expert_tp
    if moe := deployment.model.moe:
        held = f"{ceil_div(moe.experts, ep)} of the {moe.experts}" if ep > 1 else "all"
        split = f"split {expert_tp} ways by tensor parallelism" if expert_tp > 1 else "whole"
        if deployment.stage_gpus > 1:
            yield f"Each GPU holds {held} experts, each {split} (EP {ep})."
        yield f"Routing is {deployment.routing}, {moe.topk} of {moe.experts} experts per token."
    if (copies := deployment.cache_copies) > 1.01:
        yield f"The KV cache is replicated: TP {deployment.tp} holds {copies:.3g} copies of it."
    yield from format_notes(deployment)
    if (local := min(deployment.stage_gpus, gpu.node_gpus)) > max(gpu.link_gpus, 1):
        yield f"No fast link joins {local} {gpu.name}, so they talk at PCIe speed."
    if deployment.nodes > 1:
        yield f"A replica spans {deployment.nodes} nodes, joined at {deployment.network:g} Gb/s per GPU."
    elif deployment.network != NETWORK_GBPS and not moves_caches:
        yield "A replica fits in one node, so its steps do not use `network`."
