"""A mask of query blocks by key blocks: from an array, a .npy file, or the text that a table's cell holds."""

import base64
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilecast.errors import InputError

MAX_BLOCKS = 2**26  # a million tokens each way, in blocks of 128
_PACKED = re.compile(r"(\d{1,8})x(\d{1,8}):([\w=-]+)", re.ASCII)
_SAVE = "save a boolean array with numpy.save"


@dataclass(frozen=True, repr=False)
class BlockMask:
    """Bit j of `rows[i]` says that the queries of block i may see the keys of block j."""

    rows: tuple[int, ...]
    columns: int
    file: str = field(default="", compare=False)

    def __str__(self) -> str:
        """Text that `parse_block_mask` reads back: its file, or else its shape and its compressed bits."""
        if self.file:
            return self.file
        bits = b"".join(row.to_bytes(-(-self.columns // 8), "little") for row in self.rows)
        return f"{len(self.rows)}x{self.columns}:{base64.urlsafe_b64encode(zlib.compress(bits, 9)).decode()}"

    def __repr__(self) -> str:
        return f"<BlockMask: {len(self.rows):,} x {self.columns:,}>"


def parse_block_mask(text: str) -> BlockMask:
    packed = _PACKED.fullmatch(text)
    return _unpacked(int(packed[1]), int(packed[2]), packed[3]) if packed else _loaded(text)


def block_mask_of(array: Any, file: str = "") -> BlockMask:
    """Integers serve if they are 0 and 1, and leading axes if they are 1 long, as FlexAttention's are."""
    import numpy as np

    if isinstance(array, Path):
        return _loaded(str(array))
    try:
        array = np.asarray(array.cpu() if hasattr(array, "cpu") else array)
    except (ValueError, TypeError):
        raise InputError("the mask must be a rectangular array of booleans") from None
    what = file or "the mask"
    if array.ndim < 2 or not array.size or array.size != array.shape[-2] * array.shape[-1]:
        raise InputError(
            f"{what} has the shape {array.shape}, but must be query blocks by key blocks, "
            "the same for every sequence and head"
        )
    _require_modest(array.size)
    if array.dtype.kind not in "biu":
        raise InputError(
            f"{what} holds {array.dtype}, but must hold booleans that are true where a query may look"
        )
    if array.min() < 0 or array.max() > 1:
        raise InputError(f"{what} holds numbers other than 0 and 1, but must hold booleans")
    packed = np.packbits(array.reshape(array.shape[-2:]), axis=1, bitorder="little")
    return BlockMask(tuple(int.from_bytes(row.tobytes(), "little") for row in packed), array.shape[-1], file)


def _loaded(file: str) -> BlockMask:
    from numpy.lib.format import open_memmap

    try:  # a map never unpickles, and reads nothing until the shape has been checked
        array = open_memmap(Path(file).expanduser(), mode="r")  # type: ignore[no-untyped-call,unused-ignore]
    except OSError as error:
        raise InputError(f"cannot read {file[:200]}: {error.strerror}") from None
    except Exception:  # numpy's header parser raises several kinds
        raise InputError(f"{file} is not a whole .npy file of booleans; {_SAVE}") from None
    return block_mask_of(array, file)


def _unpacked(rows: int, columns: int, text: str) -> BlockMask:
    _require_modest(rows * columns)
    width, stream = -(-columns // 8), zlib.decompressobj()
    try:
        bits = stream.decompress(base64.urlsafe_b64decode(text), rows * width + 1)
    except (ValueError, zlib.error):
        bits = b""
    if not (bits and stream.eof and len(bits) == rows * width):
        raise InputError(f"this {rows} x {columns} mask was cut short or changed; {_SAVE} and name its file")
    each = (int.from_bytes(bits[start : start + width], "little") for start in range(0, len(bits), width))
    return BlockMask(tuple(row & ((1 << columns) - 1) for row in each), columns)


def _require_modest(blocks: int) -> None:
    if blocks > MAX_BLOCKS:
        raise InputError(
            f"the mask has {blocks:,} blocks, over the limit of {MAX_BLOCKS:,}; use larger blocks"
        )
