"""Read a GPU's or an engine's TOML file, with one short error about the first thing that is wrong."""

import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from tilecast.errors import InputError
from tilecast.files import read_text
from tilecast.hw_profiles.constants import Table

FORMAT_VERSION = 2  # every earlier one is read too

Profile = TypeVar("Profile", bound=Table)


def is_path(name: str | Path) -> bool:
    return isinstance(name, Path) or name.lower().endswith(".toml") or "/" in name or "\\" in name


def read_profile(path: Path, build: Callable[[dict[str, Any]], Profile]) -> Profile:
    text = read_text(path)
    try:
        keys = tomllib.loads(text)
        if (version := keys.pop("format_version", FORMAT_VERSION)) not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"format_version is {version!r}, but this tilecast reads up to {FORMAT_VERSION}; upgrade it"
            )
        return build(keys)
    except (InputError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{path}: {error}") from None
    except RecursionError:
        raise InputError(f"{path}: values are nested too deeply for a profile") from None


def checked(schema: type[Profile], fields: Mapping[str, Any], *within: str) -> Profile:
    try:
        return schema.model_validate(fields)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    cause = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    cause, key = cause.replace("greater than 0", "positive"), ".".join(map(str, (*within, *error["loc"])))
    raise InputError(f"{key}: {cause}" if key else cause)
