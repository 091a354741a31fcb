"""Refit the built-in profiles' constants, and write them back with the accuracy that they reach."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomlkit

from tilecast.files import write_text
from tilecast.grouping import grouped
from tilecast.hw_profiles import gpu_names, load_gpu
from tilecast.hw_profiles.engine import ENGINE_FOLDER, ENGINES
from tilecast.hw_profiles.families import EXTRAPOLATED_FILE, FAMILY_FOLDER
from tilecast.hw_profiles.load import GPU_FOLDER
from tilecast.validate.fit.constants import builtin_constants
from tilecast.validate.fit.descent import moved_by
from tilecast.validate.fit.extrapolation import extrapolated_ranges
from tilecast.validate.fit.solver import Case, Constant, Fit, Scored, fit, unfitted
from tilecast.validate.scores.accuracy import ranges

GPU_CONSTANTS = "gpu"  # stands for the GPUs' own constants in a list of families
NOT_FROM_PUBLISHED = ("hbm_efficiency", "l2_efficiency")
STAGES = {  # by the cases' scope, and whether the runs are ours
    ("call", True): "recorded",
    ("call", False): "published",
    ("replay", True): "replayed",
    ("request", False): "served",
}


def refit(
    cases: Sequence[Case],
    families: Collection[str] = (),
    progress: Callable[[str], None] = lambda _: None,
    folded: bool = True,
) -> Fit:
    """Fit our kernels' runs, and then what they leave open to published ones, each from its priors.

    Requests come last, once the kernels' times are settled, and again ours come first.
    With `families`, all other constants stay as they are, and only cases that those families move are scored.
    """
    gpus = {name: load_gpu(name) for name in gpu_names()}
    constants = [one for one in builtin_constants(gpus) if not families or _owner(one) in families]
    values: dict[Constant, float] = {}
    scored: list[Scored] = []
    for (scope, own_runs), title in STAGES.items():
        stage = [case for case in cases if (case.scope, case.evidence == "measured") == (scope, own_runs)]
        if families and scope != "replay":  # a run's figures are scored together
            stage = list(moved_by(constants, unfitted(stage, gpus), gpus))
        if not stage:
            continue
        progress(f"Fitting {len(stage):,} {title} timings")
        priors = {
            constant: constant.prior
            for constant in constants
            if constant not in values
            and (scope == "call" or constant.family in ENGINES)
            and (own_runs or constant.family or constant.name not in NOT_FROM_PUBLISHED)
        }
        result = fit(stage, gpus, priors, folded)
        gpus, values, scored = result.gpus, values | result.values, scored + result.scored
    return Fit(values, gpus, scored)


def save(result: Fit, families: Collection[str] = ()) -> None:
    """Write the constants, and the families' accuracy, into the package's own profiles."""
    for (gpus, family, name, section, _), value in result.values.items():
        rounded = float(f"{value:.4g}")
        if family in ENGINES:
            with _editing(ENGINE_FOLDER / f"{family}.toml") as document:
                document["host"][name][section] = rounded
        else:
            path = FAMILY_FOLDER / f"{family}.toml" if family else GPU_FOLDER / f"{gpus[0]}.toml"
            with _editing(path) as document:
                document[section or "measured"][name] = rounded
    _save_accuracy(result, families)
    with _editing(EXTRAPOLATED_FILE) as document:
        for unseen, (low, high) in () if families else extrapolated_ranges(result).items():
            document[unseen].update(low=low, high=high)


def _save_accuracy(result: Fit, families: Collection[str]) -> None:
    """What a file said of a GPU and a kind of evidence goes, once there are new timings of those."""
    renewed = {(row.case.gpu, row.case.evidence) for row in result.scored}
    found = grouped(sorted(ranges(result.scored).items()), lambda item: item[0][0])
    for path in sorted(FAMILY_FOLDER.glob("*.toml")):
        if families and path.stem not in families:
            continue
        with _editing(path) as document:
            before = document.pop("accuracy").unwrap() if "accuracy" in document else {}
            entries = {
                (gpu, kind): entry
                for gpu, kinds in before.items()
                for kind, entry in kinds.items()
                if (gpu, entry["evidence"]) not in renewed
            }
            for (_, gpu, kind), accuracy in found.get(path.stem, ()):
                if accuracy.evidence == "measured" or (gpu, kind) not in entries:  # ours are never displaced
                    entries[gpu, kind] = accuracy.model_dump(mode="json", exclude_defaults=True)
            for (gpu, kind), entry in sorted(entries.items()):
                kinds = document.setdefault("accuracy", tomlkit.table(True)).setdefault(gpu, tomlkit.table())
                kinds[kind] = tomlkit.inline_table()
                kinds[kind].update(entry)


def _owner(constant: Constant) -> str:
    return constant.family or GPU_CONSTANTS


@contextmanager
def _editing(path: Path) -> Iterator[Any]:
    document = tomlkit.parse(path.read_text("utf-8"))
    yield document
    write_text(path, tomlkit.dumps(document))
