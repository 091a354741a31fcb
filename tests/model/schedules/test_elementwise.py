import pytest

import tilecast
from tilecast.model.predict import predict
from tilecast.model.workloads import Elementwise

H100 = tilecast.load_gpu("h100")


def test_a_long_pass_streams_its_bytes():
    # Llama-3.1-8B's SiLU-times-up on 4,096 tokens reads two rows of 14,336 values and writes one.
    row_bytes = 4096 * 14336 * 2
    estimate = predict(Elementwise("activation", 4096, 2 * row_bytes, row_bytes), H100)
    assert estimate.traffic.hbm_bytes == 352_321_536
    assert estimate.bound == "hbm"
    assert estimate.time_us == pytest.approx(119, rel=0.08)  # as timed on an H100


def test_a_row_that_is_summed_stays_in_one_block():
    summed, plain = (
        predict(Elementwise("pass", 1, 32768, 32768, reduces=flag), H100) for flag in (True, False)
    )
    assert (summed.main.blocks, plain.main.blocks) == (1, 32768 // 8192)
    assert summed.time_us > plain.time_us
