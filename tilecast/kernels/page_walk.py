"""Find a block's share of a batch's keys, and where in a paged cache each of them lies.

The sequences' steps are laid end to end and cut into equal shares. Every warp works that out for itself
from the lengths, so nothing is planned on the host. No length or page number is trusted.
"""

from typing import Any, NamedTuple

from tilecast.kernels import ptx
from tilecast.kernels.language import address, cuda, device, divide, int32, uint32

NO_PAGE = -1


class Cache(NamedTuple):
    table: Any
    lengths: Any
    pages: int
    page_size: int
    reach: int  # the most keys that a query sees
    block_n: int  # keys in a step


class Place(NamedTuple):
    """A step: the keys from `key` on, of a sequence whose keys stop at `end`."""

    sequence: int
    key: int
    end: int


@device
def start_of(cache: Cache, sequence: int) -> Place:
    """A sequence's first step. A warp that looks ahead of the last sequence finds that one again."""
    sequence = int32(min(int32(sequence), int32(len(cache.lengths) - 1)))
    capacity = int32(cache.table.shape[1] * cache.page_size)
    end = min(max(cache.lengths[uint32(sequence)], int32(0)), capacity)
    return Place(sequence, max(int32(end - cache.reach), int32(0)), end)


@device
def onward(cache: Cache, place: Place, steps: int) -> Place:
    return Place(place.sequence, int32(place.key + steps * cache.block_n), place.end)


@device
def after(cache: Cache, place: Place) -> Place:
    place = onward(cache, place, 1)
    return place if place.key < place.end else start_of(cache, place.sequence + 1)


@device
def steps_left(cache: Cache, place: Place) -> int:
    """An empty sequence has one step too, so that some block writes its zeros."""
    return max(divide(place.end - place.key + cache.block_n - 1, cache.block_n), int32(1))


@device
def find_share(cache: Cache, lane: int) -> tuple[Place, int]:
    """This block's first step, and how many it has."""
    run = divide(len(cache.lengths) + 31, 32)  # sequences that each lane adds up
    sequence, own = int32(lane * run), int32(0)
    end = min(int32(sequence + run), int32(len(cache.lengths)))
    while sequence < end:
        sequence, own = int32(sequence + 1), int32(own + steps_left(cache, start_of(cache, sequence)))
    total, so_far = int32(ptx.warp_sum(own)), own
    for bit in range(5):
        earlier = int32(ptx.from_lane(so_far, lane - (1 << bit)))
        so_far = int32(so_far + (earlier if lane >= 1 << bit else 0))
    full = _full_share(total, cuda.gridDim.y)
    first = int32(cuda.blockIdx.y * full)
    if first >= total:
        return start_of(cache, 0), int32(0)

    holder = int32(cuda.popc(ptx.ballot(so_far <= first)))
    skipped = int32(first - int32(ptx.from_lane(so_far - own, holder)))
    place = start_of(cache, holder * run)
    while skipped >= steps_left(cache, place):
        skipped = int32(skipped - steps_left(cache, place))
        place = start_of(cache, place.sequence + 1)
    return onward(cache, place, skipped), min(full, int32(total - first))


@device
def shares_of(cache: Cache, sequence: int, shares: int, lane: int) -> tuple[int, int]:
    """The first and the last share that hold some of a sequence."""
    before, total = int32(0), int32(0)
    for other in range(lane, len(cache.lengths), 32):
        steps = steps_left(cache, start_of(cache, other))
        before, total = int32(before + (steps if other < sequence else 0)), int32(total + steps)
    first, full = ptx.warp_sum(before), _full_share(ptx.warp_sum(total), shares)
    return divide(first, full), divide(first + steps_left(cache, start_of(cache, sequence)) - 1, full)


@device
def _full_share(steps: int, shares: int) -> int:
    return divide(steps + shares - 1, shares)


@device
def locate(cache: Cache, place: Place, offset: int, wanted: bool) -> tuple[int, int]:
    """The table's entry for one of a step's keys, as yet unchecked, and the key's slot in that page."""
    key = int32(place.key + offset)
    index, page = divide(key, cache.page_size), int32(NO_PAGE)
    if wanted and key < place.end:
        page = cache.table[uint32(place.sequence), uint32(index)]
    return page, int32(key - index * cache.page_size)


@device
def request(cache: Cache, place: Place, offset: int, wanted: bool, answer: int) -> None:
    """Starts to `locate` a key, with the next group of copies. The table queues for HBM as the keys do."""
    key = int32(place.key + offset)
    index = divide(key, cache.page_size)
    if wanted and key < place.end:
        ptx.copy_word_async(
            answer,
            address(cache.table) + place.sequence * cache.table.strides[0] + index * cache.table.strides[1],
        )
    else:
        ptx.store_shared_word(answer, NO_PAGE)
    ptx.store_shared_word(answer + 4, key - index * cache.page_size)


@device
def collect(answer: int) -> tuple[int, int]:
    return int32(ptx.load_shared_word(answer)), int32(ptx.load_shared_word(answer + 4))


@device
def exists(cache: Cache, page: int) -> bool:
    return bool(uint32(page) < uint32(cache.pages))
