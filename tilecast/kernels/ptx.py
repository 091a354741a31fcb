"""The PTX instructions that the kernels share. All of them run on Ampere and later."""

from tilecast.kernels.language import statement

reciprocal_root = statement("rsqrt.approx.f32 $0, $1;", "=f", "f", pure=True)
exp2 = statement("ex2.approx.ftz.f32 $0, $1;", "=f", "f", pure=True)
reciprocal = statement("rcp.approx.ftz.f32 $0, $1;", "=f", "f", pure=True)

# 16-bit floats, alone or two to a register.
widen = statement("cvt.f32.HALF $0, $1;", "=f", "h", pure=True)
narrow = statement("cvt.rn.HALF.f32 $0, $1;", "=h", "f", pure=True)
pack = statement("cvt.rn.HALFx2.f32 $0, $2, $1;", "=r", "f", "f", pure=True)
low = statement("{ .reg .b16 a, b; mov.b32 {a, b}, $1; cvt.f32.HALF $0, a; }", "=f", "r", pure=True)
high = statement("{ .reg .b16 a, b; mov.b32 {a, b}, $1; cvt.f32.HALF $0, b; }", "=f", "r", pure=True)
place_bytes = statement(
    "{ .reg .b32 bits; prmt.b32 bits, $1, 0, $2; shl.b32 bits, bits, $3; and.b32 $0, bits, $4; }",
    *("=r", "r", "r", "r", "r"),
    pure=True,
)
"""(word, selector, shift, mask): some of a word's bytes, permuted, shifted up and masked."""

# Warps.
swap_lanes = statement("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "=f", "f", "r")
"""(value, bits): the value of the lane whose number differs from this one's in those bits."""
uniform = statement("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r", "r")
"""Lane 0's value. The assembler then knows that the warp agrees, and spends no vector registers."""
from_lane = statement("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r", "r", "r")
warp_sum = statement("redux.sync.add.u32 $0, $1, -1;", "=r", "r")
ballot = statement("{ .reg .pred yes; setp.ne.u32 yes, $1, 0; vote.sync.ballot.b32 $0, yes, -1; }", "=r", "r")
"""A bit for each lane whose value is not zero."""

# Memory. Every access is (destination, source).
prefetch = statement("prefetch.global.L2 [$0];", "l")
load_word = statement("ld.global.b32 $0, [$1];", "=r", "l")
load_words = statement("ld.global.v4.b32 $0, [$1];", "=r4", "l")
stream_words = statement("ld.global.L1::no_allocate.L2::128B.v4.b32 $0, [$1];", "=r4", "l")
load_floats = statement("ld.global.v4.f32 $0, [$1];", "=f4", "l")
load_float_pair = statement("ld.global.v2.f32 $0, [$1];", "=f2", "l")
store_words = statement("st.global.v4.b32 [$0], $1;", "l", "r4")
store_words_if = statement(
    "{ .reg .pred wanted; setp.ne.u32 wanted, $2, 0; @wanted st.global.v4.b32 [$0], $1; }", "l", "r4", "r"
)
store_word_pair = statement("st.global.v2.b32 [$0], {$1, $2};", "l", "r", "r")
store_floats = statement("st.global.v4.f32 [$0], $1;", "l", "f4")
store_float_pair = statement("st.global.v2.f32 [$0], $1;", "l", "f2")
load_shared_word = statement("ld.shared.b32 $0, [$1];", "=r", "r")
load_shared_words = statement("ld.shared.v4.b32 $0, [$1];", "=r4", "r")
load_shared_floats = statement("ld.shared.v4.f32 $0, [$1];", "=f4", "r")
load_shared_float_pair = statement("ld.shared.v2.f32 $0, [$1];", "=f2", "r")
store_shared_word = statement("st.shared.b32 [$0], $1;", "r", "r")
store_shared_words = statement("st.shared.v4.b32 [$0], $1;", "r", "r4")
store_shared_float_pair = statement("st.shared.v2.f32 [$0], {$1, $2};", "r", "f", "f")

# Copies from global to shared memory that bypass the registers.
copy_async = statement(
    "{ .reg .pred absent; setp.eq.u32 absent, $2, 0;"
    " cp.async.cg.shared.global.L2::128B [$0], [$1], 16, absent; }",
    *("r", "l", "r"),
)
"""(destination, source, present): 16 bytes, or zeros if the source is not present."""
copy_word_async = statement("cp.async.ca.shared.global [$0], [$1], 4;", "r", "l")
commit_copies = statement("cp.async.commit_group;")
AWAIT_COPIES = [statement(f"cp.async.wait_group {pending};") for pending in range(8)]
"""Entry n waits until at most n of this thread's committed groups are still in flight."""

# Tensor cores.
load_matrices = statement("ldmatrix.sync.aligned.m8n8.x4.shared.b16 $0, [$1];", "=r4", "r")
load_matrices_transposed = statement("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 $0, [$1];", "=r4", "r")
load_matrix_pair = statement("ldmatrix.sync.aligned.m8n8.x2.shared.b16 $0, [$1];", "=r2", "r")
mma = statement(
    "mma.sync.aligned.m16n8k16.row.col.f32.HALF.HALF.f32 $0, $1, {$2, $3}, $0;", "+f4", "r4", "r", "r"
)
"""(c, a, b0, b1): c[16, 8] += a[16, 16] @ b[16, 8], each spread over the warp's lanes."""

await_inputs = statement("griddepcontrol.wait;")
"""Comes before a kernel first touches memory that another may write.

From Hopper on, a kernel is set up while the one before it ends, and waits here for its results. The
statement is left out for earlier GPUs, which start kernels strictly in turn.
"""
admit_next = statement("griddepcontrol.launch_dependents;")
"""Once every block has said this, the next kernel's blocks may start wherever an SM has room.

They then land unevenly, so it pays only where the next kernel is small or can load while it waits.
"""
