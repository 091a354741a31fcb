import csv
from pathlib import Path

import pytest

from tilecast import InputError, load_gpu
from tilecast.cli.app import run
from tilecast.validate.datasets.cases import RECORDED
from tilecast.validate.measure.product_trials import product_trials
from tilecast.validate.measure.table_trials import read_trials

H100 = load_gpu("h100")


@pytest.mark.parametrize(
    ("gpu", "impls"),
    [
        ("h100", {"cublas", "cutlass", "deepgemm", "machete", "marlin", "triton"}),
        ("a100", {"marlin", "triton"}),
        ("mi300x", set()),
    ],
)
def test_a_gpu_gets_the_kernels_that_it_can_run(gpu, impls):
    trials = product_trials(load_gpu(gpu), 0, 3)
    assert (
        {trial.predict(load_gpu(gpu)).impl for trial in trials} == {trial.impl for trial in trials} == impls
    )


@pytest.mark.parametrize(("libraries", "timed"), [(("vLLM",), True), ((), False)])
def test_validate_times_vllms_kernels_where_it_is_installed(card, capsys, libraries, timed):
    card.libraries = libraries
    assert run(["validate", "-o", "run"]) == 0
    output = capsys.readouterr().out
    assert "cublas GEMM, block-scaled fp8" in output
    assert ("machete GEMM" in output, "marlin experts" in output, Path("run/experts.csv").exists()) == 3 * (
        timed,
    )


@pytest.mark.parametrize("table", ["gemm-quantised", "gemm-scaled", "experts"])
def test_a_recorded_table_can_be_timed_again(table):
    path = RECORDED / "h100-sxm" / f"{table}.csv"
    with path.open(newline="") as file:
        for row, trial in zip(csv.DictReader(file), read_trials(path, H100), strict=True):
            assert all(row[name] == str(cell or "") for name, cell in trial.cells.items() if name in row)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("m,n,k,dtype,engine\n1,512,512,fp8,sglang", "cutlass in sglang .* cannot be timed here"),
        ("m,n,k,dtype,scales,cache\n1,512,512,fp8,channel,warm", "only a cold one"),
        ("tokens,hidden,inter,experts,topk,engine,routing\n1,512,512,8,2,vllm,balanced", "uniform"),
    ],
)
def test_a_row_that_would_be_timed_as_something_else_is_refused(tmp_path, table, message):
    (path := tmp_path / "rows.csv").write_text(table)
    with pytest.raises(InputError, match=message):
        read_trials(path, H100)
