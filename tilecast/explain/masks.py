"""What an attention call made of the user's block mask or shared prefix, in sentences."""

from collections.abc import Iterator

from tilecast.model.estimate import Estimate
from tilecast.model.workloads import FLEX_LEAST_QUERIES, Attention


def mask_notes(estimate: Estimate) -> Iterator[str]:
    if not isinstance(work := estimate.workload, Attention):
        return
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
    if work.shared_prefix:
        yield "A shared prefix runs as a cascade: one call for it, one for the other keys, and a merge."
