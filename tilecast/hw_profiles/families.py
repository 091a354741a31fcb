"""Each kernel family's fitted constants and accuracy, as `kernels/<family>.toml` holds them."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from tilecast.hw_profiles.architectures import ARCHITECTURES

FAMILY_FOLDER = Path(__file__).parent / "kernels"


@cache
def _families() -> dict[str, dict[str, Any]]:
    return {
        path.stem: tomllib.loads(path.read_text("utf-8")) for path in sorted(FAMILY_FOLDER.glob("*.toml"))
    }


def leader_of(family: str) -> str:
    """A family with no timings of its own says `like = "fa2"`, and follows that family's constants."""
    return str(_families()[family].get("like", family))


def fitted_on(family: str, architecture: str) -> str:
    """The architecture whose constants the family uses here: this one, or else its nearest relative."""
    fitted = [name for name in _families()[family] if name in ARCHITECTURES]
    return ARCHITECTURES[architecture].nearest(fitted)


def kernel_constants(architecture: str) -> dict[str, dict[str, float]]:
    leaders = {family: leader_of(family) for family in _families()}
    return {
        family: _families()[leader][fitted_on(leader, architecture)] for family, leader in leaders.items()
    }


def accuracy(gpu: str) -> dict[str, dict[str, Any]]:
    """For each family that was checked on this GPU, its accuracy on each kind of workload."""
    by_family = {family: tables.get("accuracy", {}).get(gpu) for family, tables in _families().items()}
    return {family: kinds for family, kinds in by_family.items() if kinds}
