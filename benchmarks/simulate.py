"""The time and peak memory of `tilecast simulate`: on a trace, and as the requests grow.

python benchmarks/simulate.py [TRACE]

The trace is by default Azure's 2023 code trace, in ../shared. It runs on Linux and macOS.
"""

import sys
from pathlib import Path

from diagnose import measure

TRACE = Path(__file__).parents[2] / "shared" / "files" / "traces" / "azure_2023_code.csv"
COMMAND = "-m", "tilecast", "simulate", "llama-3.1-8b"
CHAT = "--rate", "10", "--input-len", "lognormal:800:1:16k", "--output-len", "uniform:50:400"


def main() -> None:
    trace = Path(sys.argv[1]) if sys.argv[1:] else TRACE
    print(f"{trace.name}:", measure(*COMMAND, "--trace", trace) if trace.is_file() else "not found")
    for requests in 1000, 10_000, 100_000:
        print(f"{requests:,} requests of chat:", measure(*COMMAND, *CHAT, "--requests", str(requests)))


if __name__ == "__main__":
    main()
