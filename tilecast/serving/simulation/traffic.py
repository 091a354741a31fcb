"""The requests that a server gets: drawn from distributions of lengths, or read from a trace."""

import random
from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from tilecast.errors import InputError
from tilecast.model.inputs import DEFAULTS
from tilecast.model.inputs.lengths import Length, draw

MAX_REQUESTS = 200_000
MAX_TRAFFIC_TOKENS = 2**31  # prompts and outputs together, since a run's time also grows with its steps
MAX_SPAN_S = 1e8  # beyond this, a clock in floating point grows too coarse for a step
DRAWN_REQUESTS = 1000


class TrafficOptions(TypedDict, total=False):
    trace: str | Path | None
    input_len: Length | None
    output_len: Length | None
    requests: int | None
    seed: int | None
    rate: float | None
    concurrency: int | None
    prefix_len: int | None
    prefixes: int | None


class Request(NamedTuple):
    arrival_s: float
    input_len: int
    output_len: int
    prefix: tuple[tuple[Hashable, int], ...] = ()  # the id and tokens of each block that prompts may share


@dataclass(frozen=True)
class Traffic:
    requests: tuple[Request, ...]  # in the order of arrival
    concurrency: int | None = None  # clients in a closed loop, which has no use for arrival times
    seed: int = 0
    notes: tuple[str, ...] = ()

    @property
    def rate(self) -> float | None:
        """Requests per second. None in a closed loop, or if all come at once."""
        span_s = self.requests[-1].arrival_s - self.requests[0].arrival_s
        return (len(self.requests) - 1) / span_s if span_s and not self.concurrency else None

    @property
    def longest(self) -> int:
        return max(one.input_len + one.output_len for one in self.requests)

    def at_rate(self, rate: float) -> "Traffic":
        """The same pattern of arrivals, faster or slower."""
        if len(self.requests) == 1:
            return self
        if not (own := self.rate):
            raise InputError("the requests all arrive at once, so `rate` cannot rescale them")
        if len(self.requests) > rate * MAX_SPAN_S:
            raise InputError(f"at a `rate` of {rate:g}, the arrivals would span over three years")
        scaled = (one._replace(arrival_s=one.arrival_s * own / rate) for one in self.requests)
        return replace(self, requests=tuple(scaled))


def read_traffic(**given: Any) -> Traffic:
    """From the arguments of `TrafficOptions`, checked and with no None."""
    if given.keys() >= {"rate", "concurrency"}:
        raise InputError("give `rate` for arrivals at random, or `concurrency` for a closed loop, not both")
    if given.get("requests", 0) > MAX_REQUESTS:
        raise InputError(f"`requests` must be at most {MAX_REQUESTS:,}")
    traffic = _from_trace(given) if "trace" in given else _drawn(given)
    if (tokens := sum(one.input_len + one.output_len for one in traffic.requests)) > MAX_TRAFFIC_TOKENS:
        raise InputError(f"the traffic has {tokens:,} tokens, over {MAX_TRAFFIC_TOKENS:,}; lower `requests`")
    traffic = replace(traffic, concurrency=given.get("concurrency"), seed=given.get("seed", 0))
    return traffic.at_rate(given["rate"]) if "rate" in given else traffic


def _from_trace(given: dict[str, Any]) -> Traffic:
    from tilecast.tables.traces import read_trace

    for name in ("input_len", "output_len", "prefix_len", "prefixes"):
        if name in given:
            raise InputError(f"`trace` gives every request's lengths and prefix, so leave `{name}` out")
    traffic = read_trace(Path(given["trace"]), given.get("requests"), timed="concurrency" not in given)
    note = "A trace is not random, so `seed` only decides which drafts are accepted."
    return replace(traffic, notes=(*traffic.notes, note)) if "seed" in given else traffic


def _drawn(given: dict[str, Any]) -> Traffic:
    if not given.keys() & {"rate", "concurrency"}:
        raise InputError("give the load: `rate` in requests per second, `concurrency`, or a `trace`")
    prefix_len = given.get("prefix_len", 0)
    if "prefixes" in given and not prefix_len:
        raise InputError("`prefixes` needs `prefix_len`, the tokens in each")
    count = given.get("requests") or min(MAX_REQUESTS, max(DRAWN_REQUESTS, 4 * given.get("concurrency", 0)))

    def stream(name: str) -> random.Random:  # one each, so that changing one input leaves the other draws
        return random.Random(f"{given.get('seed', 0)} {name}")

    inputs, outputs = (
        draw(given.get(name, DEFAULTS[name]), count, stream(name)) for name in ("input_len", "output_len")
    )
    if prefix_len > max(inputs):
        raise InputError(f"`prefix_len` is a part of `input_len`, so it cannot be above {max(inputs):,}")
    gaps, picks = stream("rate"), stream("prefixes")
    arrivals = accumulate((gaps.expovariate(1) for _ in range(count - 1)), initial=0.0)
    requests = (
        Request(*one, ((picks.randrange(given.get("prefixes", 1)), prefix_len),) if prefix_len else ())
        for one in zip(arrivals, inputs, outputs, strict=True)
    )
    short = sum(length < prefix_len for length in inputs)
    note = f"{short:,} prompts are shorter than `prefix_len`, and so hold only the start of their prefix."
    return Traffic(tuple(requests), notes=(note,) if short else ())
