"""How many pieces the libraries cut a sequence's keys into, so that a small batch fills the GPU."""

from tilecast.model.launch import ceil_div


def fa2_splits(work_tiles: int, sms: int, kv_blocks: int) -> int:
    slots = 2 * sms
    if work_tiles >= 0.8 * slots:
        return 1
    eligible = [
        s
        for s in range(1, min(128, slots, kv_blocks) + 1)
        if s == 1 or ceil_div(kv_blocks, s) != ceil_div(kv_blocks, s - 1)
    ]
    efficiency = [work_tiles * s / slots / ceil_div(work_tiles * s, slots) for s in eligible]
    enough = 0.85 * max(efficiency)
    return next(s for s, e in zip(eligible, efficiency, strict=True) if e >= enough)
