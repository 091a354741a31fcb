"""Fit the three memory constants of vLLM's file to its start-up logs, and score them on models left out.

    python scripts/refit_memory.py OWN.csv PUBLIC.csv [--write]

OWN.csv holds start-ups of the release that the file describes. PUBLIC.csv holds others', of which the full
logs, from vLLM 0.19, are fitted. docs/memory.md gives the method and the columns.
"""

import argparse
import csv
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tomlkit

import tilecast
from tilecast.hw_profiles import Engine
from tilecast.hw_profiles.engine import ENGINE_FOLDER, builtin_engine
from tilecast.hw_profiles.engine_memory import Runner

MIB, GIB = 2**20, 2**30
CONSTANTS = ("outside_torch_bytes", "collective_bytes", "graph_layer_bytes")
# vLLM 0.19 had only the first model runner, and did not count its graphs.
OLD_RUNNERS = (Runner(logit_copies=3),)


class Startup(NamedTuple):
    model: str
    options: dict[str, Any]
    kv_gib: float
    old: bool

    def error_gib(self, engine: Engine) -> float:
        return tilecast.memory(self.model, engine=engine, **self.options).kv_space_bytes / GIB - self.kv_gib

    def as_run(self, constants: dict[str, int]) -> float:
        """The error under the rules of the release that wrote the log."""
        return self.error_gib(vllm(**constants, **({"runners": OLD_RUNNERS} if self.old else {})))


def vllm(**changes: Any) -> Engine:
    engine = builtin_engine("vllm")
    return engine.model_copy(update={"memory": engine.memory.model_copy(update=changes)})


def read_startups(own: Path, public: Path) -> list[Startup]:
    startups = []
    for row in [*_rows(own), *(row for row in _rows(public) if row["note"].startswith("full log"))]:
        flags = row.get("flags", row["model"])
        options = {"gpu": row["gpu"], "context": int(row["max_model_len"])}
        options |= {"memory_fraction": float(row["memory_fraction"])}
        options |= {name: int(row[name]) for name in ("tp", "pp") if name in row}
        options |= {name.replace("-", "_"): value for name, value in re.findall(r"--(\S*dtype) (\S+)", flags)}
        startups.append(Startup(flags.split()[0], options, float(row["kv_gib"]), old="flags" in row))
    return startups


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def fit(startups: list[Startup]) -> dict[str, int]:
    """Least squares. Pipelines are left out, since they log a stage that is not their fullest."""
    rows, zero = [one for one in startups if one.options.get("pp", 1) == 1], dict.fromkeys(CONSTANTS, 0)
    excess = np.array([one.as_run(zero) for one in rows])
    per_mib = np.array([excess - [one.as_run(zero | {name: MIB}) for one in rows] for name in CONSTANTS])
    fitted = np.linalg.lstsq(per_mib.T, excess, rcond=None)[0]
    return {name: max(0, round(mib)) * MIB for name, mib in zip(CONSTANTS, fitted, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("own", type=Path)
    parser.add_argument("public", type=Path)
    parser.add_argument("--write", action="store_true", help="store the constants in the engines' files")
    arguments = parser.parse_args()
    startups = read_startups(arguments.own, arguments.public)
    constants = fit(startups)
    without = {
        name: fit([one for one in startups if one.model != name]) for name in {s.model for s in startups}
    }
    errors = {
        "fitted": [one.error_gib(vllm(**constants)) for one in startups],
        "left out": [one.error_gib(vllm(**without[one.model])) for one in startups],
        "left out, its release's rules": [one.as_run(without[one.model]) for one in startups],
    }
    print("predicted less logged cache space, in GiB:", "; ".join(errors))
    for one, *its in zip(startups, *errors.values(), strict=True):
        layout = f"TP {one.options.get('tp', 1)} PP {one.options.get('pp', 1)}"
        print(
            f"{one.model:18} {'0.19' if one.old else '0.24'} {layout}", *(f"{error:+6.2f}" for error in its)
        )
    for old, label in ((False, "own"), (True, "public")):
        for name, values in errors.items():
            sizes = [abs(error) for error, one in zip(values, startups, strict=True) if one.old == old]
            print(f"{len(sizes)} {label}, {name}: mean {np.mean(sizes):.2f}, most {max(sizes):.2f}")
    print(", ".join(f"{name} = {size // MIB} MiB" for name, size in constants.items()))
    for path in ENGINE_FOLDER.glob("*.toml") if arguments.write else ():
        document: Any = tomlkit.parse(path.read_text("utf-8"))
        for name in constants.keys() & document["memory"].keys():
            document["memory"][name] = f"{constants[name] // MIB} MiB"
        path.write_text(tomlkit.dumps(document), "utf-8")


if __name__ == "__main__":
    main()
