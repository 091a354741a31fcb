"""Softmax over scores that arrive a tile at a time, held in tensor-core accumulators.

Each row keeps a running maximum and total, in arrays of [16-row strips, 2]. Scores are scaled into
powers of two, which is what the hardware exponentiates. A row's total stays spread over its four
lanes until the end.
"""

import math

from tilecast.kernels import ptx
from tilecast.kernels.language import Registers, device, float32, int32
from tilecast.kernels.tile import clear, fill

LOG2_E = math.log2(math.e)
NO_MAXIMUM = -1e30  # finite, so that a row with no visible key gives zeros and not NaN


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
def advance(scores: Registers, maximum: Registers, total: Registers, factor: Registers, scale: float) -> None:
    """Turns scores into weights under the new maximum. `factor` is what earlier output must shrink by."""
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
