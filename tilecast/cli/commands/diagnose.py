"""`diagnose`: a torch.profiler trace's operations, ranked by the time that could be won."""

from pathlib import Path
from typing import Annotated

import typer

from tilecast.cli.options import ExplainOption, FormatOption, SortOption, TopOption, View
from tilecast.cli.render import diagnoses
from tilecast.cli.render.respond import print_warnings, write_records
from tilecast.cli.render.terminal import note
from tilecast.grouping import grouped
from tilecast.tables.ranking import ranked

TraceArgument = Annotated[
    Path, typer.Argument(metavar="FILE", help="A torch.profiler trace, plain or gzipped.", show_default=False)
]
TracedGpu = Annotated[
    str | None,
    typer.Option(
        "--gpu", metavar="GPU", rich_help_panel="GPU", help="The trace's GPU, if its name is unknown."
    ),
]
OtherGpus = Annotated[
    list[str] | None,
    typer.Option(
        "--on", metavar="GPU,...", rich_help_panel="GPU", help="Predict the same work on these too."
    ),
]


def diagnose(
    file: TraceArgument,
    gpu: TracedGpu = None,
    on: OtherGpus = None,
    format: FormatOption = "table",
    sort: SortOption = None,
    top: TopOption = None,
    explain: ExplainOption = False,
) -> None:
    """Rank a profile's operations by the time that could be won, and say why.

    Record the trace with torch.profiler.profile(record_shapes=True) and export_chrome_trace.

    tilecast diagnose trace.json.gz --on mi300x,a100
    """
    from tilecast.tables import profiles

    view = View(format, sort, top, explain)
    diagnosis = profiles.diagnose(file, gpu=gpu, on=on or ())
    if view.format == "table":
        diagnoses.show(diagnosis, explain, sort, top)
    else:
        by_gpu = grouped(diagnosis.rows, lambda row: (row["gpu"], row["measured_time_us"] is None)).values()
        ordered = (ranked(rows, sort, top, dict) if sort else rows[:top] for rows in by_gpu)
        write_records((row for rows in ordered for row in rows), view.format)
        for sentence in diagnoses.idleness(diagnosis), *diagnosis.notes:
            note(sentence)
    print_warnings(diagnosis.warnings)
