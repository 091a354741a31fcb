"""What an attention call made of the user's tile, block mask or shared prefix, in sentences."""

from collections.abc import Iterator

from tilecast.model.estimate import Estimate
from tilecast.model.workloads import FLEX_LEAST_QUERIES, Attention
from tilecast.readable import duration


def tile_notes(estimate: Estimate) -> Iterator[str]:
    if not isinstance(work := estimate.workload, Attention):
        return
    if (launch := estimate.main.launch).spills:
        yield (
            f"Each thread has {launch.regs} registers, and spills about {launch.spills:,} more. "
            "A smaller tile or more warps may avoid that."
        )
    if sparsity := work.sparsity:
        queries, keys = sparsity.block_size
        yield (
            f"Each block of the mask is {queries:,} x {keys:,} tokens, "
            f"and {sparsity.density:.1%} of all scores are visible."
        )
        if work.q_len < FLEX_LEAST_QUERIES:
            yield (
                f"With under {FLEX_LEAST_QUERIES} queries FlexAttention runs another kernel, which is not "
                "modelled and can be far slower. This is a plain kernel that skips the hidden tiles."
            )
    if work.shared_prefix and estimate.question:
        apart = estimate.asked_again(shared_prefix=0, impl=estimate.impl)
        yield (
            f"This is a cascade: one {estimate.impl} call for the prefix, one for each sequence's own keys, "
            f"and a merge. One call with nothing shared would take {duration(apart.time_us)}."
        )
