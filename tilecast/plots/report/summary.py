"""The top of a report: each GPU's figures as text, and what page.js needs to rank them again."""

from dataclasses import replace
from typing import NamedTuple

from tilecast.explain.fleets import unchecked_operations
from tilecast.explain.verdicts import EVIDENCE
from tilecast.plots.results import gpu_indices
from tilecast.plots.style import colour
from tilecast.readable import digits, dollars, duration, energy, listed
from tilecast.serving import Choice, Comparison
from tilecast.serving.comparison import headroom, is_sized, worth
from tilecast.serving.confidence import SAMPLES, SURE, chance, spread_of

MONTH_HOURS = 730
NONE = "\N{EN DASH}"
PRICED = ("hourly", "monthly", "cost")  # the tiles that need a price
RULES = {"sure": SURE, "samples": SAMPLES, "monthHours": MONTH_HOURS}


class Offer(NamedTuple):
    """One GPU. Its texts go by the names of the page's slots."""

    texts: dict[str, str]
    key: str  # in --price
    colour: str
    fits: bool
    meets: bool
    price: float | None
    worth: float
    headroom: float  # settles a tie
    spread: float
    low: float
    high: float
    # At a dollar per GPU-hour: the bill, the costs per request and per million tokens, and which ranks.
    hourly: float
    request: float
    cost: float
    ranked: float
    top: float  # of that last figure's range, at its price


def offers(comparison: Comparison) -> list[Offer]:
    return [_offer(*pair) for pair in zip(comparison.choices, gpu_indices(comparison), strict=True)]


def lead(comparison: Comparison) -> dict[str, str]:
    """The texts of the recommendation."""
    first, *others = every = offers(comparison)
    texts = first.texts | {"unpriced": listed([one.texts["name"] for one in every if not one.price] or [""])}
    if others and (rival := others[0]).meets:
        ratio = first.worth / rival.worth
        ratio *= (rival.price or 1) / (first.price or 1) if comparison.by_cost else 1
        basis = f"{texts['basis']}\n{rival.texts['basis']}"
        return texts | {"rival": rival.texts["name"], "ratio": f"{ratio:.2f}", "basis": basis}
    return texts


def conditions(comparison: Comparison) -> dict[str, bool]:
    """Which parts of the page show at first."""
    first, priced = comparison.choices[0], any(choice.cost_per_hour for choice in comparison.choices)
    holds = {"close": first.win_probability < SURE, "priced": bool(first.best.price)}
    holds |= {"byCost": comparison.by_cost, "byRate": not comparison.by_cost}
    return holds | {
        "somePriced": priced,
        "nonePriced": not priced,
        "unedited": True,
        "edited": False,
        "unsayable": False,
    }


def tiles(comparison: Comparison) -> dict[str, str]:
    whole = "" if is_sized(comparison.choices[0]) else ", for each replica"
    shown = {"gpus": f"GPUs{whole}", "hourly": f"per hour{whole}", "monthly": f"per month{whole}"}
    if sum(choice.meets_targets for choice in comparison.choices) > 1:
        shown["chance"] = "likely to be the best choice"
    if comparison.trials:
        breaks = any(choice.max_rate for choice in comparison.choices)
        return shown | ({"maxRate": "requests/s at most, within the targets"} if breaks else {})
    return shown | {"cost": "per million output tokens"} | ({"rate": "tokens/s per GPU"} if whole else {})


def columns(comparison: Comparison) -> dict[str, str]:
    """Of the ranking."""
    shown = {"setUp": "Set-up", "gpus": "GPUs", "ttft": "TTFT", "tpot": "TPOT", "itl": "Longest ITL"}
    if comparison.trials:
        at = f"p{comparison.trials.percentile:g}"
        shown |= {name: f"{at} {name.upper()}" for name in ("ttft", "tpot", "itl")} | {
            "maxRate": "Most requests/s"
        }
    if is_sized(comparison.choices[0]):
        shown["hourly"] = "Bill per hour"
    else:
        shown |= {"rate": "Tokens/s per GPU", "cost": "$ per million tokens"}
    return shown | {"chance": "Chance of being best", "evidence": "Evidence"}


def cost_columns(comparison: Comparison) -> dict[str, str]:
    hourly, cost = {"hourly": "Bill per hour"}, {"cost": "Per million output tokens"}
    first, second = (hourly, cost) if is_sized(comparison.choices[0]) else (cost, hourly)
    second |= {"request": "Per request", "energy": "Energy per token"} if comparison.trials else {}
    return {**first, "range": "80% range", "monthly": "Per month", **second, "breakEven": "Break-even price"}


def cost_lead(comparison: Comparison) -> str:
    return (
        f"Each bill is for {'the whole load' if is_sized(comparison.choices[0]) else 'one replica'}. "
        "The break-even price is the most that the leader could cost per GPU-hour and still lead, "
        "and for each of the others the price at which it would draw level."
    )


def _offer(choice: Choice, index: int) -> Offer:
    run, gpu, price = choice.best, choice.gpu, choice.best.price or 0
    hourly = choice.gpus_needed or 0
    at_a_dollar = replace(choice, best=replace(run, price=1.0))
    cost, request = at_a_dollar.cost_per_mtok or 0, at_a_dollar.cost_per_request or 0
    ranked = hourly if is_sized(choice) else cost
    times_ms = {"ttft": run.ttft_ms, "tpot": run.tpot_ms, "itl": run.max_gap_ms}
    if fleet := choice.fleet:
        times_ms = {name: fleet.simulation.percentile(name, fleet.trials.percentile) for name in times_ms}
    figures = {name: duration(1000 * time_ms) for name, time_ms in times_ms.items()}
    figures |= {"gpus": f"{hourly:,}", "rate": digits(run.tokens_per_s_per_gpu)}
    ends = (_money(price * ranked * end) for end in (run.low, run.high))
    texts = {
        **(figures if run.fits else dict.fromkeys(figures, NONE)),
        "name": gpu.label,
        "setUp": choice.set_up,
        "targets": "met" if choice.meets_targets else f"misses {choice.limit}",
        "evidence": run.evidence,
        "basis": _basis(choice),
        "chance": chance(choice.win_probability) if choice.meets_targets else NONE,
        "maxRate": digits(choice.max_rate) if choice.max_rate else NONE,
        "energy": energy(fleet.simulation.joules_per_token) if fleet else NONE,
        "price": _money(price),
        "request": _money(price * request),
        "cost": _money(price * cost),
        "hourly": _money(price * hourly),
        "monthly": _money(price * hourly * MONTH_HOURS),
        "range": " to ".join(ends) if price * ranked else NONE,
        "breakEven": _money(choice.break_even_price),
    }
    facts = gpu.name, colour(index), run.fits, choice.meets_targets, run.price, worth(choice)
    doubts = headroom(choice), spread_of(gpu), run.low, run.high
    return Offer(texts, *facts, *doubts, hourly, request, cost, ranked, price * ranked * run.high)


def _basis(choice: Choice) -> str:
    run, name = choice.best, choice.gpu.label
    grounds = EVIDENCE[run.evidence]
    if operations := unchecked_operations(choice):
        grounds = f"no timing on this GPU checks {operations}"
    return f"Evidence for the kernels on {name}: {run.evidence} ({grounds})."


def _money(amount: float | None) -> str:
    return NONE if not amount else f"${amount:,.0f}" if amount >= 1000 else dollars(amount)
