"""The PTX that only Hopper has: the copy engine (TMA), its barriers, and warpgroup products (wgmma)."""

from collections.abc import Callable
from typing import Any

from tilecast.kernels.language import statement

tensor_maps = statement("{ .reg .u64 at; mov.u64 at, tensor_maps; cvta.param.u64 $0, at; }", "=l")
"""The address of the launch's first tensor map."""
prefetch_tensor_map = statement("prefetch.tensormap [$0];", "l")
copy_panel = statement(
    "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
    " [$0], [$1, {$2, $3, $4, $5}], [$6];",
    *("r", "l", "r", "r", "r", "r", "r"),
)
"""(destination, tensor map, column, head, token, batch, barrier). Tokens past the end are zeros."""
store_panel = statement(
    "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [$1, {$2, $3, $4, $5}], [$0];",
    *("r", "l", "r", "r", "r", "r"),
)
"""(source, tensor map, column, head, token, batch). Tokens past the end are left out."""
commit_stores = statement("cp.async.bulk.commit_group;")
await_stores_read = statement("cp.async.bulk.wait_group.read 0;")
store_matrices = statement("stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], $1;", "r", "r4")
publish = statement("fence.proxy.async.shared::cta;")
"""Lets the copy engine and `wgmma` see what this thread has written to shared memory."""

# A barrier in shared memory flips its phase once all its arrivals and expected bytes are in.
BARRIER_BYTES = 8
init_barrier = statement("mbarrier.init.shared::cta.b64 [$0], $1;", "r", "r")
expect_bytes = statement("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", "r", "r")
arrive_once = statement(
    "{ .reg .pred first; setp.eq.u32 first, $1, 0; @first mbarrier.arrive.shared::cta.b64 _, [$0]; }",
    "r",
    "r",
)
"""(barrier, lane): one arrival for the warp."""
await_phase = statement(
    "{ .reg .pred over; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 over, [$0], $1; @!over bra AGAIN; }",
    *("r", "r"),
)
"""(barrier, parity): waits for the phase of that parity to end. A new barrier has just ended an odd one."""

# A warpgroup waits at its own numbered barrier, from 1 on, until one other has arrived there.
await_turn = statement("bar.sync $0, 256;", "r")
give_turn = statement("bar.arrive $0, 256;", "r")

commit_products = statement("wgmma.commit_group.sync.aligned;")


def shrink_registers(count: int) -> Callable[[], None]:
    return statement(f"setmaxnreg.dec.sync.aligned.u32 {count};")


def grow_registers(count: int) -> Callable[[], None]:
    return statement(f"setmaxnreg.inc.sync.aligned.u32 {count};")


def begin_products(*written: str) -> Callable[..., Any]:
    """Comes before products, once the local arrays that they use have been written."""
    return statement("wgmma.fence.sync.aligned;", *written)


def await_products(pending: int, columns: int) -> Callable[..., Any]:
    """(accumulator): waits until at most `pending` groups are in flight, and this one may be read."""
    return statement(f"wgmma.wait_group.sync.aligned {pending};", f"+f{columns // 2}")


# A shared operand is named by 64 bits. The upper 32 say: 128-byte swizzle, 1,024 bytes to each 8 rows.
# The lower 32 are its address, and above that the distance between its panels, in units of 16 bytes.
_LAYOUT = 1 << 30 | 1024 >> 4


def product_of_tiles(columns: int, accumulate: bool) -> Callable[..., Any]:
    """(c, a, b): c[64, columns] = a[64, 16] @ b[columns, 16]', both in shared memory, or c += that."""
    return statement(
        f"{{ .reg .b64 a, b; mov.b64 a, {{$1, {_LAYOUT}}}; mov.b64 b, {{$2, {_LAYOUT}}};"
        f" wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.HALF.HALF"
        f" $0, a, b, {accumulate:d}, 1, 1, 0, 0; }}",
        *(f"{'+' if accumulate else '='}f{columns // 2}", "r", "r"),
    )


def product_of_registers(columns: int, accumulate: bool, b_transposed: bool = True) -> Callable[..., Any]:
    """The same with a in registers. Unless `b_transposed`, b lies in shared memory as [16, columns]."""
    return statement(
        f"{{ .reg .b64 b; mov.b64 b, {{$2, {_LAYOUT}}};"
        f" wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.HALF.HALF"
        f" $0, $1, b, {accumulate:d}, 1, 1, {not b_transposed:d}; }}",
        *(f"{'+' if accumulate else '='}f{columns // 2}", "r4", "r"),
    )
