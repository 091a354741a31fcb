"""The command that holds the model against a GPU: this machine's, or the recorded ones."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tilecast.cli.options import FORMATS
from tilecast.cli.render.terminal import note, progress
from tilecast.errors import InputError, require_choice
from tilecast.hw_profiles import Gpu, load_gpu

if TYPE_CHECKING:
    from tilecast.validate.datasets.saved import SavedRuns
    from tilecast.validate.measure.card import Card

Seed = Annotated[int, typer.Option(help="Picks the shapes; another seed times other ones.")]


def validate(
    sweep: Annotated[bool, typer.Option("--sweep", help="Test the model's first split and tile.")] = False,
    counters: Annotated[bool, typer.Option("--counters", help="Compare bytes with Nsight Compute.")] = False,
    claims: Annotated[bool, typer.Option("--claims", help="Put the papers' claims to the test.")] = False,
    power: Annotated[bool, typer.Option("--power", help="Compare watts with NVML's energy counter.")] = False,
    every_part: Annotated[
        bool, typer.Option("--all", help="Those four, and the checks and timings.")
    ] = False,
    gpu: Annotated[
        str | None,
        typer.Option(help="The profile that predicts: a name or a TOML file. Default: the card's."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A new folder for the run's tables.")
    ] = None,
    saved: Annotated[
        Path | None, typer.Option("--from", help="Score a run's folder again, and measure nothing.")
    ] = None,
    recorded: Annotated[
        bool, typer.Option("--recorded", help="Score the runs that ship with tilecast, even with a GPU.")
    ] = False,
    shapes: Annotated[
        Path | None, typer.Option(help="Time the rows of this attention or GEMM table, not a sample.")
    ] = None,
    seed: Seed = 0,
    format: Annotated[str, typer.Option(help="table, json or csv; with --claims also markdown.")] = "table",
) -> None:
    """Check and time kernels on this GPU, and score the predictions; with no GPU, score recorded runs."""
    from tilecast.cli.render.scorecards import show
    from tilecast.validate.datasets.saved import SavedRuns
    from tilecast.validate.measure.card import Card, NoGpuError

    extras = {"sweep": sweep, "counters": counters, "claims": claims, "power": power}
    asked = {"timings": not any(extras.values()), **extras}
    parts = [part for part, wanted in asked.items() if wanted or every_part]
    require_choice("format", format, (*FORMATS, "markdown") if parts == ["claims"] else FORMATS)
    if sum(map(bool, (output, saved, recorded))) > 1:
        raise InputError("give only one of `output`, `from` and `recorded`")
    if shapes and (saved or recorded or parts not in (["timings"], ["power"])):
        raise InputError("`shapes` are only timed; leave out the flags that ask for something else")
    if saved and not saved.is_dir():
        raise InputError(f"`from`: {saved} is not a folder; name one that `tilecast validate` wrote")
    profile = load_gpu(gpu) if gpu else None

    if saved:
        runs = SavedRuns([saved], profile)
    elif recorded:
        runs = SavedRuns.recorded(profile)
    else:
        try:
            card = Card()
        except NoGpuError as reason:
            if shapes:
                raise InputError(
                    f"`shapes` need a GPU, but {reason}; `tilecast predict` needs none"
                ) from None
            runs = SavedRuns.recorded(profile)
            note(f"No GPU to measure: {reason}. Scoring the recorded runs instead.")
        else:
            runs = _measure(card, parts, gpu, output, seed, shapes)
    if not show(runs, parts, format):
        raise typer.Exit(1)


def _measure(
    card: "Card", parts: Sequence[str], gpu: str | None, folder: Path | None, seed: int, shapes: Path | None
) -> "SavedRuns":
    from tilecast.validate.datasets.saved import SavedRuns
    from tilecast.validate.measure.logbook import Logbook
    from tilecast.validate.measure.run import Run
    from tilecast.validate.measure.table_trials import read_trials

    profile = load_gpu(gpu) if gpu else card.profile()
    if profile is None:
        raise InputError(
            f"{card.name} has no profile; write one with `tilecast calibrate`, and give it as `gpu`"
        )
    trials = read_trials(shapes, profile, card.rocm_impls) if shapes else []
    folder = folder or new_folder("validate")
    logbook = Logbook(folder, card, _named(card.profile() or profile, gpu))
    note(f"Measuring {logbook.versions}")
    with keeping_rows(folder):
        Run(logbook, profile, seed, progress, note, trials).measure(parts)
    note(f"Saved the run in {folder}")
    return SavedRuns([folder], profile)


def _named(measured: Gpu, given: str | None) -> str:
    """For the gpu column: a built-in name, or else the file's whole path, so that `predict` finds it."""
    from tilecast.validate.fit.draft import is_built_in

    return str(Path(given).resolve()) if given and not is_built_in(measured) else measured.name


def new_folder(command: str) -> Path:
    return Path(f"tilecast-{command}-{time.strftime('%Y%m%d-%H%M%S')}")


@contextmanager
def keeping_rows(folder: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        note(f"Interrupted. What was measured so far is in {folder}")
        raise
