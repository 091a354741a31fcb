"""Refit the built-in profiles' constants, and write them back with the accuracy that they reach."""

import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import tomlkit

from tilecast.files import write_text
from tilecast.hw_profiles import Gpu, gpu_names, load_gpu
from tilecast.hw_profiles.architectures import ARCHITECTURES
from tilecast.hw_profiles.constants import HostCosts
from tilecast.hw_profiles.engine import ENGINE_FOLDER, ENGINES, builtin_engine
from tilecast.hw_profiles.families import FAMILY_FOLDER, fitted_on, leader_of
from tilecast.hw_profiles.load import GPU_FOLDER
from tilecast.validate.fit.solver import Case, Constant, Fit, Scored, fit, unfitted, with_values
from tilecast.validate.scores.accuracy import ranges

GPU_CONSTANTS = "gpu"  # stands for the GPUs' own constants in a list of families
# Microbenchmarks give these. Whole kernels could not tell them from their own families' constants.
NEVER_FITTED = ("hbm_latency_us", "l2_latency_us", "launch_us")
NOT_FROM_PUBLISHED = ("hbm_efficiency", "l2_efficiency")


def refit(
    cases: Sequence[Case], families: Collection[str] = (), progress: Callable[[str], None] = lambda _: None
) -> Fit:
    """Fit each architecture to our own runs first, then whatever they leave open to published ones.

    With `families`, all other constants stay as they are, and only cases that those families move are scored.
    """
    gpus = {name: load_gpu(name) for name in gpu_names()}
    values: dict[Constant, float] = {}
    scored: list[Scored] = []
    for architecture in ARCHITECTURES:
        constants = [
            constant
            for constant in _constants(architecture, gpus)
            if not families or (constant.family or GPU_CONSTANTS) in families
        ]
        its_cases = [case for case in cases if gpus[case.gpu].architecture == architecture]
        for own_runs in (True, False):
            stage = [case for case in its_cases if (case.evidence == "measured") == own_runs]
            if families:
                stage = _moved_by(families, stage, gpus)
            if not stage:
                continue
            progress(f"{architecture}: {len(stage):,} {'recorded' if own_runs else 'published'} timings")
            open_constants = [
                constant
                for constant in constants
                if constant not in values
                and (own_runs or constant.family or constant.name not in NOT_FROM_PUBLISHED)
            ]
            result = fit(stage, gpus, open_constants)
            gpus, values, scored = result.gpus, values | result.values, scored + result.scored
    return Fit(values, gpus, scored)


def save(result: Fit, families: Collection[str] = ()) -> None:
    """Write the constants, and the families' accuracy, into the package's own profiles."""
    for (gpus, family, name), value in result.values.items():
        architecture, rounded = load_gpu(gpus[0]).architecture, float(f"{value:.4g}")
        if family in ENGINES:
            with _editing(ENGINE_FOLDER / f"{family}.toml") as document:
                document["host"][name][architecture] = rounded
        else:
            path = FAMILY_FOLDER / f"{family}.toml" if family else GPU_FOLDER / f"{gpus[0]}.toml"
            with _editing(path) as document:
                document[architecture if family else "measured"][name] = rounded
    for (family, gpu, kind), accuracy in ranges(result.scored).items():
        if families and family not in families:
            continue
        with _editing(FAMILY_FOLDER / f"{family}.toml") as document:
            kinds = document.setdefault("accuracy", tomlkit.table(True)).setdefault(gpu, tomlkit.table())
            # Published timings never displace our own.
            if accuracy.evidence == "measured" or kinds.get(kind, {}).get("evidence") != "measured":
                kinds[kind] = tomlkit.inline_table()
                kinds[kind].update(accuracy.model_dump())


def _constants(architecture: str, gpus: Mapping[str, Gpu]) -> Iterator[Constant]:
    """What the architecture's files list. A constant's first GPU is its owner, or of its architecture."""
    members = [name for name, gpu in gpus.items() if gpu.architecture == architecture]
    for family, constants in gpus[members[0]].kernels.items():
        if leader_of(family) == family and fitted_on(family, architecture) == architecture:
            borrowers = [
                name
                for name, gpu in gpus.items()
                if name not in members and fitted_on(family, gpu.architecture) == architecture
            ]
            for name in constants.model_dump(exclude_unset=True):
                yield Constant((*members, *borrowers), family, name)

    for engine, cost in product(ENGINES, HostCosts.model_fields):
        if architecture in (costs := getattr(builtin_engine(engine).host, cost)):
            users = [name for name, gpu in gpus.items() if gpu.arch.nearest(costs) == architecture]
            yield Constant(tuple(dict.fromkeys([*members, *users])), engine, cost)

    files = {name: tomllib.loads((GPU_FOLDER / f"{name}.toml").read_text("utf-8")) for name in members}
    for owner, keys in files.items():
        for name in keys["measured"]:
            heirs = [
                gpu for gpu, its in files.items() if its.get("base") == owner and name not in its["measured"]
            ]
            if name not in NEVER_FITTED:
                yield Constant((owner, *heirs), "", name)


def _moved_by(families: Collection[str], cases: Sequence[Case], gpus: Mapping[str, Gpu]) -> list[Case]:
    if GPU_CONSTANTS in families:
        return list(cases)
    raised = {
        Constant(tuple(gpus), family, cost): 50
        for family in families
        for cost in (HostCosts.model_fields if family in ENGINES else ["setup_us"])
    }
    pairs = zip(unfitted(cases, gpus), unfitted(cases, with_values(gpus, raised)), strict=True)
    return [now.case for now, slower in pairs if now.held_out_us != slower.held_out_us]


@contextmanager
def _editing(path: Path) -> Iterator[Any]:
    document = tomlkit.parse(path.read_text("utf-8"))
    yield document
    write_text(path, tomlkit.dumps(document))
