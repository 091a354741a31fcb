"""Read hardware counters with Nsight Compute. It runs this module, which makes the calls."""

import csv
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tilecast.errors import InputError
from tilecast.validate.measure.stopwatch import Pool
from tilecast.validate.measure.trace import between_markers, mark
from tilecast.validate.measure.trials import Trial

POOL_BYTES = 2**28  # small, because Nsight Compute saves and restores memory between its passes
SECTOR_BYTES, WAVEFRONT_BYTES = 32, 128
METRICS = {
    "hbm_read": "dram__bytes_read.sum",
    "hbm_write": "dram__bytes_write.sum",
    "l2_sectors": "lts__t_sectors_srcunit_tex.sum",
    "sram_wavefronts": "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum",
    "duration": "gpu__time_duration.sum",
    "blocks": "launch__grid_size",
    "threads": "launch__block_size",
    "regs": "launch__registers_per_thread",
    "static_smem": "launch__shared_mem_per_block_static",
    "dynamic_smem": "launch__shared_mem_per_block_dynamic",
    "occupancy_pct": "sm__maximum_warps_per_active_cycle_pct",
    "achieved_pct": "sm__warps_active.avg.pct_of_peak_sustained_active",
}
OPTIONS = (
    "--csv --page raw --print-units base --clock-control none --cache-control all --profile-from-start off"
)


@dataclass(frozen=True)
class Counters:
    """Bytes over all of a call's kernels, each from flushed caches, and the launch of its main one."""

    hbm_read_bytes: int
    hbm_write_bytes: int
    l2_bytes: int
    sram_bytes: int
    blocks: int
    threads: int
    regs: int
    smem_bytes: int
    occupancy: float
    achieved_occupancy: float


def read_counters(trials: Sequence[Trial]) -> list[Counters]:
    ncu = shutil.which("ncu")
    if not ncu:
        raise InputError("Nsight Compute (ncu) is not on the PATH; install it to read counters")
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.csv")
        log.touch()
        command = [ncu, *OPTIONS.split(), "--metrics", ",".join(METRICS.values()), "--log-file", str(log)]
        done = subprocess.run(
            [*command, sys.executable, "-m", __name__], input=pickle.dumps(trials), capture_output=True
        )
        lines = log.read_text("utf-8").splitlines()
    if done.returncode == 0 and (counters := parse(lines, len(trials))):
        return counters
    complaints = done.stderr.decode(errors="replace").splitlines()[-1:]
    complaints[:0] = [line for line in lines if "ERR_" in line]  # such as the lack of permission
    complaints += [line for line in lines if line.startswith("==ERROR==")]
    raise InputError(f"Nsight Compute read no counters: {next(iter(complaints), 'it gave no reason')}")


def parse(lines: Sequence[str], calls: int) -> list[Counters]:
    """Each call's counters from the raw page as CSV, or none if any call is missing."""
    rows = [row for row in csv.DictReader(line for line in lines if line.startswith('"')) if row["ID"]]
    return [_counters(kernels) for kernels in between_markers(rows, "Kernel Name", calls)]


def _counters(rows: Sequence[Mapping[str, str]]) -> Counters:
    kernels = [
        {name: float(row[metric].replace(",", "")) for name, metric in METRICS.items()} for row in rows
    ]
    total = {name: round(sum(kernel[name] for kernel in kernels)) for name in METRICS}
    own_work = (
        kernel for kernel, row in zip(kernels, rows, strict=True) if "combine" not in row["Kernel Name"]
    )
    main = max(own_work, key=lambda kernel: kernel["duration"])
    return Counters(
        hbm_read_bytes=total["hbm_read"],
        hbm_write_bytes=total["hbm_write"],
        l2_bytes=SECTOR_BYTES * total["l2_sectors"],
        sram_bytes=WAVEFRONT_BYTES * total["sram_wavefronts"],
        blocks=round(main["blocks"]),
        threads=round(main["threads"]),
        regs=round(main["regs"]),
        smem_bytes=round(main["static_smem"] + main["dynamic_smem"]),
        occupancy=round(main["occupancy_pct"] / 100, 4),
        achieved_occupancy=round(main["achieved_pct"] / 100, 4),
    )


def _make_calls(trials: Sequence[Trial]) -> None:
    import torch

    pool = Pool(POOL_BYTES)
    for trial in trials:
        pool.rewind()
        call = trial.prepare(pool.draw)
        call()
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            mark(call)
            torch.cuda.synchronize()


if __name__ == "__main__":
    _make_calls(pickle.load(sys.stdin.buffer))
