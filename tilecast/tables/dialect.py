"""CSV as people save it: find the encoding, the delimiter, the header and the decimal mark."""

import codecs
import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from tilecast.errors import InputError
from tilecast.files import encoding_of

MAX_LINE_CHARS = 100_000
DELIMITERS = ",;\t|"
NUMBER = re.compile(r"[-+]?[\d.,][\d.,\s'\u2019]*([eE][-+]?\d+)?")

_GROUP_MARKS = re.compile(r"(?<=\d)[ '\u2019\u00a0\u202f\u2009](?=\d{3}(?!\d))")
_ONE_MARK_THREE_DIGITS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:[{mark}]\d{{2,3}})*[{mark}]\d{{3}}(?![\d{mark}])")
    for mark in ".,"
}


def _as_windows_text(error: UnicodeError) -> tuple[str, int]:
    """Excel's plain "CSV" is in the Windows code page. Every name and number that is read is ASCII anyway."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("tilecast.windows", _as_windows_text)


class Header(NamedTuple):
    skipped_lines: int
    delimiter: str


def lines_of(stream: io.BufferedReader, max_chars: int = MAX_LINE_CHARS) -> Iterator[str]:
    start = stream.peek(4)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError("this is a workbook or an archive; save the sheet as CSV")
    text = io.TextIOWrapper(stream, encoding_of(start), errors="tilecast.windows", newline="")
    for number in count(1):
        line = text.readline(max_chars + 1)
        if not line:
            return
        if len(line) > max_chars:
            raise InputError(f"line {number} is over the limit of {max_chars:,} characters")
        if "\0" in line:
            raise InputError("this is not UTF-8 text, nor UTF-16 with its mark; save it as CSV in UTF-8")
        yield line.lstrip("\ufeff")


def column_name(title: str) -> str:
    """A title as an input's name: "Q Heads" and "--q-heads" are q_heads; "Time (µs)" is time_us."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", title).lower().replace("µ", "u").replace("\u03bc", "u")
    return "_".join(re.findall(r"[^\W_]+|%", words))


def find_header(lines: Sequence[str], known: Collection[str]) -> Header:
    """The line and delimiter that give the most known column names, so that a title above is passed over."""

    def names_found(header: Header) -> int:
        titles = lines[header.skipped_lines].split(header.delimiter)
        return len({column_name(title) for title in titles}.intersection(known))

    return max((Header(i, mark) for i in range(len(lines)) for mark in DELIMITERS), key=names_found)


def split_rows(lines: Iterable[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each row that holds anything, with the number of its first line. `lines` starts at the header."""
    ended = False

    def until_the_end() -> Iterator[str]:
        nonlocal ended
        yield from lines
        ended = True  # a row that still wants lines is inside a quote

    reader = csv.reader(until_the_end(), delimiter=header.delimiter, skipinitialspace=True)
    while True:
        line = header.skipped_lines + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:  # the cell has outgrown the csv module's limit
            ended = True
        if ended:
            raise InputError(f"line {line} opens a quote that is never closed")
        filled = [cell for cell in cells if cell.strip()]
        if filled and not (len(filled) == 1 and cells[0].startswith("#")):
            yield line, cells


class Marks(NamedTuple):
    decimal: str
    known: bool  # or only the usual one with this delimiter


def marks_of(numbers: Iterable[str], delimiter: str) -> Marks:
    """From the first number that can be read only one way. Between commas, the point goes without saying."""
    for number in filter(NUMBER.fullmatch, map(str.strip, numbers)):
        marks = re.findall(r"[.,]", number)
        if marks and marks.count(marks[-1]) == 1 and not _ONE_MARK_THREE_DIGITS.fullmatch(number):
            return Marks(marks[-1], True)
    return Marks("," if delimiter == ";" else ".", delimiter == ",")


def plain_number(text: str, marks: Marks, whole: bool) -> str:
    """A number with a decimal point and no thousands separators: "4,096" is 4096 and "56,42" is 56.42."""
    text = _GROUP_MARKS.sub("", text)
    unmarked, group = re.sub("[.,]", "", text), "," if marks.decimal == "." else "."
    if _ONE_MARK_THREE_DIGITS.fullmatch(text):
        if not marks.known and (text.endswith(f"{marks.decimal}000") if whole else group in text):
            raise InputError(
                f"{text} is ambiguous: it could be {unmarked} or a fraction; write it as one of them"
            )
        if whole and text.endswith(f"{marks.decimal}000"):
            return text[:-4]
    if whole and any(grouped.fullmatch(text) for grouped in _GROUPED.values()):
        return unmarked
    return (text.replace(group, "") if _GROUPED[group].match(text) else text).replace(",", ".")
