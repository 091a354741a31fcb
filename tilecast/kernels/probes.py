"""Microbenchmarks: each keeps one part of the GPU busy, and returns how much work it launched."""

from tilecast.kernels import hopper, ptx, tile
from tilecast.kernels.compiler import HOPPER, Kernel
from tilecast.kernels.driver import Tensor, device_at, launch
from tilecast.kernels.language import Int, Matrix, address, cuda, float32, statement, uint32

THREADS = 256
LOADS = 4  # of 16 bytes, in flight in each thread
ROW_BYTES = 16 * LOADS * THREADS
BLOCKS_PER_SM = 4
OPERAND_SHAPE = (128 + 256, 64)  # a 128-row tile of A above a 256-row tile of B
NEVER = 0x7FC17FC1  # two NaNs. Comparing a result with them keeps the assembler from dropping its work.

_load_past_l1 = statement("ld.global.cg.v4.b32 $0, [$1];", "=r4", "l")
_load_link = statement("ld.global.cg.b32 $0, [$1];", "=r", "l")
_load_shared = statement("ld.volatile.shared.v4.b32 $0, [$1];", "=r4", "r")
_multiply_tiles = hopper.product_of_tiles(256, accumulate=True)
_begin_products = hopper.begin_products("+f128")
_await_products = hopper.await_products(0, 256)
_await_copies = ptx.AWAIT_COPIES[0]


def read_global(data: Tensor, passes: int) -> float:
    """Bytes read: rows of ROW_BYTES, so many times over, from L2 or beyond."""
    launch(KERNELS["read_global"], (min(len(data), BLOCKS_PER_SM * _sms(data)),), data, passes)
    return float(passes * len(data) * ROW_BYTES)


def read_shared(data: Tensor, passes: int) -> float:
    """Bytes read from shared memory, with no bank conflict."""
    blocks = BLOCKS_PER_SM * _sms(data)
    launch(KERNELS["read_shared"], (blocks,), data, passes)
    return float(blocks * passes * ROW_BYTES)


def chase(chain: Tensor, steps: int) -> float:
    """Loads, each waiting for the last. A row's first 32 bits number the next row."""
    launch(KERNELS["chase"], (1,), chain, steps)
    return float(steps)


def multiply(operands: Tensor, steps: int) -> float:
    """FLOPs on the tensor cores, with the GPU's fastest instruction and nothing fetched."""
    sms = _sms(operands)
    if device_at(operands.device.index).capability == HOPPER:
        launch(KERNELS["multiply_wgmma"], (sms,), operands, steps)
        return 2.0 * sms * steps * 128 * 256 * 64
    launch(KERNELS["multiply_mma"], (2 * sms,), operands, steps)
    return 2.0 * 2 * sms * steps * (THREADS // 32) * 16 * (16 * 8 * 16)


def _sms(tensor: Tensor) -> int:
    return device_at(tensor.device.index).sms


def probe_read_global(data: Matrix, passes: Int) -> None:
    words, seen = cuda.local.array((LOADS, 4), uint32), uint32(0)
    ptx.await_inputs()
    for _ in range(passes):
        row = cuda.blockIdx.x
        while row < data.shape[0]:  # a range with a step would divide on every pass
            for i in range(LOADS):
                _load_past_l1(words[i], address(data[row]) + 16 * (cuda.threadIdx.x + i * THREADS))
            for i in range(LOADS):
                seen = uint32(seen ^ words[i, 0] ^ words[i, 1] ^ words[i, 2] ^ words[i, 3])
            row += cuda.gridDim.x
    if seen == NEVER:
        data[0, 0] = 0


def probe_read_shared(data: Matrix, passes: Int) -> None:
    words, start = cuda.local.array((LOADS, 4), uint32), tile.shared_memory() + 16 * cuda.threadIdx.x
    ptx.await_inputs()
    for _ in range(passes):
        for i in range(LOADS):
            _load_shared(words[i], start + 16 * i * THREADS)


def probe_chase(chain: Matrix, steps: Int) -> None:
    row = uint32(0)
    ptx.await_inputs()
    for _ in range(steps):
        row = _load_link(address(chain[row]))
    if row == NEVER:
        chain[0, 0] = 0


def probe_multiply_mma(operands: Matrix, steps: Int) -> None:
    words, sums = cuda.local.array((8, 4), uint32), cuda.local.array((16, 4), float32)
    tile.fill(sums, float32(0))
    ptx.await_inputs()
    for i in range(8):
        ptx.load_words(words[i], address(operands[cuda.threadIdx.x]) + 16 * i)
    for _ in range(steps):
        for m in range(4):
            for n in range(4):
                ptx.mma(sums[4 * m + n], words[m], words[4 + n, 0], words[4 + n, 1])
    for i in range(16):
        if sums[i, 0] == NEVER:
            operands[0, 0] = 0


def probe_multiply_wgmma(operands: Matrix, steps: Int) -> None:
    thread, (rows, columns) = cuda.threadIdx.x, OPERAND_SHAPE
    start, sums = tile.shared_memory(), cuda.local.array((32, 4), float32)
    tile.fill(sums, float32(0))
    ptx.await_inputs()
    tile.copy_in(start, rows, columns, address(operands), 2 * columns, rows, thread, THREADS)
    ptx.commit_copies()
    _await_copies()
    hopper.publish()
    cuda.syncthreads()
    a = uint32(start + ptx.uniform(thread >> 7) * 64 * tile.PANEL_ROW_BYTES) >> 4
    b = uint32(start + 128 * tile.PANEL_ROW_BYTES) >> 4
    for _ in range(steps):
        _begin_products(sums)
        for k in range(4):
            _multiply_tiles(sums, a + 2 * k, b + 2 * k)
        hopper.commit_products()
        _await_products(sums)  # the other warpgroup's products fill the wait
    if sums[0, 0] == NEVER:
        operands[0, 0] = 0


KERNELS = {
    "read_global": Kernel(probe_read_global, (), THREADS, blocks_per_sm=BLOCKS_PER_SM),
    "read_shared": Kernel(probe_read_shared, (), THREADS, ROW_BYTES, BLOCKS_PER_SM),
    "chase": Kernel(probe_chase, (), 1),
    "multiply_mma": Kernel(probe_multiply_mma, (), THREADS, blocks_per_sm=2),
    "multiply_wgmma": Kernel(probe_multiply_wgmma, (), THREADS, 2 * OPERAND_SHAPE[0] * OPERAND_SHAPE[1]),
}
