"""The error that bad input raises, and the checks that every part shares."""

import difflib
import re
from collections.abc import Callable, Collection

MAX_SIZE = 2**40
MAX_TOKENS = 2**36  # in a batch

_INPUT_NAME = re.compile(r"`([a-z][a-z0-9_]*)`")


class InputError(ValueError):
    """Bad input. The message names the cause and the way out.

    It writes an argument's name in backticks, so that a front end can call it a flag or a column.
    """

    @property
    def inputs(self) -> list[str]:
        """The arguments that the message names, in order."""
        return _INPUT_NAME.findall(str(self))

    def spelled(self, spell: Callable[[str], str]) -> str:
        return respelled(str(self), spell)


def respelled(text: str, spell: Callable[[str], str]) -> str:
    """The text with each argument's name respelled, say `q_heads` as --q-heads."""
    return _INPUT_NAME.sub(lambda name: spell(name[1]), text)


def named(name: str, error: InputError) -> InputError:
    """The error with an argument's name in front, unless it has it."""
    return error if name in error.inputs else InputError(f"`{name}`: {error}")


def flag(name: str) -> str:
    """An argument as the command line spells it."""
    return "MODEL" if name == "model" else "--" + name.replace("_", "-")


def unknown(what: str, name: str, known: Collection[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    nearest = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.5)
    way_out = f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(known)}"
    return InputError(f"unknown {what} {name[:80]!r}; {way_out}")


def require_sizes(least: int = 1, /, **sizes: int) -> None:
    """Refuse any size that is not a whole number from `least` to MAX_SIZE."""
    for name, size in sizes.items():
        if type(size) is int and least <= size <= MAX_SIZE:
            continue
        if isinstance(size, bool) or not hasattr(size, "__index__"):
            raise InputError(f"`{name}` must be a whole number, not {size!r}")
        if size < least:
            raise InputError(f"`{name}` must be at least {least}, not {size}")
        if size > MAX_SIZE:
            raise InputError(f"`{name}` must be at most {MAX_SIZE:,}")


def require_tokens(tokens: int, what: str) -> None:
    if tokens > MAX_TOKENS:
        raise InputError(f"{what} must be at most {MAX_TOKENS:,} tokens, not {tokens:,}")


def require_choice(name: str, value: str, known: Collection[str]) -> None:
    if value not in known:
        raise unknown(f"`{name}`", str(value), known)
