"""A profile's kernels as points for the roofline."""

from pathlib import Path

from tilecast.cli.render.diagnoses import short_op
from tilecast.cli.render.respond import print_warnings
from tilecast.cli.render.terminal import note
from tilecast.errors import InputError
from tilecast.explain.diagnosis import Diagnosis
from tilecast.grouping import grouped
from tilecast.hw_profiles import Gpu
from tilecast.model.workloads import Attention, Gemm
from tilecast.plots.rooflines.trails import Part, total
from tilecast.readable import counted, duration, percent
from tilecast.tables.profiles import diagnosed
from tilecast.tables.profiles.names import short_name
from tilecast.tables.profiles.ncu import read_ncu
from tilecast.tables.profiles.trace import is_json, opened

GROUPS = {Gemm: "matmul", Attention: "attention"}
BUSY_CORES = 0.1  # of the CUDA cores' peak, from which a kernel without tensor work gets their roof


def parts_of(path: Path, gpu: Gpu | None) -> tuple[list[Part], str]:
    """The points, and a line on where they come from. `gpu` replaces the one that the file names."""
    with opened(path) as stream:
        if is_json(stream):
            return _of_trace(diagnosed(stream, gpu))
        counters = read_ncu(stream)
        if not (found := gpu or counters.gpu):
            raise InputError("it does not name a GPU that is known; give `gpu` a GPU or a GPU file")
    for text in counters.notes:
        if not gpu or text.startswith("warning"):
            note(text)
    parts = []
    for (name, _), own in grouped(counters.kernels, lambda kernel: (kernel.name, kernel.grid)).items():
        calls = [Part(found, name, "", one.flops, one.time_us, one.moved, one.dtype) for one in own]
        part = total(calls, short_name(name))
        on_cores = 1e6 * part.flops / part.time_us > BUSY_CORES * found.vector_rate
        parts.append(part._replace(dtype=part.dtype or "fp32" * on_cores))
    if not any(part.spots for part in parts):
        raise InputError(f"{path}: its kernels moved no bytes, so there is nothing to draw")
    spent = duration(sum(part.time_us for part in parts))
    return parts, f"{counted(len(counters.kernels), 'kernel')} in {spent}, with measured FLOPs and bytes"


def _of_trace(diagnosis: Diagnosis) -> tuple[list[Part], str]:
    """A row with no workload stays, with no bytes, so that the others' shares are of the whole trace."""
    if not (diagnosis.gpu and any(one.estimate for one in diagnosis.findings)):
        reason = "none of its operations is modelled; tilecast diagnose lists them"
        raise InputError(f"there is nothing to draw: {'; '.join(diagnosis.warnings) or reason}")
    print_warnings(diagnosis.warnings)
    for text in diagnosis.notes:
        note(text)
    parts = []
    for one in diagnosis.findings:
        name, calls, time_us = short_op(one), one.measured.calls, one.measured.time_us
        if not (one.estimate and time_us):
            parts.append(Part(diagnosis.gpu, name, "", 0, time_us, {}))
            continue
        group = GROUPS.get(type(one.estimate.workload), "elementwise")
        name += f" {one.measured.work.shape.rpartition(' ')[0]}" * (group == "matmul")
        parts.append(Part.of(one.estimate, name, group, calls, time_us))
    # A pass has many shapes and little arithmetic, so each operation is one point.
    alike = grouped(parts, lambda part: part.name if part.group == "elementwise" else id(part))
    parts = [total(own, own[0].name) for own in alike.values()]
    drawn = sum(part.time_us for part in parts if part.spots) / diagnosis.measured_time_us
    spent = duration(diagnosis.measured_time_us)
    return parts, f"{percent(drawn)} of {spent}, with measured times, and FLOPs and bytes from the shapes"
