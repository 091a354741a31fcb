"""Time a whole `tilecast` command beside the imports that any numpy and pydantic tool pays for.

python benchmarks/startup.py
"""

import statistics
import subprocess
import sys
import time

ROUNDS = 11
TARGET = 3.0  # times the baseline, for attention

BASELINE = ["-c", "import numpy; from pydantic import BaseModel"]
COMMANDS = {
    "attention": "attention --batch 8 --q-heads 32 --kv-heads 8 --head-dim 128 --kv-len 4k",
    "decode": "decode llama-3.1-8b --gpu a100,h100,mi300x",
    "compare": "compare llama-3.1-70b",
}


def seconds(arguments: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> int:
    runs = {"baseline": BASELINE} | {
        name: ["-m", "tilecast", *line.split()] for name, line in COMMANDS.items()
    }
    # Interleaved, so that a busy spell of the machine falls on every command alike.
    rounds = [{name: seconds(arguments) for name, arguments in runs.items()} for _ in range(ROUNDS)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in runs}
    for name, median in medians.items():
        print(f"{name:<10} {1000 * median:5.0f} ms  {median / medians['baseline']:4.1f} x baseline")
    return int(medians["attention"] > TARGET * medians["baseline"])


if __name__ == "__main__":
    sys.exit(main())
