"""What our kernels move through shared memory and L2 beyond the tiles that they multiply."""

from math import sqrt

from tilecast.hw_profiles import Gpu

LINE_BYTES = 128  # what one request of a warp to L1 or shared memory costs, however little it uses
SHUFFLE_BYTES = LINE_BYTES  # lanes trade values through shared memory's crossbar
COPY_BATCH_BYTES = 3 * LINE_BYTES  # the assembler puts three idle loads before each run of `cp.async`
DRIFT_STEPS = 45  # of an SM, over which half of its shared reads still merge; read from the counters


def merged_visits(visits: float, together: int, steps: float, gpu: Gpu) -> float:
    """Those that L2 sees, of an operand that so many SMs start to read together, in a launch of `steps`.

    Reads of a line merge into one for each partition of L2 while they come at once. The SMs drift apart
    as in a random walk.
    """
    mergeable = max(0.0, 1 - gpu.l2_partitions / min(together, gpu.sms)) if gpu.arch.merged_reads else 0.0
    return max(1.0, visits * (1 - mergeable / (1 + sqrt(steps / gpu.sms / DRIFT_STEPS))))
