"""`gpus` and `models`: what is built in, with sources."""

from collections.abc import Sequence
from typing import Annotated

import typer

from tilecast.cli.options import FormatOption, GpuOption, SetOption, View, parse_sweep
from tilecast.cli.render.columns import print_records
from tilecast.cli.render.respond import write_records
from tilecast.cli.render.summary import print_facts
from tilecast.cli.render.terminal import Styled, print_table, say, say_footnote
from tilecast.explain.results import Record
from tilecast.explain.verdicts import borrowings
from tilecast.hw_profiles import Gpu, gpu_names
from tilecast.hw_profiles.figures import figures
from tilecast.model.evidence import WEAKEST_FIRST
from tilecast.model.inputs.ranges import items_of
from tilecast.model.llm import Model, load_model, model_names
from tilecast.readable import digits, metric, size

SIDE_BY_SIDE = 4


def gpus(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[GPU]...", help="Show every figure of these.", show_default=False),
    ] = None,
    gpu: GpuOption = None,
    set: SetOption = None,
    format: FormatOption = "table",
) -> None:
    """List the built-in GPUs, or show every figure of some, with its source.

    tilecast gpus h100 mi300x
    """
    asked = [*(names or ()), *(gpu or ())]
    chosen = parse_sweep({"gpu": asked or list(gpu_names()), "set": set}).gpus
    if (format := View(format).format) != "table":
        write_records(map(_gpu_record, chosen), format)
    elif asked and len(chosen) <= SIDE_BY_SIDE:
        _print_figures(chosen)
    else:
        _print_gpus(chosen)


def models(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...", help="Only these, which may be configs or ids.", show_default=False
        ),
    ] = None,
    format: FormatOption = "table",
) -> None:
    """List the built-in models, or show what tilecast makes of a config.json."""
    asked = [name for text in names or () for name in items_of(text)]
    records = [_model_record(load_model(name)) for name in asked or model_names()]
    if (format := View(format).format) != "table":
        write_records(records, format)
        return
    optional = ["layers", "hidden", "max_context", "source"]
    keys = ["model", "parameters", "active_parameters", "architecture", *optional]
    if "source" not in print_records(records, keys, optional):
        say_footnote("Each preset's dimensions are those of its config.json; --format csv adds the sources.")


def _model_record(model: Model) -> Record:
    figures = "parameters active_parameters layers hidden vocab max_context weight_dtype source"
    about = {"model": model.name, "name": model.name, "architecture": model.summary}
    return about | {key: getattr(model, key) or None for key in figures.split()}


def _gpu_record(gpu: Gpu) -> Record:
    about = {"gpu": gpu.name, "name": gpu.name, "title": gpu.title, "architecture": gpu.architecture}
    record: Record = about | {figure.name: figure.value for figure in figures(gpu)}
    record |= {"link_topology": gpu.link_topology, "evidence": _evidence(gpu)}
    lender, source = gpu.borrowed_from or None, gpu.sources.get("rated")
    return record | {"borrowed_from": lender, "source": source, "sources": gpu.sources}


def _evidence(gpu: Gpu) -> str:
    """The strongest that any kernel family has on this GPU."""
    checks = [accuracy.evidence for kinds in gpu.accuracy.values() for accuracy in kinds.values()]
    return max(checks, key=WEAKEST_FIRST.index, default="extrapolated")


def _print_gpus(chosen: Sequence[Gpu]) -> None:
    rows = [
        [
            Styled(gpu.name, "bold"),
            gpu.architecture,
            f"{gpu.sms:,}",
            f"{digits(gpu.tensor_rate / 1e12)} TFLOP/s",
            size(gpu.hbm_capacity),
            metric(gpu.hbm_bandwidth, "B/s"),
            size(gpu.l2_capacity),
            _evidence(gpu),
        ]
        for gpu in chosen
    ]
    print_table(["gpu", "arch", "SMs", "16-bit peak", "memory", "bandwidth", "L2", "evidence"], rows)
    say_footnote(
        "a100 and h100 are short for a100-sxm-80gb and h100-sxm. `tilecast gpus NAME` shows the figures that "
        "--set can change, and their sources."
    )


def _print_figures(chosen: Sequence[Gpu]) -> None:
    """One GPU has room for what each figure means; several stand side by side."""
    rows: list[list[str]] = []
    origin = ""
    for same in zip(*map(figures, chosen), strict=True):
        figure = same[0]
        heading, origin = figure.origin * (figure.origin != origin), figure.origin
        meaning = [Styled(figure.meaning, "dim")] * (len(chosen) == 1)
        rows += [[Styled(heading, "bold"), *[""] * len([*same, *meaning])]] if heading else []
        rows.append([f"  {figure.name}", *(one.text for one in same), *meaning])
    print_table(["", *(gpu.name for gpu in chosen), *[""] * (len(chosen) == 1)], rows)
    for gpu in chosen:
        say()
        say(Styled(gpu.title or gpu.name, "bold"), f" ({gpu.architecture}; links: {gpu.link_topology})")
        print_facts(gpu.sources, set=", ".join(gpu.overrides), evidence=_evidence(gpu))
    for line in borrowings(chosen):
        say(line, style="dim")
