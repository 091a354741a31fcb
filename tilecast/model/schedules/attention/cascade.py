"""A batch that shares a prefix: its queries read the prefix together, then each sequence its own keys."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Plan
from tilecast.model.schedules.attention import flashinfer
from tilecast.model.schedules.attention.engines import Schedule
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.elementwise import one_pass
from tilecast.model.workloads import Attention, Elementwise, Sequences

IMPLS = ("flashinfer", "fa2", "fa3", "triton")  # each can return the log-sum-exp that the merge needs
PAGE_SIZE = 16  # unless the user or an engine sets one: sequences can share keys only through pages


def plans(impl: str, level: Schedule, work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """`level` schedules either call. The user's splits are those of the prefix."""
    if impl not in IMPLS:
        usual = "flashinfer" if gpu.has("cuda") else "triton"
        raise InputError(f"{impl} has no cascade for a `shared_prefix`; try `impl` {usual}")
    if impl == "flashinfer" and gpu.has("wgmma"):
        level = flashinfer.hopper_plans  # its cascade takes the prefill kernel even for one query
    prefix, choice = work.shared_prefix, replace(choice, page_size=choice.page_size or PAGE_SIZE)
    rest = tuple(run._replace(kv_len=run.kv_len - prefix) for run in work.sequences)
    own = replace(work, sequences=rest, shared_prefix=0)
    shared = replace(own, sequences=(Sequences(1, work.tokens, prefix),), phase="prefill", causal=False)
    merge = one_pass(Elementwise("merge", 1, 2 * work.out_bytes, work.out_bytes), auxiliary=True)
    unforced = replace(choice, splits=None, split_policy=None)
    for first, second in product(level(shared, gpu, choice), level(own, gpu, unforced)):
        yield *_named(first, "shared prefix"), *_named(second, "own keys"), merge


def _named(plan: Plan, keys: str) -> Plan:
    return tuple(launch._replace(kernel=f"{launch.kernel}, {keys}") for launch in plan)
