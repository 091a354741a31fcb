"""-o reaches the plots from each way of answering. The figures themselves are tested in tests/plots."""

from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "line", ["gemm --m 1,64 --n 4k --k 4k", "compare gpt2 --gpu h100 --tp 1", "predict timings.csv"]
)
def test_a_figure_is_written_beside_the_answer(tilecast, line):
    Path("timings.csv").write_text("gpu,m,n,k,time_us\nh100,1,4096,4096,14\nh100,64,4096,4096,15\n")
    assert tilecast.json(f"{line} -o figure.svg") == tilecast.json(line)
    assert "<svg" in Path("figure.svg").read_text("utf-8")


def test_what_cannot_be_drawn_is_refused_before_any_output(tilecast):
    Path("shapes.csv").write_text("gpu,m,n,k\nh100,1,8,8\n")
    assert "needs time_us" in tilecast.refusal("predict shapes.csv -o figure.svg")
    assert ".png" in tilecast.refusal("gemm --m 1 --n 8 --k 8 -o figure.txt")
    assert "cannot write" in tilecast.refusal("gemm --m 1,2 --n 8 --k 8 -o missing/figure.svg")
