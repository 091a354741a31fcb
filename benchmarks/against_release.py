"""How long a prediction takes, beside the first release in the same run. Run it in a clone.

python benchmarks/against_release.py

Each version runs in a process of its own, and they take short turns, so that both meet the same load on the
machine. No batch or context comes twice, so no answer is remembered. A figure is the median call.
"""

import io
import os
import random
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

ROOT, RELEASE = Path(__file__).resolve().parents[1], "bea41ad"
TURNS, CALLS = 40, 25
STEP_TARGET, ATTENTION_TARGET = 2.0, 1.0
HEADS = {"q_heads": 32, "kv_heads": 8, "head_dim": 128, "causal": True}
# A name, its target speed-up, the call, the keyword for its length, and the others.
CASES = [
    ("decode step, llama-3.1-8b", STEP_TARGET, "decode", "context", {"model": "llama-3.1-8b"}),
    ("the same with vllm", STEP_TARGET, "decode", "context", {"model": "llama-3.1-8b", "engine": "vllm"}),
    ("mixtral-8x7b, TP 2", STEP_TARGET, "decode", "context", {"model": "mixtral-8x7b", "tp": 2}),
    ("deepseek-v3, TP 8", STEP_TARGET, "decode", "context", {"model": "deepseek-v3", "tp": 8}),
    *(
        (f"{impl} {phase}", ATTENTION_TARGET, "attention", "kv_len", HEADS | {"impl": impl, "phase": phase})
        for impl in ("fa2", "fa3")
        for phase in ("decode", "prefill")
    ),
]


def take_turns(case: int) -> None:
    """For each line read, time some calls and print their microseconds."""
    import tilecast

    _, _, name, length, keywords = CASES[case]
    call, draw = getattr(tilecast, name), random.Random(case)
    batches, lengths = (draw.sample(sizes, TURNS * CALLS) for sizes in (range(1, 1025), range(128, 16384)))
    for _ in sys.stdin:
        times_us = []
        for _ in range(CALLS):
            shape, start = {"batch": batches.pop(), length: lengths.pop()}, time.perf_counter()
            call(gpu="h100", **shape, **keywords).time_us  # noqa: B018
            times_us.append(1e6 * (time.perf_counter() - start))
        print(*times_us, flush=True)


def medians_us(folders: list[Path], case: int) -> list[float]:
    command, pipes = (
        [sys.executable, __file__, str(case)],
        {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE},
    )
    workers = [
        subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(folder)}, bufsize=0, **pipes)
        for folder in folders
    ]
    times_us = {worker: [] for worker in workers}
    for worker in workers * TURNS:
        worker.stdin.write(b"\n")
        times_us[worker] += map(float, worker.stdout.readline().split())
    for worker in workers:
        worker.communicate()
    return [statistics.median(times) for times in times_us.values()]


def main() -> None:
    archive = subprocess.check_output(["git", "archive", RELEASE, "tilecast"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as released, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(released, filter="data")
        print(f"{'':28}{RELEASE:>10}{'now':>10}{'speed-up':>10}{'target':>8}")
        for case, (name, target, *_) in enumerate(CASES):
            old_us, new_us = medians_us([Path(released), ROOT], case)
            print(
                f"{name:28}{old_us:7.0f} us{new_us:7.0f} us{old_us / new_us:10.2f}{target:8.1f}", flush=True
            )


if __name__ == "__main__":
    if sys.argv[1:]:
        take_turns(int(sys.argv[1]))
    else:
        main()
