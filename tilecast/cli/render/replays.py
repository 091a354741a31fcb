"""A benchmark's figures beside their predictions."""

from tilecast.cli.render.terminal import print_table, say
from tilecast.errors import flag, respelled
from tilecast.explain.benchmarks import causes
from tilecast.explain.results import RESULTS
from tilecast.readable import counted, digits
from tilecast.serving import Simulation
from tilecast.tables.replay import Replay


def print_replay(replay: Replay, run: Simulation) -> None:
    given, deployment, measured = replay.given, run.deployment, replay.benchmark.measured
    load = f"{given['rate']:g} per second" if "rate" in given else f"{given['concurrency']:,} at a time"
    engine = deployment.engine.title if deployment.engine else "no engine"
    say(f"{replay.benchmark.name}: {counted(run.requests, 'request')}, {load}", style="bold")
    replicas = f", {run.plan.replicas} replicas" * (run.plan.replicas > 1)
    place = f"{deployment.gpu.label}, {deployment.layout}{replicas}"
    say(f"Replayed as {deployment.model.name} on {place}, with {engine}.")
    say()
    rows = [
        (
            f"{RESULTS[key].title}, {RESULTS[key].unit}",
            digits(measured[key]),
            digits(getattr(run, key)),
            f"{100 * (ratio - 1):+.0f}",
        )
        for key, ratio in replay.ratios(run).items()
    ]
    print_table(("", "measured", "predicted", "error %"), rows)
    say()
    for line in causes(run, measured):
        say(respelled(line, flag))
