"""Every result, declared once: its key in CSV and JSON, title, unit and help, and how it is read."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from tilecast.errors import InputError
from tilecast.explain.checkpoints import quantisation
from tilecast.explain.gap import gap, step_gap
from tilecast.explain.remedies import doublings
from tilecast.explain.verdicts import cause, experts_touched, longer_phase, step_cause
from tilecast.model.estimate import Estimate
from tilecast.model.llm import Memory, Step
from tilecast.model.resources import RESOURCES
from tilecast.model.timing.occupancy import Occupancy
from tilecast.serving import Generation, Simulation

if TYPE_CHECKING:
    from tilecast.model.simulation import SimulatedLaunch

Record = dict[str, Any]
Keys = Mapping[str, Callable[[Any], Any]]  # each key, and how to read it from a result


class Key(NamedTuple):
    title: str
    unit: str  # which also picks how a terminal writes it
    help: str
    read: Callable[[Any], Any] | None = None  # unless it is the attribute of that name
    power: int = 0  # of the time, by which it goes: the 80% range carries over to those that have one


RESULTS: dict[str, Key] = {}


def _declare(of: str = "", /, **keys: Key) -> Keys:
    RESULTS.update(keys)
    return {name: key.read or _keys(name, of)[name] for name, key in keys.items()}


def _keys(names: str, of: str = "") -> Keys:
    """Keys that are declared elsewhere, or that only JSON's detail has."""
    return {
        name: partial(_attribute, attrgetter(of), name) if of else attrgetter(name) for name in names.split()
    }


def _attribute(part_of: Callable[[Any], Any], name: str, result: Any) -> Any:
    return None if (part := part_of(result)) is None else getattr(part, name)


@lru_cache(maxsize=1)
def simulated(estimate: Estimate) -> "tuple[SimulatedLaunch, ...]":
    """Each launch of the call, on its own and from a cold cache."""
    from tilecast.model.simulation import simulate_launch

    if getattr(estimate.workload, "block_mask", None):
        raise InputError(
            "the simulation does not know which keys a `block_mask` leaves; leave one of them out"
        )
    return tuple(simulate_launch(timed.launch, estimate.gpu) for timed in estimate.launches)


def _simulated_us(estimate: Estimate) -> float:
    return estimate.throttle_us + estimate.host_us + sum(one.time_us for one in simulated(estimate))


def _simulated_reads(estimate: Estimate) -> float:
    return sum(one.traffic.hbm_read_bytes for one in simulated(estimate))


TIME = _declare(
    time_us=Key("time", "us", "The predicted time.", power=1),
    low_us=Key("80% range", "us", "The low end of its 80% range."),
    high_us=Key("high end", "us", "The high end."),
    ideal_us=Key("ideal", "us", "Useful FLOPs or unavoidable bytes, at rated peaks."),
    bound=Key("bound", "", f"What limits it, or a request's longer phase: {', '.join(RESOURCES)}."),
    evidence=Key(
        "evidence", "", "Whose timings check it: measured (ours), published or extrapolated (none)."
    ),
    flops=Key("work", "FLOP", "Useful FLOPs: masked scores do not count, and backward is 2.5 times forward."),
    tflops=Key("rate", "TFLOP/s", "One GPU's useful FLOPs over the time.", power=-1),
)
POWER = _declare(
    watts=Key("power", "W", "One GPU's board power, when the work runs over and over."),
    joules=Key("energy", "J", "One GPU's energy for each such run; for requests, of the whole batch."),
)
SUSTAINED = _declare(
    sustained_us=Key("sustained", "us", "The time of each such run, once the clock has settled.", power=1)
)
TRAFFIC = _declare(
    "traffic",
    hbm_read_bytes=Key("HBM read", "bytes", "Read from HBM, over all launches."),
    hbm_write_bytes=Key("HBM written", "bytes", "Written to HBM."),
    l2_bytes=Key("L2", "bytes", "Moved between L2 and the SMs."),
    sram_bytes=Key("SRAM", "bytes", "Moved through shared memory."),
    l2_hit_rate=Key("L2 hits", "share", "The share of L2's reads that it serves itself."),
)
OCCUPANCY = _declare(
    blocks_per_sm=Key("blocks/SM", "", "Blocks that an SM holds at once."),
    occupancy=Key("occupancy", "share of warp slots", "Resident over possible warps, from 0 to 1."),
    limiter=Key("limiter", "", "What sets the occupancy: warps, regs, smem or blocks; ties are joined by +."),
    reason=Key("reason", "", "Why a block cannot launch, or why `compare` chose a set-up."),
)
KERNEL: Keys = {
    **TIME,
    **TRAFFIC,
    **_declare(
        "main",
        blocks=Key("blocks", "", "Blocks of the main launch, which is never a combine."),
        waves=Key("waves", "waves", "Its blocks over those that the GPU holds at once."),
    ),
    **_declare(
        "main.launch",
        threads=Key("threads", "", "Its threads per block."),
        regs=Key("regs", "", "Its registers per thread."),
        smem_bytes=Key("smem", "B", "Its shared memory per block."),
        spills=Key("spills", "", "The registers that each of its threads spills, in a Triton kernel."),
        splits=Key("splits", "", "The pieces that it cuts the keys into."),
    ),
    **_keys("occupancy reason", of="main.occupancy"),
    **POWER,
    **SUSTAINED,
}
SIMULATION = _declare(
    simulated_us=Key("simulated", "us", "The time of the block-by-block simulation.", _simulated_us),
    simulated_hbm_read_bytes=Key("simulated read", "bytes", "Its reads from HBM.", _simulated_reads),
)
FORMATS = _declare(
    quantisation=Key(
        "quantisation", "", "The weights' formats, in words.", lambda one: quantisation(one.deployment)
    )
)
STEP: Keys = {
    **_declare(phase=Key("phase", "", "decode or prefill.")),
    **TIME,
    **_declare(
        weakest=Key("weakest", "", "The operations that set `evidence`.", lambda one: "; ".join(one.weakest)),
        tokens_per_s=Key(
            "throughput",
            "tokens/s",
            "Of one replica, or a simulated fleet; for requests, output tokens.",
            power=-1,
        ),
        fits=Key("fits", "", "Whether it fits in memory."),
    ),
    **TRAFFIC,
    **_declare(experts_touched=Key("experts", "", "Experts that a GPU reads per layer.", experts_touched)),
    "reason": lambda _: None,
    **FORMATS,
    **POWER,
    **SUSTAINED,
}
MEMORY: Keys = {
    **_declare(
        parameters=Key("parameters", "parameters", "The whole model's parameters."),
        weight_bytes=Key("weights", "bytes", "The weights on the fullest GPU, like the sizes below."),
        kv_bytes=Key("KV cache", "bytes", "The batch's cache, with no rounding to pages."),
    ),
    **_keys("fits"),
    **_declare(
        max_batch=Key("largest batch", "sequences", "The largest batch that fits at this context."),
        max_context=Key("longest context", "tokens", "The longest context that fits at this batch."),
        capacity_bytes=Key("capacity", "bytes", "All of the GPU's memory, or what an engine sees."),
        reserve_bytes=Key("reserve", "bytes", "What `memory_fraction` leaves unused."),
        activation_bytes=Key("activations", "bytes", "The peak of a step's activations."),
        state_bytes=Key("state", "bytes", "The sequences' recurrent state."),
        kv_space_bytes=Key("KV space", "bytes", "What is left for the cache."),
        free_bytes=Key("free", "bytes", "What is left after the cache; below zero, the shortfall."),
        kv_bytes_per_token=Key("KV per token", "bytes", "The mean over a sequence of this length."),
        token_capacity=Key("KV capacity", "tokens", "Tokens that the cache's space holds."),
        vision_bytes=Key("vision tower", "bytes", "The vision tower, which only an engine loads."),
        graph_bytes=Key("CUDA graphs", "bytes", "An engine's graphs, where its fraction covers them."),
        overhead_bytes=Key(
            "engine's overhead", "bytes", "Its memory outside torch, its tables and its padding."
        ),
    ),
    **FORMATS,
}
SPECULATION = _declare(
    "speculation",
    speedup=Key("speed-up", "x", "Speculation's speed over plain decoding."),
    tokens_per_step=Key("tokens/step", "", "Tokens that a round of drafting and verifying yields."),
    best_draft_len=Key("best length", "", "The fastest `draft_len`."),
    break_even_acceptance=Key("break-even", "share", "The least `acceptance` at which speculation pays."),
    verify_bound=Key("verify", "", "What limits the verifying step."),
)
REQUESTS: Keys = {
    **_declare("deployment", layout=Key("layout", "", "The parallel layout, such as TP 8, EP 8.")),
    **_keys("fits"),
    **_declare(
        ttft_ms=Key("TTFT", "ms", "Time to first token.", power=1),
        tpot_ms=Key("TPOT", "ms", "Time per output token after the first, on average.", power=1),
        max_gap_ms=Key("max ITL", "ms", "The longest inter-token latency.", power=1),
        overhead_ms=Key("overhead", "ms", "Host costs per decode step."),
        latency_s=Key("latency", "s", "A whole request's time.", power=1),
        low_s=Key("low end", "s", "The low end of its 80% range.", lambda run: run.low * run.latency_s),
        high_s=Key("high end", "s", "The high end.", lambda run: run.high * run.latency_s),
    ),
    **_keys("tokens_per_s"),
    **_declare(
        tokens_per_s_per_gpu=Key(
            "throughput", "tokens/s per GPU", "Output tokens per second and GPU.", power=-1
        ),
        cost_per_mtok=Key(
            "cost", "$ per million output tokens", "With the GPUs always busy, or under the traffic.", power=1
        ),
        gpus_needed=Key("GPUs", "", "GPUs for `users` or the traffic, in whole replicas."),
    ),
    **_keys("evidence"),
    "weakest": STEP["weakest"],
    "bound": lambda run: longer_phase(run).bound,
    **SPECULATION,
    **FORMATS,
    **_keys("tflops"),
    **POWER,
}
SERVER: Keys = {
    **_keys("layout", of="deployment"),
    **_declare(
        sustained=Key("sustained", "", "False if requests pile up for as long as they arrive."),
        duration_s=Key("duration", "s", "From the first arrival to the last token."),
        requests_per_s=Key("served", "requests/s", "The requests over that duration."),
        itl_ms=Key("ITL", "ms", "Inter-token latency, on average over all tokens.", power=1),
    ),
    **_keys("tokens_per_s tokens_per_s_per_gpu latency_s ttft_ms tpot_ms"),
    **_declare(
        **{
            f"{name.lower()}_p{at}_ms": Key(
                f"p{at} {name}", "ms", f"The {at}th percentile of {name}.", power=1
            )
            for name in ("TTFT", "TPOT", "ITL")
            for at in (50, 99)
        },
        ttft_queue_ms=Key("queue", "ms", "Of the mean TTFT, the wait for other requests' steps or memory."),
        ttft_host_ms=Key("host", "ms", "Of the same, the front end, scheduling and launching."),
        ttft_gpu_ms=Key("GPU", "ms", "Of the same, the steps that hold the request's prompt."),
        ttft_transfer_ms=Key("transfer", "ms", "Of the same, moving its cache from a prefill worker."),
        preemptions=Key("preemptions", "", "How often a request lost its cache and was prefilled again."),
        prefix_hit_rate=Key("prefix hits", "share", "The share of prompt tokens found in the prefix cache."),
    ),
    **_declare(
        joules_per_token=Key("energy", "J", "The whole fleet's energy per output token, idling included.")
    ),
    **FORMATS,
}
CHOICE: Keys = {
    **_declare(
        meets_targets=Key("on target", "", "Whether the GPU's best set-up fits and meets the targets."),
        break_even_price=Key("break-even", "$ per hour", "This GPU's price at which the winner changes."),
        win_probability=Key("chance", "share", "The chance that this GPU really beats all its rivals."),
        cost_per_hour=Key("$/hour", "$", "The bill for `gpus_needed`."),
        cost_per_request=Key("$/request", "$", "That bill over the requests of the traffic."),
        max_rate=Key("max rate", "requests/s", "The highest rate at which the fleet meets the targets."),
        launch_command=Key("launch", "", "The line that starts one replica in vLLM or SGLang."),
    ),
    **_keys("reason gpus_needed cost_per_mtok"),
}
FINDING: Keys = {
    "gpu": lambda one: one.gpu and one.gpu.name,
    **_keys("op", of="measured"),
    **_declare("measured.work", shape=Key("shape", "", "The operation's sizes and types.")),
    **_declare("measured", calls=Key("calls", "", "Its calls. The row's times are those of them all.")),
    **_keys("measured_time_us time_us ideal_us"),
    **_declare(headroom_us=Key("to win", "us", "The time above the ideal, by which rows are ranked.")),
    **_keys("error_pct"),
    **_keys("bound impl evidence", of="prediction"),
    **_declare(cause=Key("cause", "", "What sets its time, or why it has no prediction.")),
    **_declare("measured", kernel=Key("kernel", "", "The full name of its longest kernel.")),
}
_declare(  # of a row among others, so not read from one result
    rank=Key("rank", "", "The GPU's place in `compare`."),
    too_close=Key(
        "too close", "", "Whether its 80% range and the winner's overlap; of the winner, any rival's."
    ),
    error_pct=Key("error", "%", "100 x (predicted / measured - 1), in `predict`."),
)
CANNOT_LAUNCH = _keys("threads regs smem_bytes occupancy reason")
LAUNCH: Keys = {
    **_keys("kernel threads regs smem_bytes splits", of="launch"),
    **_keys("time_us blocks waves"),
    **_declare(busy_sms=Key("SMs used", "", "In JSON's `launches`, the SMs that get a block.")),
    **_keys("blocks_per_sm occupancy limiter", of="occupancy"),
    **TRAFFIC,
}
_ONE_CALL = {**_keys("time_us ideal_us flops"), **_keys("min_bytes", of="workload"), **TRAFFIC}
OPERATION: Keys = {
    **_keys("name group count time_us"),
    **_keys("impl bound evidence", of="estimate"),
    "each": lambda operation: read(_ONE_CALL, operation.estimate),
}


def read(keys: Keys, result: Any) -> Record:
    return {key: _plain(key, read(result)) for key, read in keys.items()}


def _plain(key: str, value: Any) -> Any:
    """Counts of bytes and FLOPs are whole, and empty text is no value."""
    if isinstance(value, float) and (key.endswith(("bytes", "_flops")) or key == "flops"):
        return round(value)
    return None if value == "" else value


def detail(result: Estimate | Occupancy | Step | Memory | Generation | Simulation) -> Record:
    """The nested keys that JSON adds."""
    if isinstance(result, Estimate):
        return {
            "busy_us": result.busy_us._asdict(),
            "launches": [read(LAUNCH, one) for one in result.launches],
        }
    if isinstance(result, Occupancy):
        return {"limits": result.limits._asdict()}
    notes = {"notes": list(result.notes)}
    if isinstance(result, Simulation):
        return notes
    if isinstance(result, Step):
        operations = [read(OPERATION, operation) for operation in result.operations]
        return {"busy_us": result.busy_us._asdict(), "operations": operations, **notes}
    if isinstance(result, Memory):
        return {"fixes": [fix.replace("`", "") for fix in result.fixes], **notes}
    phases = {"prefill": result.prefill, "decode": result.decode}
    steps = {name: read(TIME, step) | detail(step) for name, step in phases.items()}
    return {**steps, "memory": read(MEMORY, result.memory), **notes}


def working(result: Estimate | Step | Generation) -> Record:
    """What --explain adds. For whole requests, the gap is that of a step of the longer phase."""
    timed = longer_phase(result) if isinstance(result, Generation) else result
    why, terms = (
        (step_cause(timed), step_gap(timed)) if isinstance(timed, Step) else (cause(timed), gap(timed))
    )
    speedups = {one.change: one.speedup for one in doublings(result)}
    return {"cause": why, "gap_us": dict(terms), "speedup_if_doubled": speedups}
