"""`roofline`: attention kernels, a model step's operations or a profile, under each GPU's ceilings."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tilecast.cli.options import OutputOption, TitleOption, output_option, sweeps
from tilecast.cli.render.captions import axes_among, conditions, subject
from tilecast.cli.render.columns import label
from tilecast.cli.render.respond import print_warnings
from tilecast.cli.render.terminal import note, progress
from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu, load_gpu
from tilecast.hw_profiles.figures import DIMENSIONS
from tilecast.model.inputs import INPUTS
from tilecast.model.llm import Step
from tilecast.readable import counted, printable
from tilecast.tables.answers import Answer, answer
from tilecast.tables.kinds import ATTENTION, STEP, Kind
from tilecast.tables.read import Row, read_rows
from tilecast.tables.sweeps import DEFAULT_GPU, Point, Sweep

if TYPE_CHECKING:
    from tilecast.plots import Mark
    from tilecast.plots.rooflines.trails import Part

MAX_POINTS = 5000
# With no flag for it, the shape is this one. With no flags at all, it is also a prefill of batch 4.
SHAPE: dict[str, object] = {"q_heads": 32, "head_dim": 128, "kv_len": 4096}
EXAMPLE = {"phase": "prefill", "batch": 4}
# With no flag that picks a kernel, each of these that runs on the GPU is drawn.
VARIANTS = {
    "nvidia": ("unfused", "fa1", "fa2", "fa3"),
    "amd": ("unfused", "triton", "ck", "aiter"),
}

Measured = Annotated[Path | None, output_option(metavar="FILE", help="Add a CSV's rows that have a time_us.")]
Profile = Annotated[
    Path | None,
    output_option("--from", metavar="FILE", help="Add a torch.profiler trace or Nsight Compute's CSV."),
]
Levels = Annotated[
    str | None,
    output_option(metavar="LEVEL,...", help="The levels of memory to draw: hbm, llc, l2, sram or all."),
]


@sweeps(dict.fromkeys(name for name in INPUTS if name in STEP.defaults | ATTENTION.defaults), gpu=None)
def roofline(
    sweep: Sweep,
    output: OutputOption,
    measured: Measured = None,
    profile: Profile = None,
    levels: Levels = None,
    title: TitleOption = None,
) -> None:
    """Draw a roofline: attention's variants, each operation of a MODEL's step, or a profile.

    It takes the flags of `attention`, or with a MODEL those of `decode` and --phase prefill.
    A list of numbers becomes a trail. Without --gpu, the GPU is that of the measurements, or h100.

    tilecast roofline llama-3.1-8b --gpu a100,h100,mi300x --batch 32 -o roofline.png
    """
    from tilecast import plots
    from tilecast.cli.render import profiles
    from tilecast.plots.rooflines import trails

    plots.check_format(output)
    kind = STEP if "model" in sweep.axes else ATTENTION
    asked = [name for name in sweep.axes if name in INPUTS]
    _check_flags(kind, asked)
    if len(sweep) > MAX_POINTS:
        raise InputError(f"a roofline holds up to {MAX_POINTS:,} points, not {len(sweep):,}; shorten a list")
    rows = [row for row in read_rows(measured, note) if "time_us" in row.measured] if measured else []
    parts: list[Part] = []
    if profile:
        if "gpu" in sweep.axes and len(sweep.gpus) > 1:
            raise InputError("a profile is drawn on one GPU; tilecast diagnose --on predicts it on others")
        parts, source = profiles.parts_of(profile, sweep.gpus[0] if "gpu" in sweep.axes else None)
    if "gpu" not in sweep.axes:
        gpus = dict.fromkeys([*(part.gpu for part in parts[:1]), *(row.gpu for row in rows if row.gpu)])
        sweep = Sweep({"gpu": list(gpus) or [load_gpu(DEFAULT_GPU)], **sweep.axes})
    if parts and parts[0].gpu not in sweep.gpus:
        raise InputError(
            "`set` would move the roofs away from the profile's GPU; give `gpu` too if you mean to"
        )
    marks = _measured(measured, rows, sweep.gpus) if measured else []
    print_warnings(_above_roofs([*map(trails.whole, marks), *parts]))
    heading, subtitle = "Measurements on the roofline", measured.name if measured else ""
    if asked or not (measured or profile):
        sweep = _with_a_shape(sweep, asked) if kind is ATTENTION else sweep
        answers = list(_answers(kind, sweep))
        marks = [*_predicted(kind, answers, sweep), *marks]
        heading = f"{subject(answers, 'Attention')} on the roofline"
        subtitle = conditions(answers, besides=("gpu", "model", "phase", *DIMENSIONS))
        if kind is STEP and len(answers) == len(sweep.gpus):
            subtitle += "\nEach operation that does arithmetic, with its share of the step's time"
    if profile:
        subtitle = f"{subtitle}\n{printable(profile.name)}: {source}".lstrip()
    figure = plots.roofline(
        [*marks, *parts], gpus=sweep.gpus, title=title or heading, subtitle=subtitle, levels=levels or ()
    )
    plots.save(figure, output)
    note(f"wrote {output}")


def _above_roofs(measured: Sequence["Part"]) -> Iterator[str]:
    if above := sorted((part for part in measured if part.excess), key=lambda part: -part.time_us):
        others = f" (and {counted(len(above) - 1, 'other point')} above a roof)" * (len(above) > 1)
        yield (
            f"{above[0].name[:80]} was measured at {above[0].excess}{others}; check the GPU, the shape "
            "and the time's unit, and whether a cache served more of the bytes"
        )


def _check_flags(kind: Kind, asked: Sequence[str]) -> None:
    if stray := next((name for name in asked if name not in kind.defaults), None):
        way_out = "one attention call, so it cannot go with" if kind is STEP else "a whole model; give"
        raise InputError(f"`{stray}` is for {way_out} a `model`")


def _with_a_shape(sweep: Sweep, asked: Sequence[str]) -> Sweep:
    axes = dict(sweep.axes)
    shaped = any(INPUTS[name].section == "Shape" for name in asked)
    for name, value in (SHAPE if shaped else EXAMPLE | SHAPE).items():
        if name != "kv_len" or not axes.keys() & {"q_len", "kv_lens"}:
            axes.setdefault(name, [value])
    return Sweep(axes)


def _answers(kind: Kind, sweep: Sweep) -> Iterator[Answer]:
    """Those that can launch, each with the name of its variant if the kernel was left open."""
    chosen = any(
        INPUTS[name].section == "Kernel" and name != "cache" for name in sweep.axes if name in INPUTS
    )
    refusals = []
    for point in progress(sweep):
        variants = [] if chosen or kind is STEP else list(_variants(point))
        for one in variants or [answer(kind, point)]:
            if one.record["time_us"] is None:
                refusals.append(one.record["reason"])
            else:
                yield one
    if len(refusals) == len(sweep):
        raise InputError(f"this cannot launch, so there is nothing to draw: {refusals[0]}")
    if refusals:
        note(f"left out {counted(len(refusals), 'tile')} that cannot launch")


def _variants(point: Point) -> Iterator[Answer]:
    usual = answer(ATTENTION, point)
    for impl in dict.fromkeys([*VARIANTS[point.gpu.arch.vendor], usual.record["impl"]]):
        with suppress(InputError):
            variant = answer(ATTENTION, Point(point.gpu, point.arguments | {"impl": impl}))
            if variant.record["time_us"] is not None:
                yield variant


def _predicted(kind: Kind, answers: Sequence[Answer], sweep: Sweep) -> Iterator["Mark"]:
    """The longest list of numbers makes the trails, and whatever else varies makes the series."""
    from tilecast.plots import Mark

    varying = [name for name in sweep.varying if name in INPUTS]
    trail = axes_among(varying, answers)[:1]
    series = [name for name in dict.fromkeys(["impl"] * (kind is ATTENTION) + varying) if name not in trail]
    for point, record, *_ in sorted(answers, key=lambda one: [one.record[name] for name in trail]):
        yield Mark(kind.ask(point), label(record, series), label(record, trail))


def _measured(path: Path, rows: Sequence[Row], gpus: Sequence[Gpu]) -> list["Mark"]:
    """The rows of those GPUs. A row that names none was measured on the first."""
    from tilecast.plots import Mark

    marks = []
    for row in rows:
        if (gpu := row.gpu or gpus[0]) in gpus:
            try:
                result = row.predict(gpu)
            except InputError as error:
                raise InputError(f"{path}, line {row.line}: {error.spelled(str)}") from None
            series = result.deployment.model.name if isinstance(result, Step) else result.impl
            marks.append(Mark(result, series, measured_us=row.measured["time_us"]))
    if not any(mark.result.flops for mark in marks):
        where = ", ".join(gpu.label for gpu in gpus)
        raise InputError(f"{path} has no row of arithmetic with a time_us on {where}; check it and `gpu`")
    return marks
