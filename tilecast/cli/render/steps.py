"""One forward step of a model at the terminal, alone or beside others."""

from collections.abc import Iterable

from tilecast.cli.render import summary, working
from tilecast.cli.render.terminal import GAP, INDENT, Styled, bar, column_width, print_table, say, width
from tilecast.explain import remedies, verdicts
from tilecast.explain.gap import step_gap
from tilecast.grouping import grouped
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
        f"A {step.phase} step of {step.deployment.model.name} on {summary.where(step.deployment)} takes "
        f"{duration(step.time_us)}, {digits(step.tokens_per_s)} tokens/s"
    )
    summary.say_verdict(opening, verdicts.step_cause(step), remedies.step_remedy(step), step.fits)
    say()
    print_operations(step)
    say()
    touched = verdicts.experts_touched(step)
    summary.print_facts(
        set_up=summary.set_up_fact(
            step.deployment, f"batch {step.batch:,}", f"context {step.context:,}", step.impl
        ),
        experts=f"a GPU reads {touched:.3g} per layer, on average" if touched else "",
        time=summary.time_fact(step),
        rate=summary.rate_fact(step),
        power=summary.power_fact(step, step.deployment.gpu, step.deployment.gpus),
        memory=summary.memory_fact(step.memory),
        evidence=summary.evidence_fact(step.evidence, step.weakest),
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
            us = times.get(name)
            row += [duration(us), Styled(percent(us / step.time_us), "dim")] if us else ["-", ""]
    header = ["where the time goes", *(title for label in steps for title in (label, ""))]
    filled = [row for row in rows.values() if set(row[1:]) != {"-", ""}]
    if sum(map(column_width, header, *filled)) <= width() + len(GAP):
        say()
        print_table(header, filled)
    _print_doubts(steps.values())


def _print_doubts(steps: Iterable[Step]) -> None:
    """Name what is extrapolated on each GPU. After --set everything is, which needs no saying."""
    unchanged = (step for step in steps if not step.deployment.gpu.overrides)
    if doubted := [step for step in unchanged if step.evidence == "extrapolated"]:
        say()
    for name, its in grouped(doubted, lambda step: step.deployment.gpu.label).items():
        operations = dict.fromkeys(verdicts.label_of(op) for step in its for op in step.weakest)
        say(f"No timing on {name} checks {listed(list(operations), 'or')}.", style="dim")
