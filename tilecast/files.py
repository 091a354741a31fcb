"""Read and write users' files, with errors that name the file."""

import codecs
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tilecast.errors import InputError

MAX_SETTINGS_BYTES = 2**20


def encoding_of(start: bytes) -> str:
    """UTF-16 where the first bytes are its mark, else UTF-8 with or without one."""
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def read_text(path: Path, max_bytes: int = MAX_SETTINGS_BYTES) -> str:
    """The text of a small file, such as a GPU profile or a model's config."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise InputError(f"{path} is over the limit of {max_bytes // 2**20} MiB")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding_of(data)).read()  # with any line ends
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    return text.replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write to, which takes the place of `path` only once it is whole."""
    target = path.resolve()
    draft = target.parent / f".{os.getpid()}.{target.name}"
    try:
        try:
            yield draft
            if target.is_file():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")
