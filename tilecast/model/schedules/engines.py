"""What vLLM and SGLang make of an attention call: their backend, its pages and the kernels around it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.dtypes import output_bytes
from tilecast.model.launch import Blocks, Launch, Operand, Plan, ceil_div, round_up
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.elementwise import one_pass
from tilecast.model.workloads import Attention, Elementwise

PAGE_SIZES = {"vllm": 64, "sglang": 1}
VECTOR_BYTES = 16  # a thread's load

# A call that is a CUDA graph of its own waits for the graph's launch. A model step waits only once.
GRAPH_REPLAY = Launch("graph replay", "graph-replay", 32, 0, 0, (Blocks.alike(1, 0),), (), auxiliary=True)


def backend(work: Attention, gpu: Gpu, engine: str | None) -> str:
    """The implementation that runs when the user names none."""
    if work.latent:
        if gpu.architecture == "cdna3" and engine != "vllm":
            return "aiter"
        return {"hopper": "fa3", "blackwell": "flashmla"}.get(gpu.architecture, "triton")
    if engine == "sglang" and gpu.architecture in ("ampere", "ada"):
        return "flashinfer"
    if engine == "vllm" and gpu.arch.vendor == "amd":  # its own paged decode is the one that AITER adopted
        partitioned = work.q_len == 1 and work.head_dim in (64, 128) and work.group <= 16 and not work.window
        return "aiter" if partitioned and gpu.architecture != "rdna3" else "triton"
    return gpu.arch.default_impl


def whole_call(
    backend_plans: Callable[[Attention, Gpu, KernelChoice], Iterable[Plan]],
    work: Attention,
    gpu: Gpu,
    choice: KernelChoice,
) -> Iterator[Plan]:
    """The backend's plans on a paged cache, each after the launches that the engine puts first."""
    if work.phase == "backward":
        raise InputError("an `engine` runs no backward `phase`; leave `engine` out")
    first = [] if choice.in_step else [GRAPH_REPLAY]
    first.append(_cache_write(work, gpu, choice.engine))
    if work.kv_dtype == "fp8" != work.dtype and gpu.architecture == "hopper" and not work.latent:
        # Hopper's kernels multiply like with like, so the queries are cast to the cache's type.
        cast = Elementwise("query cast", work.batch * work.q_len, work.q_bytes, work.q_bytes / 2)
        first.append(one_pass(cast)._replace(auxiliary=True))
        work = replace(work, dtype="fp8")
    paged = replace(choice, page_size=choice.page_size or PAGE_SIZES[str(choice.engine)])
    for plan in backend_plans(work, gpu, paged):
        yield *first, *plan


def _cache_write(work: Attention, gpu: Gpu, engine: str | None) -> Launch:
    """The new tokens' K and V go to their pages: a block a token in vLLM, a warp a token in SGLang."""
    tokens = work.batch * min(work.q_len, work.kv_len)
    values = work.kv_heads * (work.head_dim + (0 if work.latent else work.v_head_dim))
    operands = (
        Operand("new K and V", "input", tokens * values * output_bytes(work.dtype)),
        Operand("cache", "scratch", tokens * work.kv_heads * work.key_bytes),
    )
    if engine == "vllm":
        copiers = threads = round_up(min(512, work.kv_heads * work.head_dim), gpu.warp_size)
    else:
        copiers, threads, tokens = gpu.warp_size, 4 * gpu.warp_size, ceil_div(tokens, 4)
    blocks = Blocks.alike(tokens, ceil_div(2 * values, VECTOR_BYTES * copiers))
    return Launch("KV write", f"{engine}-kv-write", threads, 32, 0, (blocks,), operands, auxiliary=True)
