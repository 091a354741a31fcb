"""One forward step of a model at the terminal, alone or beside others."""

from collections.abc import Iterable

from tilecast.cli.render import working
from tilecast.cli.render.summary import (
    evidence_fact,
    memory_fact,
    print_facts,
    rate_fact,
    say_verdict,
    set_up_fact,
    time_fact,
    where,
)
from tilecast.cli.render.terminal import GAP, INDENT, Styled, bar, column_widths, print_table, say, width
from tilecast.explain import remedies, verdicts
from tilecast.explain.gap import step_gap
from tilecast.model.llm import Step
from tilecast.readable import digits, duration, listed, percent


def print_operations(step: Step) -> None:
    rows = [
        [
            share.name,
            f"{share.calls:,}",
            duration(share.time_us),
            percent(share.time_us / step.time_us),
            share.bound * (share.name != verdicts.THE_REST),
            bar(share.time_us / step.time_us, 30),
        ]
        for share in verdicts.shares(step, verdicts.worth_listing([step]))
    ]
    print_table(["operation", "calls", "time", "share", "bound", ""], rows, INDENT)


def show(step: Step) -> None:
    opening = (
        f"A {step.phase} step of {step.deployment.model.name} on {where(step.deployment)} takes "
        f"{duration(step.time_us)}, {digits(step.tokens_per_s)} tokens/s"
    )
    say_verdict(opening, verdicts.step_cause(step), remedies.step_remedy(step), step.fits)
    say()
    print_operations(step)
    say()
    print_facts(
        set_up=set_up_fact(step.deployment, f"batch {step.batch:,}", f"context {step.context:,}", step.impl),
        experts=f"a GPU reads {touched:.3g} per layer, on average"
        if (touched := verdicts.experts_touched(step))
        else "",
        time=time_fact(step),
        rate=rate_fact(step),
        memory=memory_fact(step.memory),
        evidence=evidence_fact(step.evidence, step.weakest),
    )


def explain(step: Step) -> None:
    working.step_launches(step)
    working.resources(step.busy_us, step.traffic, step.time_us)
    working.gap(step_gap(step))
    working.doublings(step)


def side_by_side(steps: dict[str, Step]) -> None:
    names = verdicts.worth_listing(steps.values())
    rows = {name: [name] for name in (*names, verdicts.THE_REST)}
    for step in steps.values():
        times = {share.name: share.time_us for share in verdicts.shares(step, names)}
        for name, row in rows.items():
            time_us = times.get(name)
            row += (
                [duration(time_us), Styled(percent(time_us / step.time_us), "dim")] if time_us else ["-", ""]
            )
    header = ["where the time goes", *(title for label in steps for title in (label, ""))]
    filled = [row for row in rows.values() if set(row[1:]) != {"-", ""}]
    if sum(column_widths(header, filled)) <= width() + len(GAP):
        say()
        print_table(header, filled)
    _print_doubts(steps.values())


def _print_doubts(steps: Iterable[Step]) -> None:
    """Name what is extrapolated on each GPU. After --set everything is, which needs no saying."""
    gpus: dict[str, dict[str, None]] = {}
    for step in steps:
        if step.evidence == "extrapolated" and not step.deployment.gpu.overrides:
            gpus.setdefault(step.deployment.gpu.label, {}).update(
                dict.fromkeys(map(verdicts.label_of, step.weakest))
            )
    if gpus:
        say()
    for name, operations in gpus.items():
        say(f"No timing on {name} checks {listed(list(operations), 'or')}.", style="dim")
