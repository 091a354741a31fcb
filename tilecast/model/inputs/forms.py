"""What an input is, and how its value is taken: from a flag, a cell or a Python keyword alike."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tilecast.errors import InputError, require_choice, require_sizes
from tilecast.hw_profiles import Engine, Gpu, load_engine, load_gpu
from tilecast.model.block_mask import BlockMask, block_mask_of, parse_block_mask
from tilecast.model.dtypes import ELEMENT_BYTES, parse_dtype
from tilecast.model.inputs import ranges, values
from tilecast.model.inputs.lengths import parse_length

AUTO = "auto"  # leaves an input to its default
_SINGLE = str, Mapping, Gpu, Engine  # each is one value, though it can be iterated


class Form(NamedTuple):
    metavar: str
    parse: Callable[[str], Any]
    ready: tuple[type, ...] = ()  # the types that need no reading
    convert: Callable[[Any], Any] | None = None  # reads what is not text, which is otherwise printed first
    choices: Collection[str] = ()


def _lengths(lengths: Any) -> tuple[int, ...]:
    each = lengths if isinstance(lengths, Iterable) else [lengths]
    return tuple(one if type(one) is int else values.parse_whole(str(one)) for one in each)


def _is_matrix(item: Any) -> bool:
    return item is None or isinstance(item, BlockMask) or getattr(item, "ndim", 0) >= 2


def _bytes(size: Any) -> int:
    return values.parse_bytes(f"{size:.0f}" if isinstance(size, float) else str(size))


def _prices(prices: Any) -> dict[str, float]:
    each = prices.items() if isinstance(prices, Mapping) else [(ranges.ANY_GPU, prices)]
    return {gpu: ranges.parse_price(str(dollars)) for gpu, dollars in each}


WHOLE = Form("N", values.parse_whole, (int,))
LENGTH = Form("N", parse_length, (int,))  # a whole number, or a distribution of them
NUMBER = Form("X", values.parse_number, (int, float))
BYTES = Form("BYTES", values.parse_bytes, (int,), _bytes)
GBPS = Form("RATE", values.parse_gbps)
SWITCH = Form("", values.parse_switch, (bool,))
NAME = Form("NAME", str.lower)
SOURCE = Form("MODEL", str, convert=lambda loaded: loaded)  # a name, a path or what was loaded from one
DTYPE = Form("TYPE", parse_dtype, choices=ELEMENT_BYTES)
ENGINE = Form("ENGINE", lambda text: str(load_engine(text) or "none"), (Engine,))
GPU = Form("GPU", load_gpu, (Gpu,), lambda gpu: load_gpu(gpu if isinstance(gpu, Path) else str(gpu)))
FILE = Form("FILE", str)
LENGTHS = Form("LENGTHS", ranges.parse_lengths, convert=_lengths)
MASK = Form("FILE", parse_block_mask, (BlockMask,), block_mask_of)
PRICES = Form("GPU=DOLLARS,...", ranges.parse_prices, convert=_prices)


@dataclass(frozen=True)
class Input:
    name: str  # of the keyword and the column; the flag has hyphens
    help: str
    default: Any = None
    auto: str = ""  # in words, a default that depends on the rest of the question
    form: Form = WHOLE
    unit: str = ""
    aliases: str = ""  # what other tools call its column
    choices: Collection[str] = ()
    closed: bool = False  # the choices are all there is; otherwise they only serve help and completion
    zero: bool = False  # a number may be 0, and not only above it
    most: float = values.MAX_MAGNITUDE
    section: str = ""  # of a command's help

    @property
    def is_number(self) -> bool:
        return self.form in (WHOLE, LENGTH, NUMBER, BYTES)

    def described(self, default: Any = None) -> str:
        """Its help and its default, which a call may have replaced with its own."""
        usual = default or self.auto or self.default
        help = self.help.format(", ".join(self.choices))
        return f"{help} By default {usual}." if usual else help

    def take(self, given: Any) -> Any:
        """One value, typed. None stands for the default."""
        if type(given) is not str:
            given = given.item() if getattr(given, "ndim", None) == 0 else given  # numpy's or torch's
            if given is None or type(given) in self.form.ready:
                return given
            if self.form.convert and not isinstance(given, str):
                return self.form.convert(given)
        text = str(given).strip()
        if text.lower() in ("", AUTO):
            return None
        return parse_dtype(text, self.name) if self.form is DTYPE else self.form.parse(text)

    def checked(self, value: Any) -> Any:
        """A typed value, unless it is outside its limits."""
        if self.form is WHOLE or (self.form is LENGTH and isinstance(value, int)):
            require_sizes(1 - self.zero, **{self.name: value})
        elif self.form is NUMBER or self.form is BYTES:
            if not (0 <= value <= self.most and (value or self.zero)):
                least = "0 or more" if self.zero else "above 0"
                raise InputError(f"`{self.name}` must be {least} and at most {self.most:g}, not {value}")
        elif self.closed:
            require_choice(self.name, value, self.choices)
        return value

    def take_all(self, given: Any) -> list[Any]:
        """The values that a sweep takes: of a text such as 1,8..64:x2, or of a list, a range or an array."""
        if isinstance(given, str) and self.form not in (LENGTHS, PRICES):  # whose commas are their own
            if self.is_number:
                ranges.refuse_grouping(given)
            return ranges.capped(value for item in ranges.items_of(given) for value in self._values(item))
        if isinstance(given, _SINGLE) or not isinstance(given, Iterable) or not getattr(given, "ndim", 1):
            return [self.take(given)]
        if self.form is MASK and not all(isinstance(item, str | Path) or _is_matrix(item) for item in given):
            return [self.take(given)]  # its items are one mask's rows
        if not (items := ranges.capped(given)) and not self.is_number:
            raise InputError("give at least one value")
        if self.form is LENGTHS and not any(isinstance(item, Iterable) for item in items):
            return [self.take(items)]
        return ranges.capped(value for item in items for value in self.take_all(item))

    def _values(self, item: str) -> list[Any]:
        if self.is_number and ".." in item:
            return ranges.parse_numbers(item, self.form.parse)
        return [self.take(item)]
