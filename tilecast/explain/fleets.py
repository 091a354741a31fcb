"""A comparison's load, and how its fleets are started, in words."""

from pathlib import Path

from tilecast.explain.verdicts import requests_fact
from tilecast.readable import digits
from tilecast.serving import Choice, Comparison
from tilecast.serving.fleet.launch import CHECKPOINT, DRAFT
from tilecast.serving.fleet.screen import Lengths


def load_fact(comparison: Comparison) -> str:
    if not (trials := comparison.trials):
        return requests_fact(comparison.choices[0].best)
    lengths, trace = Lengths.of(trials.traffic, trials.percentile), trials.given.get("trace")
    arrivals = f"as in {Path(trace).name}" if trace else "at random"
    return (
        f"{digits(trials.rate)} requests/s {arrivals}, "
        f"with a mean of {lengths.prompt:,.0f} tokens in and {lengths.output:,.0f} out"
    )


def notes_of(choice: Choice) -> tuple[str, ...]:
    return choice.fleet.simulation.notes if choice.fleet else choice.best.notes


def launch_fact(choice: Choice) -> str:
    """What to know beside its `launch_command`."""
    command = choice.launch_command or ""
    workers = "each decode worker, then each prefill worker," if "\n" in command else "each replica"
    headless = " and --headless" * command.startswith("vllm")
    advice = {
        "--nnodes": f"That is its first node; each of the others needs its own --node-rank{headless}.",
        "NixlConnector": "Set VLLM_NIXL_SIDE_CHANNEL_HOST to each worker's address.",
        CHECKPOINT: "Set MODEL to a checkpoint with these weights.",
        DRAFT: f"Replace {DRAFT} with the draft's.",
    }
    return " ".join(
        [f"Start {workers} like this.", *(text for word, text in advice.items() if word in command)]
    )
