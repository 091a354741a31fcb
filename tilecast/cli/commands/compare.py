"""`compare` and `report`: each GPU's best set-up, ranked, at the terminal or as a page to share."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import typer

from tilecast import serving
from tilecast.cli.options import OutputOption, TitleOption, View, sweeps
from tilecast.cli.render import comparisons
from tilecast.cli.render.columns import label
from tilecast.cli.render.respond import print_warnings, write_records
from tilecast.cli.render.terminal import note, progress, say
from tilecast.errors import InputError, flag
from tilecast.explain.results import Record
from tilecast.model.inputs import INPUTS
from tilecast.model.inputs.keywords import defaults_of
from tilecast.serving.calls import COMPARED_GPUS, SEARCHED
from tilecast.tables.answers import records_of
from tilecast.tables.ranking import ranked
from tilecast.tables.sweeps import Sweep

MAX_COMPARISONS = 1000  # each searches hundreds of set-ups
MAX_VERDICTS = 12
DEFAULTS = defaults_of(serving.compare) | dict.fromkeys(
    [*SEARCHED, "replicas", "prefill_replicas", "prefill_tp"], "searched"
)


@sweeps(DEFAULTS, gpu=COMPARED_GPUS, without=("keep_going", "plot"))
def compare(sweep: Sweep, view: View) -> None:
    """Find the best set-up on each GPU, and rank the GPUs by throughput or cost.

    It searches the batch and the parallel layout unless they are given, for steady serving with vLLM.
    With --rate or --trace, it sizes a fleet for that traffic, and the targets hold at --percentile.

    tilecast compare llama-3.1-70b --max-tpot-ms 40 --price a100=1.5,h100=3,mi300x=2.5
    """
    if len(sweep) > MAX_COMPARISONS:
        raise InputError(f"that is over the limit of {MAX_COMPARISONS:,} searches; shorten a list")
    questions, gpus = list(sweep.across_gpus()), sweep.gpus
    if view.output and len(questions) > 1:
        raise InputError("-o draws one comparison; give one value of everything but `gpu` and `set`")
    swept = [name for name in sweep.varying if name in INPUTS]
    records: list[Record] = []
    shown: dict[str, serving.Comparison] = {}  # by label, if they are few
    warnings: dict[str, None] = {}
    for arguments in progress(questions, "comparing"):
        comparison = serving.compare(gpu=gpus, **arguments)
        records += records_of(comparison, view.format == "json")
        warnings |= dict.fromkeys(comparison.warnings)
        if len(questions) <= MAX_VERDICTS:
            shown[label(records[-1], swept)] = comparison
    blank = {key: None for record in records for key in record}  # a list may ask with traffic and without
    records = [blank | record for record in records]
    if view.ranks:
        records = ranked(records, view.sort or "rank", view.top, lambda record: record)
    if view.output:
        from tilecast import plots
        from tilecast.plots.load_curves import latency_against_load

        sized = any(choice.fleet for choice in comparison.choices)
        plots.save((latency_against_load if sized else plots.latency_throughput)(comparison), view.output)
    if view.format == "table":
        comparisons.show(records, shown, swept, view.explain)
    else:
        write_records(records, view.format)
    print_warnings(warnings)


@sweeps(DEFAULTS, gpu=COMPARED_GPUS)
def report(ctx: typer.Context, sweep: Sweep, output: OutputOption, title: TitleOption = None) -> None:
    """Write `compare`'s answer as a report: one HTML page that needs no network, or Markdown.

    tilecast report llama-3.1-70b --max-tpot-ms 40 --price a100=1.5,h100=3,mi300x=2.5 -o report.html
    """
    from tilecast.plots.report import check_report, write_report

    gpus = sweep.gpus
    check_report(output, len(gpus))
    # A list of what is searched narrows the search; any other list would be several reports.
    if several := next((name for name in sweep.varying if name in INPUTS and name not in SEARCHED), None):
        raise InputError(
            f"a report answers one question; give `{several}` one value, or use `tilecast compare`"
        )
    lists: dict[str, Any] = {name: sweep.axes[name] for name in sweep.varying if name in SEARCHED}
    comparison = serving.compare(gpu=gpus, **next(sweep.across_gpus()) | lists)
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
