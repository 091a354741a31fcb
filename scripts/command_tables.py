"""Write the tables of flags and keys in docs/commands.md, from their declarations.

python scripts/command_tables.py
"""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

import tilecast
from tilecast.errors import flag, respelled
from tilecast.explain.results import CHOICE, FINDING, RESULTS, SERVER, SIMULATION
from tilecast.model.inputs import INPUTS
from tilecast.model.inputs.keywords import defaults_of
from tilecast.tables.kinds import BY_CALL, REQUESTS
from tilecast.tables.write import markdown_table

PAGE = Path(__file__).parents[1] / "docs" / "commands.md"


def tables() -> dict[str, str]:
    """By the name of the markers that each stands between."""
    inputs = {call.__name__: defaults_of(call) for call in (*BY_CALL, tilecast.compare)}
    keys: dict[str, Collection[str]] = {call.__name__: kind.results for call, kind in BY_CALL.items()}
    keys |= {"attention --simulate": SIMULATION, "predict": ["error_pct"], "diagnose": FINDING}
    keys["compare"] = [*REQUESTS.results, *SERVER, *CHOICE, "rank", "too_close"]
    flags = [
        (
            f"`{flag(name)}`",
            respelled(one.described(), lambda other: f"`{flag(other)}`"),
            _having(name, inputs),
            " ".join(f"`{alias}`" for alias in one.aliases.split()),
        )
        for name, one in INPUTS.items()
    ]
    results = [(f"`{name}`", key.unit, key.help, _having(name, keys)) for name, key in RESULTS.items()]
    return {
        "flags": markdown_table(("flag", "meaning", "of", "also read from a column named"), flags),
        "keys": markdown_table(("key", "unit", "meaning", "of"), results),
    }


def _having(name: str, calls: Mapping[str, Collection[str]]) -> str:
    return ", ".join(sorted(call for call, names in calls.items() if name in names))


def main() -> None:
    text = PAGE.read_text("utf-8")
    for name, table in tables().items():
        start, _, end = re.split(f"(?<=<!-- {name} -->\n)(.*?)(?=<!-- /{name} -->)", text, flags=re.DOTALL)
        text = f"{start}{table}\n{end}"
    PAGE.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
