"""`report`: a comparison as a page to share."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import typer

from tilecast import serving
from tilecast.cli.commands.compare import GPUS, comparison_of
from tilecast.cli.options import sweeps
from tilecast.cli.render.captions import OutputOption, TitleOption
from tilecast.cli.render.respond import print_warnings
from tilecast.cli.render.terminal import note, say
from tilecast.errors import InputError, flag
from tilecast.tables.inputs import INPUTS
from tilecast.tables.kinds import defaults_of
from tilecast.tables.sweep import Sweep

# A list of these narrows the search; any other list would be several reports.
SEARCHED = ("batch", "tp", "pp", "ep")


@sweeps(defaults_of(serving.compare), gpu=GPUS)
def report(ctx: typer.Context, sweep: Sweep, output: OutputOption, title: TitleOption = None) -> None:
    """Write `compare`'s answer as a report: one HTML page that needs no network, or Markdown.

    tilecast report llama-3.1-70b --max-tpot-ms 40 --price a100=1.5,h100=3,mi300x=2.5 -o report.html
    """
    from tilecast.plots.report import check_report, write_report

    gpus = sweep.gpus
    check_report(output, len(gpus))
    if several := next((name for name in sweep.varying if name in INPUTS and name not in SEARCHED), None):
        raise InputError(
            f"a report answers one question; give `{several}` one value, or use `tilecast compare`"
        )
    lists = {name: sweep.axes[name] for name in sweep.varying if name in SEARCHED}
    comparison = comparison_of(gpus, next(sweep.across_gpus()) | lists)
    write_report(comparison, output, title=title or "", command=shlex.join(_words(ctx.params)))
    say(comparison.verdict, style="bold")
    print_warnings(comparison.warnings)
    note(f"wrote {output}")


def _words(flags: Mapping[str, Any]) -> Iterator[str]:
    """The command line again, from its flags as they were typed."""
    yield from ("tilecast", "report", flags["model"])
    for name, given in flags.items():
        if given is True:
            yield flag(name)
        elif given and name not in ("model", "output"):
            for text in given if isinstance(given, list | tuple) else [given]:
                yield from (flag(name), text)
    yield from ("-o", str(flags["output"]))
