"""`simulate`: a server under traffic, and every request's times."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated

from tilecast.cli.options import View, output_option, sweeps
from tilecast.cli.render.respond import MAX_EXPLAINED, respond
from tilecast.cli.render.terminal import progress
from tilecast.errors import InputError
from tilecast.files import replacing
from tilecast.serving.simulation.cluster import PROGRESS
from tilecast.tables.kinds import SERVER
from tilecast.tables.sweeps import Sweep
from tilecast.tables.traces import write_requests

RequestsOut = Annotated[
    Path | None, output_option(metavar="FILE", help="Write each request and its times, as a trace table.")
]


@sweeps(SERVER.defaults)
def simulate(sweep: Sweep, view: View, requests_out: RequestsOut = None) -> None:
    """Simulate a server under traffic: TTFT, TPOT and inter-token latency (ITL), with their tails.

    Give the load as --rate, --concurrency or --trace. A length is a number, uniform:LOW:HIGH or
    lognormal:MEDIAN:SIGMA, which may end in :MAX. -o draws the latencies; add --plot run for the run itself.

    tilecast simulate llama-3.1-8b --rate 12 --input-len lognormal:800:1:16k --output-len uniform:50:400
    """
    kind = replace(SERVER, call=lru_cache(MAX_EXPLAINED)(SERVER.call))  # showing an answer asks for it again
    token = PROGRESS.set(_bar() if len(sweep) == 1 else None)  # a sweep has a bar of its own
    try:
        if requests_out:
            if len(sweep) > 1:
                raise InputError(f"`requests_out` holds one run, not the {len(sweep):,} of a sweep")
            [point] = sweep
            if (trace := point.arguments.get("trace")) and Path(trace).resolve() == requests_out.resolve():
                raise InputError("`requests_out` would overwrite `trace`; name another file")
            with replacing(requests_out) as draft, draft.open("w", newline="", encoding="utf-8") as file:
                write_requests(kind.ask(point), file)
        respond(kind, sweep, view)
    finally:
        PROGRESS.reset(token)


def _bar() -> Callable[[int, int], None]:
    ticks: Iterator[int] = iter(())

    def tick(ended: int, total: int) -> None:
        nonlocal ticks
        if ended == 1:
            ticks = progress(range(total - 1), "requests")
        next(ticks, None)

    return tick
