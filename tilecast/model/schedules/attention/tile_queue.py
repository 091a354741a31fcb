"""The forward pass of a persistent kernel, whose blocks take tiles from a queue in a set order."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tilecast.model.launch import Blocks, Launch, Sharing, ceil_div
from tilecast.model.schedules.attention import tiled
from tilecast.model.schedules.attention.tiled import Tiles
from tilecast.model.workloads import Attention, Sequences

Splits = Mapping[Sequences, int]  # in the order in which the queue holds the sequences


class Sections(NamedTuple):
    """Under a mask, heads take turns in sections whose K and V fit in L2, longest query tiles first."""

    bytes: int  # of K and V
    most_kv_heads: int = 2**30
    within_sequence: bool = False

    def kv_heads(self, work: Attention, run: Sequences, splits: int) -> int:
        fitting = int(self.bytes * splits // (run.kv_len * work.key_bytes))
        there = work.kv_heads * (1 if self.within_sequence else run.batch)
        return min(1 << max(1, fitting).bit_length() - 1, self.most_kv_heads, there)


def forward(
    work: Attention, family: str, tiles: Tiles, splits: Splits, packed: bool, sections: Sections | None
) -> Launch:
    pack = work.group if packed else 1
    repeats = work.group // pack  # heads that have tiles of their own and read one KV head
    blocks: list[Blocks] = []
    readers: list[float] = []
    keys_read, most_keys_read, sharing = 0.0, -1.0, Sharing()
    for run, count in splits.items():
        q_tiles, heads = ceil_div(run.q_len * pack, tiles.block_m), run.batch * work.kv_heads * repeats
        one_head, keys = tiled.walk(work, run, tiles, pack)
        if sections and work.masked and q_tiles > 1:
            kv_heads = sections.kv_heads(work, run, count)
            blocks += _in_sections(one_head, heads, kv_heads * repeats, count)
            its_sharing = Sharing(repeats, kv_heads * count, q_tiles, tapers=run.q_len == run.kv_len)
        else:
            blocks += [part for tile in one_head for part in tiled.split(tile, heads, count)]
            its_sharing = Sharing(q_tiles * repeats)
        readers += [max(1.0, repeats * keys / work.keys_seen(run))] * (len(blocks) - len(readers))
        keys_read += heads * keys
        if heads * keys > most_keys_read:
            most_keys_read, sharing = heads * keys, its_sharing

    if len(splits) > 1 and blocks[-1].copies > 1:  # else the runs would be read as a pattern that repeats
        length, first, last, copies, masked = blocks[-1]
        blocks[-1:] = [
            Blocks(length, first, last, copies - 1, masked),
            Blocks(length, first, last, 1, masked),
        ]
        readers.append(readers[-1])
    launch = tiled.launch_of(work, family, tiles, blocks, keys_read, sharing, splits.items())
    return launch._replace(persistent=sections is not None, queue=tuple(readers))


def head_by_head(work: Attention, family: str, tiles: Tiles, splits: int) -> Launch:
    """Each query head in turn takes its sequences, longest first, and their tiles last to first."""
    blocks: list[Blocks] = []
    keys_read = 0.0
    for run in sorted(work.sequences, key=lambda run: -run.kv_len):
        one_head, keys = tiled.walk(work, run, tiles, 1)
        blocks += _reversed(one_head, run.batch * work.q_heads, 1, splits)
        keys_read += run.batch * work.q_heads * keys
    sharing = Sharing(work.query_tiles(tiles.block_m) / work.batch, splits * work.batch, work.group)
    counts = [(run, splits) for run in work.sequences]
    launch = tiled.launch_of(work, family, tiles, blocks, keys_read, sharing, counts)
    return launch._replace(persistent=True, queue=(1.0,) * len(blocks))


def _reversed(one_head: list[Blocks], copies: int, heads: int, splits: int) -> Iterable[Blocks]:
    """The last query tile of so many `heads`, then the tile before, and so on."""
    for length, first, last, _, masked in reversed(one_head):
        yield Blocks(length * heads * splits, last / splits, first / splits, copies, masked / splits)


def _in_sections(one_head: list[Blocks], heads: int, together: int, splits: int) -> Iterable[Blocks]:
    """The last section holds what is left. It is listed apart, since it decides how the launch ends."""
    full, rest = divmod(heads - 1, together)
    for copies, width in ((full, together), (1, rest + 1))[not full :]:
        yield from _reversed(one_head, copies, width, splits)
