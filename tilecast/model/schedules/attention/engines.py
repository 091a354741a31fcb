"""What vLLM and SGLang make of an attention call: their backend, its pages and the kernels around it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.dtypes import output_bytes
from tilecast.model.launch import Blocks, Launch, Plan, ceil_div, round_up
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.elementwise import one_pass
from tilecast.model.workloads import Attention, Elementwise

Backend = Callable[[Attention, Gpu, KernelChoice], Iterable[Plan]]

PAGE_SIZES = {"vllm": 64, "sglang": 1}
VLLM_WRITE_THREADS = 512  # at most
VLLM_WRITE_REGS = 80  # inferred: its timings show 6, 3 and 1 resident blocks of 128, 256 and 512 threads
VECTOR_BYTES = 16  # a thread's load

# A call that is a CUDA graph of its own waits for the graph's launch. A model step waits only once.
GRAPH_REPLAYS = {
    engine: Launch("graph replay", f"{engine}-replay", 32, 0, 0, (Blocks.alike(1, 0),), (), auxiliary=True)
    for engine in PAGE_SIZES
}


def backend(work: Attention, gpu: Gpu, engine: str | None) -> str:
    """The implementation that runs when the user names none."""
    if work.latent:
        if gpu.architecture == "cdna3" and engine != "vllm":
            return "aiter"
        return {"hopper": "fa3", "blackwell": "flashmla"}.get(gpu.architecture, "triton")
    if engine and gpu.architecture in ("ampere", "ada") and (engine == "sglang" or work.kv_dtype == "fp8"):
        return "flashinfer"
    if engine == "vllm" and gpu.arch.vendor == "amd":  # its own paged decode is the one that AITER adopted
        partitioned = work.q_len == 1 and work.head_dim in (64, 128) and work.group <= 16 and not work.window
        return "aiter" if partitioned and gpu.architecture != "rdna3" else "triton"
    return gpu.arch.default_impl


def whole_call(impl: str, plans: Backend, work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """The backend's plans on a paged cache, each among the launches that the engine adds."""
    if work.phase == "backward":
        raise InputError("an `engine` runs no backward `phase`; leave `engine` out")
    engine, splits = str(choice.engine), choice.splits
    before = [] if choice.in_model_graph else [GRAPH_REPLAYS[engine]]
    before.append(_cache_write(work, gpu, engine))
    after = []

    casts_queries = impl == "fa3" and gpu.architecture == "hopper" and not work.latent
    if casts_queries and work.kv_dtype == "fp8" != work.dtype:  # wgmma multiplies like with like
        before.append(_pass("query cast", work.q_bytes, work.q_bytes / 2))
        work = replace(work, dtype="fp8")
    elif impl == "fa2" and work.q_len == 1 and work.group > 1 and not work.window:
        # Its variable-length entry transposes Q and O to make rows of a KV head's query heads, which
        # takes a copy unless there is one sequence or one KV head. It then copies O to the caller.
        copy = _pass("head regrouping", work.out_bytes, work.out_bytes)._replace(family="strided-copy")
        transposes = [copy] if work.batch > 1 and work.kv_heads > 1 else []
        before, after = before + transposes, [*transposes, copy]
    elif impl == "fa2" and not (splits or choice.split_policy):
        splits = 1  # that entry splits no other call

    paged = replace(choice, page_size=choice.page_size or PAGE_SIZES[engine], splits=splits)
    for plan in plans(work, gpu, paged):
        yield *before, *plan, *after


def _cache_write(work: Attention, gpu: Gpu, engine: str) -> Launch:
    """The new tokens' K and V go to their pages. SGLang streams them, and vLLM gives each token a block."""
    tokens = work.batch * min(work.q_len, work.kv_len)
    values = work.kv_heads * (work.head_dim + (0 if work.latent else work.v_head_dim))
    token_bytes = values * output_bytes(work.dtype)
    launch = _pass("KV write", tokens * token_bytes, tokens * work.kv_heads * work.key_bytes)
    if engine == "sglang":
        return launch
    threads = round_up(min(VLLM_WRITE_THREADS, work.kv_heads * work.head_dim), gpu.warp_size)
    blocks = Blocks.alike(tokens, ceil_div(int(token_bytes), VECTOR_BYTES * threads))
    return launch._replace(family="vllm-kv-write", threads=threads, regs=VLLM_WRITE_REGS, blocks=(blocks,))


def _pass(kernel: str, read_bytes: float, write_bytes: float) -> Launch:
    return one_pass(Elementwise(kernel, 1, read_bytes, write_bytes))._replace(auxiliary=True)
