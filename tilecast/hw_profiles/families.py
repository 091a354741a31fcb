"""Each kernel family's fitted constants and accuracy, as `kernels/<family>.toml` holds them.

A constant comes from the table of the GPU's architecture or its nearest relative, or else from `[shared]`.
An empty table keeps a relative's out. A family that says `like = "fa2"` takes from that family
whatever it does not list itself.
"""

import tomllib
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tilecast.hw_profiles.architectures import ARCHITECTURES
from tilecast.hw_profiles.constants import Accuracy

FAMILY_FOLDER = Path(__file__).parent / "kernels"
EXTRAPOLATED_FILE = Path(__file__).parent / "extrapolated.toml"
SHARED = "shared"


class Origin(NamedTuple):
    """The table that holds a constant."""

    family: str
    table: str


@cache
def _families() -> dict[str, dict[str, Any]]:
    return {
        path.stem: tomllib.loads(path.read_text("utf-8")) for path in sorted(FAMILY_FOLDER.glob("*.toml"))
    }


def origins(family: str, architecture: str, without: Collection[str] = ()) -> dict[str, Origin]:
    """Where each of the family's constants comes from, were there no tables for architectures `without`."""
    tables = _families()[family]
    found = origins(tables["like"], architecture, without) if "like" in tables else {}
    fitted = [name for name in tables if name in ARCHITECTURES and name not in without]
    for table in (SHARED, *([ARCHITECTURES[architecture].nearest(fitted)] if fitted else ())):
        found |= dict.fromkeys(tables.get(table, ()), Origin(family, table))
    return found


def kernel_constants(architecture: str) -> dict[str, dict[str, float]]:
    return {
        family: {name: _families()[owner][table][name] for name, (owner, table) in its.items()}
        for family in _families()
        for its in [origins(family, architecture)]
    }


def priors_of(family: str) -> dict[str, float]:
    """Where its own library's published figures are a better first guess than the usual one."""
    return dict(_families()[family].get("prior", {}))


def accuracy(gpu: str) -> dict[str, dict[str, Any]]:
    """For each family that was checked on this GPU, its accuracy on each kind of workload."""
    by_family = {family: tables.get("accuracy", {}).get(gpu) for family, tables in _families().items()}
    return {family: kinds for family, kinds in by_family.items() if kinds}


@cache
def extrapolated(unseen: Literal["kernel", "gpu"]) -> Accuracy:
    return Accuracy(evidence="extrapolated", **tomllib.loads(EXTRAPOLATED_FILE.read_text("utf-8"))[unseen])
