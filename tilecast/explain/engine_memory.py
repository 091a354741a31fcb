"""What an engine does with memory that a reader would not expect, and why it may not start."""

from collections.abc import Iterator
from dataclasses import replace

from tilecast.explain.fitting import layout_arguments
from tilecast.model.llm import Memory
from tilecast.model.llm.cache import window_share
from tilecast.model.llm.layers import GroupedAttention
from tilecast.model.llm.layouts import Refusal, accepted, refusal
from tilecast.model.llm.working_memory import activation_bytes
from tilecast.readable import percent, size


def memory_notes(memory: Memory) -> Iterator[str]:
    deployment, model = memory.deployment, memory.deployment.model
    grouped = [kind for kind in model.attention if isinstance(kind, GroupedAttention)]
    if any(kind.cross for kind in grouped):
        yield "The cache of its cross-attention layers, which grows with each image, is not counted."
    if not (engine := deployment.engine):
        if model.vision:
            yield "Its vision tower is not counted; with an engine it is."
        return
    rules = engine.memory
    if rules.reserve and not deployment.given_fraction:
        yield (
            f"{engine.title}'s default memory fraction here is {deployment.memory_fraction:g}; "
            "its activations and CUDA graphs lie outside it."
        )
    if rules.window_pool and any(kind.window or kind.chunk for kind in grouped):
        share = window_share(deployment)
        held = "every token" if share == 1 else f"{percent(share)} of the full layers' tokens"
        yield f"{engine.title} keeps room for {held} in the layers that have a window."
    if rules.state_pool and model.is_recurrent:
        yield (
            f"{engine.title} sets aside a pool for recurrent state, in which each running sequence takes "
            f"{rules.state_slots} slots; the pool also limits the batch."
        )
    longest = replace(memory, batch=1).max_context if memory.fits and not rules.reserve else 0
    if 0 < longest < model.max_context:
        yield (
            f"{engine.title} starts only if its longest sequence fits, so lower that limit from the model's "
            f"{model.max_context:,} tokens to at most {longest:,}."
        )


def memory_warnings(memory: Memory) -> Iterator[str]:
    deployment = memory.deployment
    if not (engine := deployment.engine):
        return
    if refused := refusal(deployment):
        other = accepted(deployment)
        way_out = f"it takes {layout_arguments(other)}" if other else "use fewer GPUs"
        yield f"{engine.title} refuses this layout, since {_cause(refused)}; {way_out}"
    if engine.memory.reserve and deployment.given_fraction:
        needed = activation_bytes(deployment)
        if needed > memory.reserve_bytes:
            yield (
                f"{engine.title} runs its steps outside `memory_fraction`, which leaves "
                f"{size(memory.reserve_bytes)} for about {size(needed)} of activations"
            )


def _cause(refused: Refusal) -> str:
    if refused.rule == "TP within EP":
        return "it splits experts by TP or by EP, and never by both"
    if refused.rule == "uneven experts":
        return f"EP {refused.ways} does not divide the {refused.size} experts"
    return (
        f"each GPU's share of the {refused.matrix} ({refused.size:,} / {refused.ways}) is no multiple of "
        f"the {refused.unit} values that share a scale"
    )
