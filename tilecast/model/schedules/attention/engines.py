"""What an engine makes of an attention call: its backend, its pages and the kernels around it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.hw_profiles.engine import Backend, Engine
from tilecast.model.dtypes import output_bytes
from tilecast.model.launch import Blocks, Launch, Plan, ceil_div, round_up
from tilecast.model.schedules.attention import blackwell
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.elementwise import one_pass
from tilecast.model.workloads import Attention, Elementwise

Schedule = Callable[[Attention, Gpu, KernelChoice], Iterable[Plan]]

TOKEN_WRITE_THREADS = 512  # at most
TOKEN_WRITE_REGS = 80  # inferred: vLLM's timings show 6, 3 and 1 resident blocks of 128, 256 and 512 threads
VECTOR_BYTES = 16  # a thread's load


def backend(work: Attention, gpu: Gpu, choice: KernelChoice) -> str:
    """The implementation that runs when the user names none."""
    for rule in _backends(choice.engine, gpu) if choice.engine else ():
        if _takes(rule, work, choice.page_size):
            return rule.impl
    return gpu.arch.latent_attention if work.latent else gpu.arch.attention


@lru_cache(maxsize=64)
def _backends(engine: Engine, gpu: Gpu) -> list[Backend]:
    return [rule for rule in engine.attention.backends if rule.matches(gpu)]


def _takes(rule: Backend, work: Attention, page_size: int | None) -> bool:
    return (
        rule.latent == work.latent
        and rule.kv_dtype in (None, work.kv_dtype)
        and work.q_len <= rule.max_q_len
        and work.kv_len <= rule.max_kv_len
        and (page_size or 1) <= rule.max_page_size
        and work.group <= rule.max_group
        and (not rule.head_dims or work.head_dim in rule.head_dims)
        and (rule.windows or not work.window)
        and (rule.sinks or not work.sinks)
    )


def whole_call(
    engine: Engine, impl: str, plans: Schedule, work: Attention, gpu: Gpu, choice: KernelChoice
) -> Iterator[Plan]:
    """The backend's plans on a paged cache, each among the launches that the engine adds."""
    if work.phase == "backward":
        raise InputError("an `engine` runs no backward `phase`; leave `engine` out")
    splits, before = choice.splits, [_cache_write(work, gpu, engine)]
    after = []

    casts_queries = impl == "fa3" and gpu.has("wgmma") and not work.latent
    if casts_queries and work.kv_dtype == "fp8" != work.dtype:  # wgmma multiplies like with like
        before.append(_pass("query cast", work.q_bytes, work.q_bytes / 2))
        work = replace(work, dtype="fp8")
    elif impl == blackwell.GENERATED:
        before, work = blackwell.engine_passes(engine, work, *before)
    elif impl == "fa2" and work.q_len == 1 and work.group > 1 and not work.window:
        # Its variable-length entry transposes Q and O to make rows of a KV head's query heads, which
        # takes a copy unless there is one sequence or one KV head. It then copies O to the caller.
        copy = _pass("head regrouping", work.out_bytes, work.out_bytes)._replace(family="strided-copy")
        transposes = [copy] if work.batch > 1 and work.kv_heads > 1 else []
        before, after = before + transposes, [*transposes, copy]
    elif impl == "fa2" and not (splits or choice.split_policy):
        splits = 1  # that entry splits no other call

    for plan in plans(work, gpu, _paged(choice, _page_size(engine, gpu, impl), splits)):
        yield *before, *plan, *after


@lru_cache(maxsize=64)
def _page_size(engine: Engine, gpu: Gpu, impl: str) -> int:
    sizes = (rule.page_size for rule in _backends(engine, gpu) if rule.impl == impl and rule.page_size)
    return next(sizes, engine.attention.page_size)


@lru_cache(maxsize=64)
def _paged(choice: KernelChoice, page_size: int, splits: int | None) -> KernelChoice:
    return replace(choice, page_size=choice.page_size or page_size, splits=splits)


def _cache_write(work: Attention, gpu: Gpu, engine: Engine) -> Launch:
    """The new tokens' K and V go to their pages."""
    tokens = sum(batch * min(q_len, kv_len) for batch, q_len, kv_len in work.sequences)
    values = work.kv_heads * (work.head_dim + (0 if work.latent else work.v_head_dim))
    token_bytes = values * output_bytes(work.dtype)
    launch = _pass("KV write", tokens * token_bytes, tokens * work.kv_heads * work.key_bytes)
    if engine.attention.kv_write == "streamed" or work.latent:
        return launch
    threads = round_up(min(TOKEN_WRITE_THREADS, work.kv_heads * work.head_dim), gpu.warp_size)
    blocks = Blocks.alike(tokens, ceil_div(int(token_bytes), VECTOR_BYTES * threads))
    return launch._replace(family="vllm-kv-write", threads=threads, regs=TOKEN_WRITE_REGS, blocks=(blocks,))


def _pass(kernel: str, read_bytes: float, write_bytes: float) -> Launch:
    return one_pass(Elementwise(kernel, 1, read_bytes, write_bytes), auxiliary=True)
