"""Narrow a kernel's tiles to those that a user asked for and a GPU can hold."""

from collections.abc import Sequence

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.schedules.attention.limits import HALF
from tilecast.model.schedules.choice import TILE_OPTIONS, KernelChoice
from tilecast.model.schedules.own.tiles import Tiles


def wanted(impl: str, offered: Sequence[Tiles], gpu: Gpu, choice: KernelChoice) -> Sequence[Tiles]:
    """If none of them fits, they are all returned, and timing says why they cannot launch."""
    asked = {name: size for name in TILE_OPTIONS if (size := getattr(choice, name))}
    matching = [tiles for tiles in offered if all(getattr(tiles, name) == asked[name] for name in asked)]
    if not matching:
        given = ", ".join(f"`{name}` {size}" for name, size in asked.items())
        built = ", ".join(dict.fromkeys(" x ".join(str(getattr(t, name)) for name in asked) for t in offered))
        raise InputError(f"{impl} is not built with {given}; choose from {built}")
    return [tiles for tiles in matching if tiles.smem_bytes <= gpu.smem_per_block] or matching


def require_16_bits(impl: str, **dtypes: str) -> None:
    for name, dtype in dtypes.items():
        if dtype not in HALF:
            raise InputError(f"{impl} takes a `{name}` of bf16 or fp16, not {dtype}")
