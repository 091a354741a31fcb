"""A figure as a PNG, SVG or PDF file."""

import io
from pathlib import Path

from matplotlib.figure import Figure

from tilecast.errors import InputError
from tilecast.files import replacing
from tilecast.plots.style import styled

# Each format, with the metadata that would make two files of one figure differ left out.
FORMATS = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}


def save(figure: Figure, path: str | Path) -> None:
    """Write a PNG, SVG or PDF, as the file's name says. A failed write leaves the old file whole."""
    data = rendered(figure, check_format(path))
    with replacing(Path(path)) as draft:
        draft.write_bytes(data)


def check_format(path: str | Path) -> str:
    """The format that a file's name asks for."""
    if (format := Path(path).suffix.lower().removeprefix(".")) not in FORMATS:
        raise InputError(f"cannot draw to {path}; end the file's name in .png, .svg or .pdf")
    return format


@styled()
def rendered(figure: Figure, format: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=format, metadata=FORMATS[format])
    return buffer.getvalue()
