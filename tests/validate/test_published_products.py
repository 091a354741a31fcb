from statistics import mean

import pytest

from tilecast import load_gpu
from tilecast.grouping import grouped
from tilecast.tables.read import read_rows
from tilecast.validate.datasets.published_products import product_cases

GEMM_TABLE = """gpu,impl,m,n,k,dtype,cache,time_us,source
a100,cublas,1,512,512,bf16,cold,6,aic-sglang
a100,cublas,1,8192,8192,bf16,cold,90,aic-sglang
a100,cublas,1,8192,8192,bf16,cold,80,aic-vllm
a100,cublas,64,64,64,bf16,warm,30,llmcompass
"""


def test_each_sources_quirks_stay_in_the_reader(tmp_path):
    (tmp_path / "gemm.csv").write_text(GEMM_TABLE)
    small, large, unset = product_cases(tmp_path)  # the row that the host's overhead swamps is dropped
    assert (small.fitted, large.fitted, unset.fitted) == (True, True, False)
    assert small.weight < large.weight
    # Six copies of the small weight stay in L2.
    reads = [case.predict(load_gpu("a100")).traffic.hbm_read_bytes for case in (small, large)]
    assert reads == pytest.approx([0, 2 * 8192 * 8192], rel=0.01)


@pytest.fixture(scope="module")
def cases(shared):
    return list(product_cases(shared / "measurements" / "public"))


@pytest.mark.parametrize(
    ("gpu", "label", "limit_pct"),
    [
        ("a100-sxm-80gb", "GEMM bf16, aic-sglang", 8),
        ("mi300x", "GEMM fp16, tunableop", 11),
        ("mi300x", "GEMM bf16, tracelens-sglang", 11),
        ("a100-sxm-80gb", "MoE, aic-sglang", 15),
        ("h100-sxm", "MoE, aic-sglang", 15),
        ("mi300x", "MoE, aiter-tuned", 15),
        ("mi300x", "GEMM fp16, rocm-pr12329-hipblaslt", 5),
        ("a100-sxm-80gb", "allreduce, aic-nccl", 12),
        ("h100-sxm", "allreduce, aic-nccl", 12),
        ("h100-sxm", "allreduce, aic-vllm", 12),
    ],
)
def test_the_shipped_constants_reproduce_the_published_timings(cases, gpu, label, limit_pct):
    chosen = [case for case in cases if (case.gpu, case.label) == (gpu, label)]
    assert (
        100 * mean(abs(case.predict(load_gpu(gpu)).time_us / case.measured_us - 1) for case in chosen)
        < limit_pct
    )


@pytest.mark.parametrize(
    ("table", "limit_pct"),
    [("gemm_quantised", 10), ("gemm_mi300x", 10), ("moe_quantised", 15), ("moe_mi325x", 15)],
)
def test_the_engines_tables_are_predicted_as_they_stand(shared, table, limit_pct):
    rows = read_rows(shared / "measurements" / "public" / "kernels" / f"{table}.csv")
    for its in grouped(
        (row for row in rows if row.measured["time_us"] >= 30), lambda row: row.gpu.name
    ).values():
        assert (
            100 * mean(abs(row.predict(row.gpu).time_us / row.measured["time_us"] - 1) for row in its)
            < limit_pct
        )
