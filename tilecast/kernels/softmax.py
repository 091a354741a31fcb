"""Softmax over scores that arrive a tile at a time, held in tensor-core accumulators.

Each row keeps a running maximum and total, in arrays of [16-row strips, 2]. Scores are scaled into
powers of two, which is what the hardware exponentiates. A row's total stays spread over its four
lanes until the end.
"""

import math

from tilecast.kernels import ptx
from tilecast.kernels.language import Registers, cuda, device, float32, int32
from tilecast.kernels.tile import clear, fill

LOG2_E = math.log2(math.e)
NO_MAXIMUM = -1e30  # finite, so that a row with no visible key gives zeros and not NaN
# Fits fp16. bf16 could go further, but a score that dominates its row should get the exact weight 1.
LARGEST_WEIGHT = 2.0**15
WHOLE_WARP = 0xFFFFFFFF


def score_scale(head_dim: int) -> float:
    return LOG2_E / math.sqrt(head_dim)


@device
def begin(output: Registers, maximum: Registers, total: Registers) -> None:
    clear(output)
    fill(maximum, float32(NO_MAXIMUM))
    fill(total, float32(0))


@device
def mask(scores: Registers, half: int, visible: int, lane: int) -> None:
    """Hides all but the first `visible` columns of this lane's upper (0) or lower (1) row of a strip."""
    visible = int32(visible - 2 * (lane & 3))
    for n in range(scores.shape[0]):
        for j in range(2):
            if 8 * n + j >= visible:
                scores[n, 2 * half + j] = -math.inf


@device
def mask_rows(scores: Registers, first_visible: int, present: int, lane: int) -> None:
    """Masks a warp's rows: the first sees so many columns, each next one more, and none over `present`."""
    for m in range(scores.shape[0]):
        for half in range(2):
            row = 16 * m + 8 * half + (lane >> 2)
            mask(scores[m], half, min(int32(first_visible + row), int32(present)), lane)


@device
def raise_maximum(
    scores: Registers, maximum: Registers, total: Registers, factor: Registers, scale: float
) -> None:
    """Takes these scores into the maximum, and shrinks the total. The output must shrink by `factor` too."""
    for m in range(scores.shape[0]):
        for half in range(2):
            top = max(scores[m, 0, 2 * half], scores[m, 0, 2 * half + 1])
            for n in range(1, scores.shape[1]):
                top = max(top, max(scores[m, n, 2 * half], scores[m, n, 2 * half + 1]))
            top = max(top, ptx.swap_lanes(top, 1))
            top = max(top, ptx.swap_lanes(top, 2))
            top = max(top * float32(scale), maximum[m, half])
            factor[m, half] = ptx.exp2(maximum[m, half] - top)
            maximum[m, half] = top
            total[m, half] *= factor[m, half]


@device
def advance(scores: Registers, maximum: Registers, total: Registers, factor: Registers, scale: float) -> None:
    """Turns scores into weights under the new maximum. `factor` is what earlier output must shrink by."""
    raise_maximum(scores, maximum, total, factor, scale)
    for m in range(scores.shape[0]):
        for n in range(scores.shape[1]):
            for i in range(4):
                scores[m, n, i] = ptx.exp2(scores[m, n, i] * float32(scale) - maximum[m, i >> 1])
                total[m, i >> 1] += scores[m, n, i]


@device
def rescale(output: Registers, factor: Registers) -> None:
    for m in range(output.shape[0]):
        for n in range(output.shape[1]):
            for i in range(4):
                output[m, n, i] *= factor[m, i >> 1]


@device
def _weigh(weights: Registers, sums: Registers, scores: Registers, maximum: Registers, scale: float) -> None:
    """Makes one strip's scores into left operands, and sums this lane's weights. The scores are kept."""
    for n in range(scores.shape[0]):
        for half in range(2):
            first = ptx.exp2(scores[n, 2 * half] * float32(scale) - maximum[half])
            second = ptx.exp2(scores[n, 2 * half + 1] * float32(scale) - maximum[half])
            weights[n >> 1, 2 * (n & 1) + half] = ptx.pack(first, second)
            sums[half] = sums[half] + (first + second) if n else first + second


@device
def begin_lazily(
    weights: Registers,
    scores: Registers,
    output: Registers,
    maximum: Registers,
    total: Registers,
    scale: float,
) -> None:
    """The first tile of one strip, which sets the maximum."""
    begin(output, maximum, total)
    raise_maximum(scores, maximum, total, cuda.local.array((1, 2), float32), scale)
    _weigh(weights, total[0], scores[0], maximum[0], scale)


@device
def advance_lazily(
    weights: Registers,
    scores: Registers,
    output: Registers,
    maximum: Registers,
    total: Registers,
    scale: float,
) -> None:
    """A later tile keeps the old maximum, unless that makes some weight in the warp too large.

    The sums, which are needed anyway, tell. So most tiles neither look for a maximum nor rescale.
    """
    sums, factor = cuda.local.array(2, float32), cuda.local.array((1, 2), float32)
    _weigh(weights, sums, scores[0], maximum[0], scale)
    if cuda.any_sync(WHOLE_WARP, max(sums[0], sums[1]) > float32(LARGEST_WEIGHT)):
        raise_maximum(scores, maximum, total, factor, scale)
        rescale(output, factor)
        _weigh(weights, sums, scores[0], maximum[0], scale)
    for half in range(2):
        total[0, half] += sums[half]


@device
def row_sum(part: float) -> float:
    part += ptx.swap_lanes(part, 1)
    whole: float = part + ptx.swap_lanes(part, 2)
    return whole


@device
def share_of(total: float) -> float:
    """1 / total, or 0 for a row that saw no key."""
    share: float = ptx.reciprocal(total) if total != 0 else float32(0)
    return share


@device
def finish(output: Registers, total: Registers) -> None:
    """Divides the output by its rows' totals."""
    for m in range(total.shape[0]):
        for half in range(2):
            total[m, half] = share_of(row_sum(total[m, half]))
    rescale(output, total)
