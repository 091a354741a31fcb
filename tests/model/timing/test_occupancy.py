import csv
from pathlib import Path

import pytest

from tilecast import occupancy


def test_every_case_of_the_vendors_rules():
    with (Path(__file__).parent / "occupancy_cases.csv").open() as file:
        cases = list(csv.DictReader(file))
    assert len(cases) == 344
    for case in cases:
        found = occupancy(
            gpu=case["gpu"], **{key: int(case[key]) for key in ("threads", "regs", "smem_bytes")}
        )
        assert (found.blocks_per_sm, found.limiter) == (int(case["blocks_per_sm"]), case["limiter"]), case
        assert bool(found.reason) == (found.blocks_per_sm == 0), case


def test_occupancy_is_resident_over_possible_warps():
    # 255 registers round up to 256, so a sub-partition holds 2 warps and the SM 8 of its 64.
    assert occupancy(gpu="h100", threads=128, regs=255, smem_bytes=65536).occupancy == 8 / 64


@pytest.mark.parametrize(("regs", "waves_per_simd"), [(96, 16), (120, 12), (256, 5)])
def test_rdna3_allots_registers_in_24s(regs, waves_per_simd):
    # A block of 128 threads puts one wave on each of the 4 SIMDs.
    assert occupancy(gpu="rx-7900-xtx", threads=128, regs=regs).blocks_per_sm == waves_per_simd
