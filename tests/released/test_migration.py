"""GPU files of format version 1 name that release's kernel families, and give stalls in microseconds."""

from pathlib import Path

import pytest

from tilecast import InputError, attention, load_gpu

FAMILIES = (Path(__file__).parent / "families.txt").read_text().split()


@pytest.fixture
def profile(tmp_path):
    def load(text):
        path = tmp_path / "mine.toml"
        path.write_text(f'format_version = 1\nbase = "h100"\n{text}')
        return load_gpu(path)

    return load


@pytest.mark.parametrize("family", FAMILIES)
def test_every_released_familys_table_is_kept(profile, family):
    plain, changed = profile(""), profile(f"[kernels.{family}]\nblock_latency_us = 19\nsetup_us = 77")
    assert (changed.kernels, changed.host) != (plain.kernels, plain.host)


def test_stalls_keep_their_length_at_the_files_own_clock(profile):
    gpu = profile(
        'clock = "1000 MHz"\n[kernels.fa2]\nstep_latency_us = 2\nblock_latency_us = 3\nrefetch_us = 14.2'
    )
    constants = gpu.kernels["fa2"]
    # Two of H100's trips to L2, of 0.142 us each, are now derived for a block.
    assert (constants.step_cycles, constants.block_cycles, constants.code_fetches) == pytest.approx(
        (2000, 2716, 100)
    )
    assert constants.mask_cycles == load_gpu("h100").kernels["fa2"].mask_cycles


def test_a_microsecond_more_of_a_blocks_latency_is_still_a_microsecond(profile):
    short, long = (
        attention(
            gpu=profile(f"[kernels.fa2]\nblock_latency_us = {us}"),
            impl="fa2",
            q_heads=8,
            head_dim=64,
            q_len=128,
        )
        for us in (2, 3)
    )
    assert long.time_us - short.time_us == pytest.approx(1)


def test_a_stall_outside_its_old_bounds_is_still_refused(profile):
    with pytest.raises(InputError, match=r"kernels\.fa2\.step_latency_us"):
        profile("[kernels.fa2]\nstep_latency_us = -1")
