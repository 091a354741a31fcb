"""What a block mask leaves of one head's scores, together with any causal mask or window."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache, reduce
from itertools import groupby
from operator import and_, or_
from typing import NamedTuple

from tilecast.errors import InputError
from tilecast.model.block_mask import BlockMask
from tilecast.model.launch import Blocks, ceil_div, next_power_of_two


class Sparsity(NamedTuple):
    mask: BlockMask
    q_len: int
    kv_len: int
    causal: bool
    window: int

    @property
    def block_size(self) -> tuple[int, int]:
        """The queries and the keys of one entry of the mask."""
        rows, columns = len(self.mask.rows), self.mask.columns
        return _block_tokens("q_len", self.q_len, rows, "rows"), _block_tokens(
            "kv_len", self.kv_len, columns, "columns"
        )

    @property
    def density(self) -> float:
        return visible(self)[0] / (self.q_len * self.kv_len)

    @property
    def band(self) -> tuple[int, int]:
        """Query i sees no key before i plus the first of these, and none from i plus the second on."""
        stop = self.kv_len - self.q_len + 1 if self.causal or self.window else self.kv_len
        return stop - self.window if self.window else -self.q_len, stop


@lru_cache(maxsize=256)
def visible(sparsity: Sparsity) -> tuple[int, int]:
    """The scores that count, and the keys that some query sees."""
    (height, width), (start, stop) = sparsity.block_size, sparsity.band
    scores, spans = 0, set()
    for index, row in enumerate(sparsity.mask.rows):
        top, bottom = index * height, min(sparsity.q_len, (index + 1) * height)
        for left, right in _spans(row, width, top + start, min(sparsity.kv_len, bottom - 1 + stop)):
            scores += _below(top + stop, bottom + stop, left, right)
            scores -= _below(top + start, bottom + start, left, right)
            spans.add((left, right))
    if not scores:
        raise InputError("`block_mask` hides every key; it must be true where a query may look")
    return scores, _covered(sorted(spans), 1)


@lru_cache(maxsize=256)
def query_tiles(sparsity: Sparsity, block_m: int, block_n: int, pack: int) -> list[Blocks]:
    """The key tiles that each query tile visits, with `pack` heads in its rows.

    A tile is skipped only if none of the mask's blocks that it touches has a visible score, and it applies
    the mask unless all of their scores are visible.
    """
    (height, width), (start, stop), kv_len = sparsity.block_size, sparsity.band, sparsity.kv_len
    tiles = []
    for tile in range(ceil_div(sparsity.q_len * pack, block_m)):
        first, end = tile * block_m // pack // height, ceil_div(ceil_div((tile + 1) * block_m, pack), height)
        rows, top, last = sparsity.mask.rows[first:end], first * height, min(sparsity.q_len, end * height) - 1
        reach = (top + start) // width * width, min(kv_len, ceil_div(last + stop, width) * width)
        steps = _covered(_spans(reduce(or_, rows), width, *reach), block_n)
        clear = ceil_div(last + start, width) * width, min(kv_len, top + stop) // width * width
        whole = _spans(reduce(and_, rows), width, *clear)
        unmasked = sum(max(0, right // block_n - ceil_div(left, block_n)) for left, right in whole)
        tiles.append((steps, steps - unmasked))
    return [Blocks(len(list(run)), steps, steps, 1, masked) for (steps, masked), run in groupby(tiles)]


def _block_tokens(name: str, tokens: int, blocks: int, axis: str) -> int:
    """A power of two if one gives this many blocks, as kernels want. The last block may be short."""
    even = ceil_div(tokens, blocks)
    for size in (next_power_of_two(even), even):
        if ceil_div(tokens, size) == blocks:
            return size
    raise InputError(
        f"`block_mask` has {blocks:,} {axis}, and no block size cuts `{name}` {tokens:,} into so many"
    )


def _spans(row: int, width: int, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """The stretches of keys from `start` to `stop` that a row's set bits stand for."""
    for run in re.finditer("1+", f"{row:b}"[::-1]):
        left, right = max(start, run.start() * width), min(stop, run.end() * width)
        if left < right:
            yield left, right


def _covered(spans: Iterable[tuple[int, int]], size: int) -> int:
    """The tiles of `size` keys that some sorted stretches touch."""
    count = done = 0
    for left, right in spans:
        count += max(0, ceil_div(right, size) - max(done, left // size))
        done = max(done, ceil_div(right, size))
    return count


def _below(first: int, stop: int, left: int, right: int) -> int:
    """Summed over the limits from `first` to `stop`, the keys from `left` to `right` that are below each."""

    def triangle(side: int) -> int:
        return side * (side - 1) // 2 if side > 0 else 0

    return triangle(stop - left) - triangle(first - left) - triangle(stop - right) + triangle(first - right)
