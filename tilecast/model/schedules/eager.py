"""PyTorch's own memory-bound kernels that do not stream. Their threads wait for one load after another.

Outside the norms and softmax, a workload's `rows` counts its elements.
"""

from collections.abc import Callable, Iterator
from functools import partial

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Blocks, Launch, Operand, Plan, Work, ceil_div
from tilecast.model.schedules.attention.unfused import WARP_ROW_LIMIT, softmax_launch
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.elementwise import THREADS, one_pass
from tilecast.model.timing.cache import Caches
from tilecast.model.timing.occupancy import MAX_THREADS_PER_BLOCK
from tilecast.model.workloads import Elementwise

THREAD_ELEMENTS = 4
INDEX_FLOPS = 40  # about twenty instructions turn an element's index into its addresses
WIDE_THREADS, NORM_THREADS = 512, 128
CHUNK_ELEMENTS, LAUNCH_CHUNKS = 65536, 320  # a foreach kernel's block takes a chunk
HELD_ROW_BYTES = 48 * 1024  # softmax keeps a row of up to this size on the SM


def unvectorised_plans(work: Elementwise, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    yield (
        _looping(
            work, THREADS, ceil_div(work.rows, THREADS * THREAD_ELEMENTS), THREAD_ELEMENTS, "torch-strided"
        ),
    )


def cat_plans(tensors: int, work: Elementwise, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """Each large tensor gets two blocks per SM, so a second one fills the first one's stalls."""
    blocks = min(2 * tensors * gpu.sms, ceil_div(work.rows, WIDE_THREADS))
    launch = _looping(work, WIDE_THREADS, blocks, ceil_div(work.rows, blocks * WIDE_THREADS), "torch-cat")
    yield (launch._replace(stages=2),)  # it works out where an element goes while that is on its way


def foreach_plans(work: Elementwise, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    chunks = ceil_div(work.rows, CHUNK_ELEMENTS)
    launches = ceil_div(chunks, LAUNCH_CHUNKS)
    share = work._replace(read_bytes=work.read_bytes / launches, write_bytes=work.write_bytes / launches)
    steps = ceil_div(min(work.rows, CHUNK_ELEMENTS), WIDE_THREADS * THREAD_ELEMENTS)
    yield (_looping(share, WIDE_THREADS, ceil_div(chunks, launches), steps),) * launches


def norm_plans(work: Elementwise, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """A block walks its row once for the statistics, and again for the result."""
    width = int(work.flops) // work.rows
    yield (_looping(work, NORM_THREADS, work.rows, 2 * ceil_div(width, NORM_THREADS * THREAD_ELEMENTS)),)


def softmax_plans(work: Elementwise, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """A long row is read three times: for its maximum, its sum and its result. Its gradient is read twice."""
    keys, backward = int(work.exps) // work.rows, work.read_bytes > work.write_bytes
    if backward and keys > WARP_ROW_LIMIT:
        launch = one_pass(work)
    else:
        launch = softmax_launch(work.name, work.rows, keys, work.read_bytes, work.write_bytes)
    if work.write_bytes > HELD_ROW_BYTES * work.rows:
        in_flight = min(work.rows, gpu.sms * gpu.max_warps_per_sm * gpu.warp_size / MAX_THREADS_PER_BLOCK)
        again = work.write_bytes * (1 if backward else 2)
        from_hbm = work.read_bytes + again * Caches.of(gpu).last.evicted(
            in_flight * work.min_bytes / work.rows
        )
        source = Operand("input", "input", from_hbm, (work.read_bytes + again) / from_hbm)
        launch = launch._replace(operands=(source, launch.operands[-1]))
    yield (launch,)


def _looping(work: Elementwise, threads: int, blocks: int, steps: int, family: str = "elementwise") -> Launch:
    grid = (Blocks.alike(blocks, steps),)
    return one_pass(work, family)._replace(
        threads=threads, blocks=grid, step=Work(vector_flops=INDEX_FLOPS * threads)
    )


PLANS: dict[str, Callable[..., Iterator[Plan]]] = {
    "torch-unvectorised": unvectorised_plans,
    "torch-cat": partial(cat_plans, 1),
    "torch-cat-several": partial(cat_plans, 2),
    "torch-foreach": foreach_plans,
    "torch-norm": norm_plans,
    "torch-softmax": softmax_plans,
}
