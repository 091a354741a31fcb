"""The CPU time to size one GPU's fleet, start-up included, against its target of 30 s.

python benchmarks/fleet.py [NAME ...]

The trace is Azure's 2023 code trace, in ../shared. It runs on Linux and macOS.
"""

import os
import subprocess
import sys
from pathlib import Path

TRACE = Path(__file__).parents[2] / "shared" / "files" / "traces" / "azure_2023_code.csv"
TARGETS = "--max-ttft-ms", "2000", "--max-itl-ms", "100"
CHAT = "--rate 40 --input-len lognormal:1000:0.8:16k --output-len lognormal:200:0.6:2k --prefix-len 500"
QUESTIONS = {
    **{
        f"qwen3-{gpu}": f"qwen3-235b-a22b --weight-dtype fp8 --gpu {gpu} {CHAT}".split()
        for gpu in ("h100", "h200", "mi300x")
    },
    "deepseek": ["deepseek-v3", "--gpu", "h100", "--rate", "10", "--input-len", "2k", "--output-len", "500"],
    "large": ["llama-3.1-70b", "--gpu", "h100", "--rate", "500", "--input-len", "2k"],
    "trace": ["llama-3.1-8b", "--gpu", "h100", "--rate", "30", "--trace", str(TRACE)],
}


def main() -> None:
    for name in sys.argv[1:] or QUESTIONS:
        if name == "trace" and not TRACE.is_file():
            print(f"{name}: {TRACE.name} was not found")
            continue
        before = os.times()
        words = [sys.executable, "-m", "tilecast", "compare", *QUESTIONS[name], *TARGETS]
        answer = subprocess.run(words, check=True, capture_output=True, text=True).stdout
        after = os.times()
        seconds = after.children_user + after.children_system - before.children_user - before.children_system
        print(f"{name}: {seconds:.1f} s.", *answer.partition("\n\n")[0].split(), flush=True)


if __name__ == "__main__":
    main()
