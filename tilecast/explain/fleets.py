"""A comparison's load, and how its fleets are started, in words."""

from pathlib import Path

from tilecast.explain.verdicts import label_of, requests_fact
from tilecast.hw_profiles.engine import ENGINES
from tilecast.readable import digits, listed
from tilecast.serving import Choice, Comparison
from tilecast.serving.fleet.launch import CHECKPOINT, DRAFT
from tilecast.serving.fleet.screen import Lengths


def load_fact(comparison: Comparison) -> str:
    if not (trials := comparison.trials):
        return requests_fact(comparison.choices[0].best)
    lengths, trace = Lengths.of(trials.traffic, trials.percentile), trials.given.get("trace")
    rate = f"{trials.rate:,g}" if "rate" in trials.given else digits(trials.rate)
    arrivals = f"as in {Path(trace).name}" if trace else "arriving at random"
    return (
        f"{rate} requests/s {arrivals}, "
        f"with a mean of {lengths.prompt:,.0f} tokens in and {lengths.output:,.0f} out"
    )


def notes_of(choice: Choice) -> tuple[str, ...]:
    """Each GPU draws as many requests as it needs, so the traffic's notes are those of what all share."""
    if not choice.fleet:
        return choice.best.notes
    run = choice.fleet.simulation
    return *choice.fleet.trials.traffic.notes, *(note for note in run.notes if note not in run.traffic.notes)


def unchecked_operations(choice: Choice) -> str:
    """Those that no timing on its GPU checks. Empty for a changed GPU, of which that is true of all."""
    if choice.best.evidence != "extrapolated" or choice.gpu.overrides:
        return ""
    return listed([*map(label_of, choice.best.weakest)])


def engine_name(choice: Choice) -> str:
    """With its release or its file, unless it is the built-in one."""
    engine = choice.best.deployment.engine
    return "no engine" if not engine else engine.title if str(engine) in ENGINES else str(engine)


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
