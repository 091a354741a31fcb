"""Whether a model fits, and with how much to spare, at the terminal."""

from tilecast.cli.render.summary import fixes, print_facts, set_up_fact, where
from tilecast.cli.render.terminal import INDENT, Styled, bar, print_table, say
from tilecast.model.llm import Memory
from tilecast.readable import counted, parameters, percent, size


def show(held: Memory) -> None:
    deployment = held.deployment
    say(_verdict(held), style="bold")
    say()
    _print_budget(held)
    say()
    print_facts(
        set_up=set_up_fact(deployment, f"batch {held.batch:,}", f"context {held.context:,}"),
        model=f"{parameters(held.parameters)} parameters, {deployment.model.summary}",
        cache=f"{size(held.kv_space_bytes)} of space at {held.kv_bytes_per_token:,.0f} B per token "
        f"holds {counted(held.token_capacity, 'token')}",
        to_fit=fixes(held),
    )


def _verdict(held: Memory) -> str:
    name, gpus = held.deployment.model.name, where(held.deployment)
    each = " per GPU" * (held.deployment.gpus > 1)
    if held.fits:
        limit = held.deployment.model.max_context
        beyond = f" (the model's own limit is {limit:,})" * (0 < limit < held.max_context)
        return (
            f"{name} fits on {gpus} with {size(held.free_bytes)} to spare{each}: there is room for "
            f"batch {held.max_batch:,} at this context, "
            f"or a context of {held.max_context:,} at this batch{beyond}."
        )
    if held.kv_space_bytes >= held.kv_bytes > 0:
        cause = f"the pool for recurrent state holds a batch of {held.max_batch:,}"
    elif held.kv_space_bytes:
        cause = f"the cache needs {size(held.kv_bytes)} and has {size(held.kv_space_bytes)}"
    else:
        cause = f"{size(held.weight_bytes)} of weights leave no room for a cache"
    return f"{name} does not fit on {gpus}, by {size(-held.free_bytes)}{each}: {cause}."


def _print_budget(held: Memory) -> None:
    parts = {
        "weights": held.weight_bytes,
        "vision tower": held.vision_bytes,
        "KV cache": held.kv_bytes,
        "recurrent state": held.state_bytes,
        "activations": held.activation_bytes,
        "CUDA graphs": held.graph_bytes,
        "engine's overhead": held.overhead_bytes,
        f"reserve (--memory-fraction {held.deployment.memory_fraction:g})": held.reserve_bytes,
        "free" if held.fits else Styled("short", "red"): abs(held.free_bytes),
    }
    rows = [
        [name, size(part), percent(part / held.capacity_bytes), bar(part / held.capacity_bytes, 30)]
        for name, part in parts.items()
        if part
    ]
    print_table([f"of a GPU's {size(held.capacity_bytes)}", "size", "share", ""], rows, INDENT)
