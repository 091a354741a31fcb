"""The command that fits a profile to the user's own GPU, or to their timings of one."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilecast.cli.commands.validate import Seed, keeping_rows, new_folder
from tilecast.cli.options import FORMATS, fills_columns
from tilecast.cli.render.respond import write_records
from tilecast.cli.render.terminal import note, print_table, progress, say
from tilecast.errors import InputError, flag, require_choice, respelled
from tilecast.hw_profiles import Gpu, load_engine, load_gpu
from tilecast.readable import counted, digits, duration, metric, percent
from tilecast.tables.benchmarks import is_benchmark, read_benchmarks
from tilecast.tables.read import Row, read_rows

if TYPE_CHECKING:
    from tilecast.validate.fit.draft import Draft
    from tilecast.validate.measure.card import Card
    from tilecast.validate.measure.microbenchmarks import Probed

Errors = Sequence[tuple[str, float]]  # each timing's label and its error in per cent

LIBRARY_SHAPES = 16  # of the least common family
QUEUEING = (
    "Clients that start together queue for their first token, and a table's rows do not. "
    "Give the benchmark's own result file, whose load is replayed."
)
SET_UP = "Check that the GPU, the layout, the number formats and the engine are those that ran."
NEAR_PEAK = 0.99  # no GPU streams this share of its rated bandwidth


@fills_columns("seed")
def calibrate(
    flags: dict[str, Any],
    timings: Annotated[
        list[Path] | None,
        typer.Option("--from", help="A CSV of your timings, or a benchmark's JSON, to fit; needs no GPU."),
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(help="The profile to start from. Default: the card's, or the table's.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The profile to write. Default: GPU-calibrated.toml."),
    ] = None,
    seed: Seed = 1,
    format: Annotated[str, typer.Option(help="table, json or csv.")] = "table",
) -> None:
    """Measure this GPU, or read your timings, and write a profile that --gpu takes.

    From a server's benchmark, it writes a file that --engine takes. A flag fills in for a missing column.
    """
    from tilecast.validate.fit.calibration import calibration, request_ranges, timing_cases, unexplained
    from tilecast.validate.fit.draft import Draft
    from tilecast.validate.fit.solver import unfitted
    from tilecast.validate.scores.accuracy import ranges

    require_choice("format", format, FORMATS)
    if timings and any(map(is_benchmark, timings)):
        _calibrate_host(timings, gpu, output, flags | {"seed": seed}, format)
        return
    if flags and not timings:
        raise InputError(f"`{next(iter(flags))}` fills in for a column of your timings, so it needs `from`")
    if timings:
        rows, start = _rows_of_one_gpu(timings, gpu, flags)
    else:
        card = _card()
        start = gpu or card.nearest_profile().name
    draft = Draft(start)
    original, output = draft.gpu, _destination(output, draft.gpu.name)
    if timings:
        source = f"tilecast calibrate, from {', '.join(path.name for path in timings)}"
    else:
        rows, source = _measure(card, draft, output.parent, seed), f"tilecast calibrate, on {card.versions}"

    cases = timing_cases(rows, draft.gpu)
    note(f"Fitting {counted(len(cases), 'timing')}")
    result = calibration(cases, draft.gpu)
    draft.set_constants(result.values)
    draft.set_accuracy(ranges(result.scored) | request_ranges(result.scored))
    draft.save(output, source)
    before, after = (
        [(row.case.label, row.error_pct) for row in scored]
        for scored in (unfitted(cases, {original.name: original}), result.scored)
    )
    _show(before, after, format)
    for label, bias_pct in unexplained(result.scored).items():
        _note_unexplained(label, bias_pct, QUEUEING if label == "ttft_ms" and bias_pct < 0 else SET_UP)
    if draft.gpu.measured.hbm_efficiency > NEAR_PEAK:
        note(f"warning: these timings need all the bandwidth of {original.name}; is --gpu the right profile?")
    if result.values:
        note(f"Fitted {counted(len(result.values), 'constant')}.")
    else:
        note("No fit did better, so the constants are " + ("unchanged." if timings else "as measured."))
    note(f"Wrote the profile; use it with --gpu {output}")


def _calibrate_host(
    paths: Sequence[Path], gpu: str | None, output: Path | None, flags: dict[str, Any], format: str
) -> None:
    from tilecast.tables.replay import replay_of
    from tilecast.validate.fit.calibration import UNEXPLAINED_PCT
    from tilecast.validate.fit.hosts import fit_host, save_engine

    if not all(map(is_benchmark, paths)):
        raise InputError("benchmarks fit an engine and tables fit a GPU, so give `from` only one kind")
    benchmarks = [run for path in paths for run in read_benchmarks(path)]
    if not gpu:
        raise InputError("a benchmark does not say which GPU it ran on; give `gpu`")
    replays = [replay_of(run, flags) for run in benchmarks]
    engine, *others = {load_engine(replay.given["engine"]) for replay in replays}
    if others or not engine:
        raise InputError("host costs are one engine's; name it with `engine`")
    output, profile = _destination(output, engine.name), load_gpu(gpu)
    for text in dict.fromkeys(text for replay in replays for text in replay.notes):
        note(respelled(text, flag))
    note(f"Fitting {engine.title}'s host costs to {counted(len(replays), 'run')}")
    result = fit_host(replays, profile, engine, lambda rounds: progress(rounds, "fitting"))
    save_engine(engine, result.costs, output, "fitted by tilecast calibrate")
    before, after = (
        [(key, 100 * (ratio - 1)) for ratios in runs for key, ratio in ratios.items()]
        for runs in (result.before, result.after)
    )
    _show(before, after, format, "runs left out of the fit" if result.held_out else "the run that was fitted")
    for label in dict.fromkeys(label for label, _ in after if "_p" not in label.replace("_per", "")):
        errors = [error_pct for its, error_pct in after if its == label]
        if median(map(abs, errors)) > UNEXPLAINED_PCT:
            _note_unexplained(label, fmean(errors), SET_UP)
    for name, value in result.costs.items():
        note(f"  {name}: {digits(engine.host_us(profile, name))} before, {digits(value)} now")
    if not result.costs:
        note("No fit did better, so the costs are unchanged.")
    note(f"Wrote the engine file; use it with --engine {shlex.quote(str(output))}")


def _note_unexplained(label: str, bias_pct: float, cause: str) -> None:
    note(f"warning: the fit cannot explain {label}, whose mean error is still {bias_pct:+.0f}%. {cause}")


def _destination(output: Path | None, start: str) -> Path:
    """Checked now, so that minutes of work do not end with nowhere to go."""
    if output is None:
        output = Path(f"{Path(start).name.removesuffix('.toml')}-calibrated.toml")
        if output.exists():
            raise InputError(f"{output} exists; give it as `output` to replace it, or name another file")
    if output.suffix.lower() != ".toml" or output.is_dir():
        raise InputError(f"`output` must be a file whose name ends in .toml, not {output}")
    if not output.parent.is_dir():
        raise InputError(f"`output`: there is no folder {output.parent}")
    return output


def _rows_of_one_gpu(paths: Sequence[Path], gpu: str | None, flags: dict[str, Any]) -> tuple[list[Row], str]:
    """The rows to fit, and the profile to start from."""
    rows = [row for path in paths for row in read_rows(path, note, flags)]
    if changed := next((row for row in rows if row.gpu and row.gpu.overrides), None):
        raise InputError(f"line {changed.line} sets a figure; put it in a TOML file, and give that as `gpu`")
    named = {row.gpu.name: row.gpu.file or row.gpu.name for row in rows if row.gpu}
    if len(named) > 1:
        name = load_gpu(gpu).name if gpu else None
        if name not in named:
            raise InputError(f"the timings are of several GPUs; pick one with `gpu`: {', '.join(named)}")
        rows = [row for row in rows if not row.gpu or row.gpu.name == name]
    if not (start := gpu or next(iter(named.values()), None)):
        raise InputError("the timings name no GPU; give the nearest one as `gpu`")
    return rows, start


def _card() -> "Card":
    from tilecast.validate.measure.card import Card, NoGpuError

    try:
        return Card()
    except NoGpuError as reason:
        raise InputError(f"no GPU to measure: {reason}; to fit timings that you have, give `from`") from None


def _measure(card: "Card", draft: "Draft", parent: Path, seed: int) -> list[Row]:
    """Lay the card's properties and microbenchmarks over the draft, and time the library kernels."""
    from tilecast.validate.datasets.saved import SavedRuns
    from tilecast.validate.fit.solver import Constant
    from tilecast.validate.measure.logbook import Logbook
    from tilecast.validate.measure.product_trials import product_trials
    from tilecast.validate.measure.serving.shapes import serving_trials
    from tilecast.validate.measure.shapes import library_trials, long_trials

    if draft.gpu.architecture != card.architecture:
        raise InputError(f"{card.name} is {card.architecture}, and {draft.gpu.name} is not; change `gpu`")
    logbook = Logbook(parent / new_folder("calibrate"), card, gpu=None)
    note(f"Measuring {logbook.versions}, starting from {draft.gpu.name}")
    for name, figure in draft.set_rated(card.name, card.rated_figures()).items():
        note(f"  the card reports {name} = {figure}")
    with keeping_rows(logbook.folder):
        trials = [
            *library_trials(draft.gpu, seed, LIBRARY_SHAPES),
            *serving_trials(draft.gpu, seed, LIBRARY_SHAPES // 2),
            *product_trials(draft.gpu, seed, LIBRARY_SHAPES // 2),
            *long_trials(draft.gpu),
        ]
        logbook.time(progress(logbook.installed(trials, note), "timing"))
        if card.has_kernels:  # last, since they leave the GPU hot
            probed = card.probe(draft.gpu)
            _note_probes(probed, draft.gpu)
            draft.set_constants({Constant((), "", k): v for k, v in probed.constants(draft.gpu).items()})
        else:
            note(f"The microbenchmarks need {card.kernels_need}, so only the timings are fitted.")
    note(f"Saved the timings in {logbook.folder}; {len(logbook.skipped)} could not run")
    return SavedRuns([logbook.folder]).rows("attention", "mla", "gemm", "experts")


def _note_probes(probed: "Probed", gpu: Gpu) -> None:
    for title, rate, rated, unit in (
        ("HBM", probed.hbm_bandwidth, gpu.hbm_bandwidth, "B/s"),
        ("L2", probed.l2_bandwidth, gpu.l2_bandwidth, "B/s"),
        ("shared memory", probed.sram_bandwidth, gpu.sram_bandwidth, "B/s"),
        ("tensor cores in a burst", probed.tensor_rate, gpu.tensor_rate, "FLOP/s"),
        ("tensor cores sustained", probed.sustained_rate, gpu.tensor_rate, "FLOP/s"),
    ):
        note(f"  {title}: {metric(rate, unit)}, {percent(rate / rated)} of rated")
    note(f"  latency: HBM {duration(probed.hbm_latency_us)}, L2 {duration(probed.l2_latency_us)}")
    note(f"  a launch: {duration(probed.launch_us)}")


def _show(before: Errors, after: Errors, format: str, scored: str = "rows left out of the fit") -> None:
    lines = []
    for label in [*sorted({label for label, _ in before}), "all"]:
        old, new = ([abs(error) for its, error in rows if label in (its, "all")] for rows in (before, after))
        lines.append((label, len(old), fmean(old), fmean(new)))
    if format != "table":
        keys = ("label", "rows", "error_before_pct", "error_after_pct")
        write_records((dict(zip(keys, line, strict=True)) for line in lines), format)
        return
    *_, before_pct, after_pct = lines[-1]
    say(f"Error on {scored}: {before_pct:.1f}% before, {after_pct:.1f}% after.", style="bold")
    cells = [(label, f"{rows:,}", f"{old:.1f}", f"{new:.1f}") for label, rows, old, new in lines]
    print_table(("timings", "rows", "before %", "after %"), cells)
