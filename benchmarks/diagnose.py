"""The time and peak memory of `tilecast diagnose` on large traces, beside only loading them with json.load.

python benchmarks/diagnose.py [MB ...]

The traces repeat the tests' Llama sample, with new ids and times. They are written to a temporary folder, so
TMPDIR needs room for the largest. It runs on Linux and macOS.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SAMPLE = Path(__file__).parents[1] / "tests" / "tables" / "profiles" / "samples" / "llama.json.gz"
STEP_US, STEP_IDS = 60_000, 10_000  # between one repeat of the sample and the next
LOADED_MB = 200  # json.load is left out above this, as it needs several times the file's size


def write_trace(path: Path, megabytes: int) -> int:
    """Operations first and then kernels, as the profiler writes them. Returns the number of events."""
    trace = json.loads(gzip.decompress(SAMPLE.read_bytes()))
    events = trace["traceEvents"]
    repeats = round(megabytes * 1e6 / len(json.dumps(events)))
    with path.open("w") as file:
        file.write(f'{{"deviceProperties": {json.dumps(trace["deviceProperties"])}, "traceEvents": [{{}}')
        for on_host in True, False:
            own = [event for event in events if (event["cat"] == "cpu_op") == on_host]
            for repeat in range(repeats):
                file.write(", " + json.dumps([moved(event, repeat) for event in own])[1:-1])
        file.write("]}")
    return repeats * len(events)


def moved(event: dict, repeat: int) -> dict:
    args = event["args"] | {"External id": event["args"]["External id"] + STEP_IDS * repeat}
    return event | {"ts": round(event["ts"] + STEP_US * repeat, 3), "args": args}


def measure(*arguments: str | Path) -> str:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    peak_mb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    seconds, cpu_seconds = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return f"{seconds:.1f} s ({cpu_seconds:.1f} s of CPU), {peak_mb:.0f} MB"


def main() -> None:
    for megabytes in map(int, sys.argv[1:] or (100, 1000)):
        with tempfile.TemporaryDirectory() as folder:
            count = write_trace(path := Path(folder, "trace.json"), megabytes)
            print(f"{path.stat().st_size / 1e6:,.0f} MB, {count:,} events")
            print("  tilecast diagnose:", measure("-m", "tilecast", "diagnose", path))
            if megabytes <= LOADED_MB:
                print("  json.load:", measure("-c", "import json, sys; json.load(open(sys.argv[1]))", path))


if __name__ == "__main__":
    main()
