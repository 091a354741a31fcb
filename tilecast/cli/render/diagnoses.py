"""A profile's diagnosis at the terminal."""

import re
from collections.abc import Sequence

from tilecast.cli.render.terminal import INDENT, Styled, print_table, say, say_footnote
from tilecast.explain.diagnosis import Diagnosis, Finding
from tilecast.explain.results import FINDING, read
from tilecast.readable import counted, duration, percent
from tilecast.tables.ranking import ranked

ROWS, UNRANKED_ROWS, CAUSES = 12, 6, 3  # that are shown unless --top or --explain asks for more
NAME_CHARS = 72
OVERLAP = 1.01  # kernels' time over the GPU's busy time, from which streams are said to overlap
MOSTLY_IDLE = 0.3


def show(diagnosis: Diagnosis, explain: bool = True, sort: str | None = None, top: int | None = None) -> None:
    findings, total_us = diagnosis.findings, diagnosis.measured_time_us
    say(_verdict(diagnosis), style="bold")
    say(idleness(diagnosis))
    if sort:
        findings = ranked(findings, sort, None, lambda one: read(FINDING, one))
    known = [one for one in findings if one.ideal_us is not None]
    unknown = [one for one in findings if one.ideal_us is None]
    most = top or (len(findings) if explain else ROWS)
    if known:
        _print_known(known, most)
        say()
        for one in known[: most if explain else min(most, CAUSES)]:
            say(Styled(f"{_named(one)}: ", "bold"), f"{one.cause}.")
    if unknown:
        _print_unknown(unknown, most if explain or top or not known else UNRANKED_ROWS, total_us)
    if diagnosis.on:
        _print_elsewhere(diagnosis)
    hint = "--explain lists every row with its cause, and --format csv has the full names."
    if notes := [*diagnosis.notes, *[hint] * (not explain)]:
        say_footnote(" ".join(notes))


def idleness(diagnosis: Diagnosis) -> str:
    share = diagnosis.idle_us / (diagnosis.idle_us + diagnosis.busy_us)
    who = "The GPU was" if diagnosis.gpu_count == 1 else f"The {diagnosis.gpu_count} GPUs were"
    text = f"{who} also idle for {duration(diagnosis.idle_us)}, {percent(share)} of the time."
    if share > MOSTLY_IDLE:
        text += " That is usually a wait for the host, which profiling slows and CUDA graphs shorten."
    if diagnosis.measured_time_us > OVERLAP * diagnosis.busy_us:
        text += f" Streams overlap, so the kernels fit in {duration(diagnosis.busy_us)}."
    return text


def _verdict(diagnosis: Diagnosis) -> str:
    total_us, first = diagnosis.measured_time_us, diagnosis.findings[0]
    where = f" on {diagnosis.gpu.label}" if diagnosis.gpu else ""
    opening = f"Kernels and copies took {duration(total_us)}{where}"
    if first.headroom_us is None:
        return f"{opening}, the most in {_named(first)}."
    predicted = [one for one in diagnosis.findings if one.time_us]
    measured_us = sum(one.measured.time_us for one in predicted)
    predicted_us = duration(sum(one.time_us or 0 for one in predicted))
    covered = f"Predictions cover {percent(measured_us / total_us)} of that"
    covered += f", and give {predicted_us} where {duration(measured_us)} was measured" * bool(predicted)
    longest = max(diagnosis.findings, key=lambda one: one.measured.time_us)
    if longest.ideal_us is None and measured_us < total_us / 2:
        return f"{opening}, the most in {_cut(_named(longest), NAME_CHARS)}. {covered}."
    return f"{opening}. {covered}. The most to win is {duration(first.headroom_us)}, in {_named(first)}."


def _print_known(findings: Sequence[Finding], most: int) -> None:
    def times(rows: Sequence[Finding]) -> list[str]:
        columns = zip(*((one.time_us, one.ideal_us, one.headroom_us) for one in rows), strict=True)
        sums = ["-" if None in column else duration(sum(column)) for column in columns]
        return [_calls(rows), duration(_spent(rows)), *sums]

    rows = [
        [*times([one]), one.prediction.bound if one.prediction else "-", _cut(_named(one), NAME_CHARS)]
        for one in findings[:most]
    ]
    if rest := findings[most:]:
        rows.append([*times(rest), "", Styled(f"{len(rest):,} more", "dim")])
    say()
    print_table(["calls", "measured", "predicted", "ideal", "to win", "bound", "operation"], rows)


def _print_unknown(findings: Sequence[Finding], most: int, total_us: float) -> None:
    def times(rows: Sequence[Finding]) -> list[str]:
        return [_calls(rows), duration(_spent(rows)), percent(_spent(rows) / total_us)]

    rows, last = [], ""
    for one in findings[:most]:  # a cause is given once for a run of rows
        rows.append([*times([one]), _cut(_named(one), NAME_CHARS) + f": {one.cause}" * (one.cause != last)])
        last = one.cause
    if rest := findings[most:]:
        rows.append([*times(rest), Styled(f"{len(rest):,} more", "dim")])
    say()
    print_table(["calls", "measured", "share", "not predicted"], rows)


def _print_elsewhere(diagnosis: Diagnosis) -> None:
    """Totals over the rows that every GPU predicts, so that they compare like with like."""
    columns = [diagnosis.findings] * bool(diagnosis.gpu) + diagnosis.elsewhere
    common = [row for row in zip(*columns, strict=True) if all(one.time_us for one in row)]
    if not common:
        return
    spent_us = _spent([row[0] for row in common])
    rows = []
    for findings in zip(*common, strict=True):
        time_us, ideal_us = sum(one.time_us for one in findings), sum(one.ideal_us for one in findings)
        unchecked = sum(one.time_us for one in findings if one.estimate.evidence == "extrapolated")
        ratio = f"{time_us / sum(row[0].time_us or 0 for row in common):.2f}x"
        rows.append(
            [
                findings[0].gpu.label,
                duration(time_us),
                ratio,
                duration(ideal_us),
                percent(unchecked / time_us),
            ]
        )
    say()
    share = percent(spent_us / diagnosis.measured_time_us)
    say(f"The same work on each GPU, for the {counted(len(common), 'row')} with {share} of the time:")
    print_table(["GPU", "predicted", "relative", "ideal", "extrapolated"], rows, INDENT)


def short_op(finding: Finding) -> str:
    return re.sub(r"^aten::_?|_forward$", "", finding.measured.op).replace(
        "attention_backward", "attention_bwd"
    )


def _named(finding: Finding) -> str:
    return f"{short_op(finding)} {finding.measured.work.shape}".strip()


def _spent(findings: Sequence[Finding]) -> float:
    return sum(one.measured.time_us for one in findings)


def _calls(findings: Sequence[Finding]) -> str:
    return f"{sum(one.measured.calls for one in findings):,}"


def _cut(text: str, chars: int) -> str:
    return text if len(text) <= chars else f"{text[: chars - 2]}.."
