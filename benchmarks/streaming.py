"""Show that `tilecast predict` takes time in proportion to its rows, and memory that does not grow with them.

    python benchmarks/streaming.py [csv|json|table]

The peer is Python's csv module copying the same file.
"""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

ROWS = (20_000, 200_000)
COPY = "import csv, sys; csv.writer(sys.stdout).writerows(csv.reader(open(sys.argv[1])))"


def write_table(path: Path, rows: int) -> None:
    """Shapes that hardly ever repeat, so that no cache helps."""
    draw = random.Random(0)
    with path.open("w") as file:
        print("gpu,batch,q_heads,kv_heads,head_dim,kv_len,time_us,note", file=file)
        for row in range(rows):
            gpu, heads = draw.choice(("a100", "h100", "mi300x")), draw.choice((8, 32, 64))
            batch, keys, time_us = draw.randint(1, 256), draw.randint(1, 2**17), draw.uniform(5, 5000)
            print(f"{gpu},{batch},{heads},8,128,{keys},{time_us:.2f},run {row}", file=file)


def cost(arguments: list[str]) -> tuple[float, float]:
    """The CPU seconds and the peak MiB of one Python process."""
    process = subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"python {' '.join(arguments)} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main(format: str = "csv") -> None:
    print(f"{'rows':>8} {'CPU s':>7} {'us a row':>9} {'peak MiB':>9}   {'csv copy: s':>11} {'MiB':>4}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "shapes.csv")
        for rows in ROWS:
            write_table(path, rows)
            seconds, peak = cost(["-m", "tilecast", "predict", str(path), "--format", format])
            copy_seconds, copy_peak = cost(["-c", COPY, str(path)])
            ours = f"{rows:8,} {seconds:7.1f} {1e6 * seconds / rows:9.0f} {peak:9.0f}"
            print(f"{ours}   {copy_seconds:11.1f} {copy_peak:4.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
