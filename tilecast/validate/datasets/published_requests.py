"""Other people's timings of whole requests, which set the serving engines' fixed costs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tilecast.hw_profiles import Gpu
from tilecast.tables.read import Row, read_rows
from tilecast.validate.datasets.cases import request_time
from tilecast.validate.fit.solver import Case

# Older engines, whose host took longer over a step than today's: scored, but they steer no constant.
SUPERSEDED = ("anl-bench", "rocm-vllm-2025-04")
# Its rows name no cache type, but start to queue just where a 16-bit cache would be full.
UNSTATED_KV_DTYPES = {"aic-serving": "bf16"}


def request_cases(folder: Path) -> Iterator[Case]:
    """The folder's end_to_end.csv: a serving row's TPOT, and a static row's latency."""
    if (path := folder / "end_to_end.csv").is_file():
        for row in read_rows(path):
            if row.gpu and row.measured.keys() & {"tpot_ms", "latency_s"}:
                yield _case(row, row.gpu)


def _case(row: Row, gpu: Gpu) -> Case:
    source = row.cells["source"]
    if kv_dtype := UNSTATED_KV_DTYPES.get(source):
        row = replace(row, arguments={"kv_dtype": kv_dtype, **row.arguments})
    key, title = ("tpot_ms", "TPOT") if "tpot_ms" in row.measured else ("latency_s", "latency")
    # An engine whose cache overflows runs fewer requests at once than the row says.
    fitted = source not in SUPERSEDED and row.predict(gpu).fits
    fold = f"{row.arguments['batch']:06}"
    return Case(gpu.name, *request_time(row, key), f"{title}, {source}", fold, "published", fitted)
