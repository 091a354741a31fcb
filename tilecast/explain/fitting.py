"""What to change so that a model fits in memory."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from tilecast.errors import InputError
from tilecast.model.dtypes import ELEMENT_BYTES
from tilecast.model.llm.deployment import NODE_GPUS, Deployment
from tilecast.model.llm.footprint import Memory
from tilecast.model.llm.layouts import accepted, refusal

ROOMY_FRACTION = 0.95
ROOMY_STATIC_FRACTION = 0.9  # where activations and graphs lie outside the fraction


def fixes(memory: Memory) -> Iterator[str]:
    if memory.fits:
        return
    deployment = memory.deployment
    yield from (words for words, changed in _same_gpus(deployment) if memory.fits_on(changed))
    if memory.batch > 1 and memory.max_batch:
        yield f"lower `batch` to {memory.max_batch}"
    if memory.max_context:
        yield f"keep sequences to {memory.max_context} tokens"
    yield from [words for words, changed in _narrower_weights(deployment) if memory.fits_on(changed)][:1]
    startable = (accepted(wider) if refusal(wider) else wider for wider in _more_gpus(deployment))
    if wider := next(filter(memory.fits_on, filter(None, startable)), None):
        yield f"use {wider.gpus} GPUs: {layout_arguments(wider)}"


def layout_arguments(deployment: Deployment) -> str:
    degrees = [name for name in ("tp", "ep", "pp") if getattr(deployment, name) > 1]
    words = [f"`{name}` {getattr(deployment, name)}" for name in degrees]
    return " ".join(words + ["`dp_attention`"] * deployment.dp_attention)


def _same_gpus(deployment: Deployment) -> Iterator[tuple[str, Deployment]]:
    fraction = ROOMY_STATIC_FRACTION if deployment.memory_rules.reserve else ROOMY_FRACTION
    if deployment.memory_fraction < fraction:
        yield f"raise `memory_fraction` to {fraction}", replace(deployment, given_fraction=fraction)
    if deployment.cache_copies > 1:
        yield "keep one copy of the cache, with `dp_attention`", replace(deployment, dp_attention=True)
    if ELEMENT_BYTES[deployment.kv_dtype] > 1:
        yield "narrow the cache, with `kv_dtype` fp8", replace(deployment, kv_dtype="fp8")


def _narrower_weights(deployment: Deployment) -> Iterator[tuple[str, Deployment]]:
    for dtype in ("fp8", "int4"):
        if ELEMENT_BYTES[dtype] < ELEMENT_BYTES[deployment.expert_dtype]:
            narrow = replace(deployment, given_weight_dtype=dtype)
            yield f"quantise the weights, with `weight_dtype` {dtype}", narrow


def _more_gpus(deployment: Deployment) -> Iterator[Deployment]:
    """Twice the GPUs each time: by tensor parallelism inside a node, and then by pipelining."""
    with suppress(InputError):  # raised once the heads no longer divide
        while deployment.tp < NODE_GPUS:
            yield (deployment := replace(deployment, tp=2 * deployment.tp))
    with suppress(InputError):  # raised once the layers run out
        while True:
            yield (deployment := replace(deployment, pp=2 * deployment.pp))
