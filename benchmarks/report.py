"""Time the whole `tilecast report` command, start-up included, against its targets of 10 s and 2 MB."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

QUESTION = (
    "llama-3.1-70b --gpu a100,h100,mi300x --input-len 2048 --output-len 256 --max-tpot-ms 40 "
    "--price a100=1.5,h100=3,mi300x=2.5"
)
RUNS = 5


def timed(command: str, *more: str | Path) -> str:
    words = [sys.executable, "-m", "tilecast", command, *QUESTION.split(), *more]
    seconds = []
    for _ in range(RUNS):
        start = time.perf_counter()
        subprocess.run(words, check=True, capture_output=True)
        seconds.append(time.perf_counter() - start)
    return f"{command}: median {statistics.median(seconds):.1f} s, slowest {max(seconds):.1f} s"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "report.html")
        print(timed("compare"))
        print(f"{timed('report', '-o', page)}, {page.stat().st_size / 1e3:.0f} kB")
