"""The command that refits the built-in constants."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tilecast.cli.render.terminal import note, print_table
from tilecast.errors import InputError, require_choice
from tilecast.files import replacing
from tilecast.hw_profiles import load_gpu
from tilecast.hw_profiles.engine import ENGINES
from tilecast.hw_profiles.migration import HOST_FAMILIES
from tilecast.tables.write import write_csv

if TYPE_CHECKING:
    from tilecast.validate.fit.solver import Scored


def refit(
    published: Annotated[
        Path | None, typer.Option(help="A folder of other people's timings to fit too.")
    ] = None,
    family: Annotated[
        str, typer.Option(help="Only these kernel families or engines; 'gpu' is the GPUs' own constants.")
    ] = "",
    gpu: Annotated[str, typer.Option(help="Only the timings of these GPUs.")] = "",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the errors, and change no profile.")
    ] = False,
    residuals: Annotated[
        Path | None, typer.Option(help="Write each timing's held-out error to this CSV.")
    ] = None,
    page: Annotated[
        Path | None, typer.Option(help="Rewrite the tables of docs/accuracy.md, given its path.")
    ] = None,
) -> None:
    """Refit the built-in constants to the recorded runs, in this copy of the package."""
    from tilecast.validate.datasets.cases import recorded_cases
    from tilecast.validate.datasets.published import published_cases
    from tilecast.validate.datasets.replays import replay_cases
    from tilecast.validate.fit import refit as refitting
    from tilecast.validate.scores import winners
    from tilecast.validate.scores.accuracy import scores
    from tilecast.validate.scores.accuracy_page import amend, rewrite

    names = [name.strip() for name in family.split(",") if name.strip()]
    families = [
        now for name in names for now in (HOST_FAMILIES[name][1] if name in HOST_FAMILIES else [name])
    ]
    for name in families:
        require_choice("family", name, [refitting.GPU_CONSTANTS, *ENGINES, *load_gpu("h100").kernels])
    gpus = {load_gpu(name).name for name in gpu.split(",") if name.strip()}
    cases = recorded_cases() + (published_cases(published) if published else [])
    cases += replay_cases() if not families or "vllm" in families else ()
    result = refitting.refit([case for case in cases if not gpus or case.gpu in gpus], families, note)
    if not result.scored:
        raise InputError("no timing depends on those constants; give `published`, or drop `family` or `gpu`")

    lines = [
        (line.gpu, line.label, f"{line.rows:,}", f"{line.error_pct:.1f}", f"{line.bias_pct:+.1f}")
        for line in scores(result.scored)
    ]
    print_table(("gpu", "timings", "rows", "error %", "bias %"), lines)
    if residuals:
        _write_residuals(result.scored, residuals)
    # A few families' timings say nothing new of how whole GPUs rank.
    runs = winners.published_runs(published, result.gpus) if published and not (families or gpus) else ()
    pairs = list(winners.pairs_of(runs))
    if not dry_run:
        refitting.save(result, families)
        if pairs:
            winners.save_spreads(winners.fit_spreads(pairs))
    if page and (families or gpus):
        amend(page, result.scored)
    elif page:
        rewrite(page, result.scored, winners.section(pairs))
    note(f"Errors are of rows left out of the fit. {len(result.values)} constants {'not ' * dry_run}saved.")


def _write_residuals(scored: list["Scored"], path: Path) -> None:
    keys = ("gpu", "label", "fold", "measured_us", "held_out_us", "error_pct", "workload")
    rows = (
        (case.gpu, case.label, case.fold, case.measured_us, row.held_out_us, row.error_pct, str(workload))
        for row in scored
        for case, workload in [(row.case, getattr(row.result, "workload", ""))]
    )
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        write_csv((dict(zip(keys, row, strict=True)) for row in rows), keys, file)
