from statistics import mean

import pytest

from tilecast import InputError, load_gpu
from tilecast.validate.datasets.published import published_cases
from tilecast.validate.datasets.published_attention import attention_cases

HEADER = "gpu,impl,phase,batch,q_heads,kv_heads,head_dim,q_len,kv_len,dtype,engine,cache,time_us,source\n"


def test_a_collectors_splits_stay_in_the_reader(tmp_path):
    row = "h100-sxm,fa3,decode,16,4,1,128,1,131071,bf16,vllm,warm,1000,aic-vllm\n"
    (tmp_path / "attention.csv").write_text(HEADER + row)
    as_read, as_collected = published_cases(tmp_path)
    assert (as_read.fitted, as_collected.fitted) == (False, True)
    # An SM's quota is ceil(1.1 x 16 x 1024 / 132) = 137 steps, but 1,093 if there were 8 KV heads.
    splits = [case.predict(load_gpu("h100")).main.launch.splits for case in (as_read, as_collected)]
    assert splits == [8, 1]


def test_a_folder_with_no_table_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no table"):
        published_cases(tmp_path)
    with pytest.raises(InputError, match="not a folder"):
        published_cases(tmp_path / "absent")


@pytest.fixture(scope="module")
def errors_pct(shared):
    errors = {}
    for case in attention_cases(shared / "measurements" / "public"):
        if case.fitted:
            error = 100 * abs(case.predict(load_gpu(case.gpu)).time_us / case.measured_us - 1)
            errors.setdefault((case.gpu, case.label), []).append(error)
    return errors


@pytest.mark.parametrize(
    ("gpu", "label", "limit_pct"),
    [
        *[
            (gpu, f"attention {phase} bf16, aic-{engine}", 8)
            for gpu in ("a100-sxm-80gb", "h100-sxm", "h200")
            for phase in ("prefill", "decode")
            for engine in ("vllm", "sglang")
        ],
        ("mi300x", "attention prefill bf16, aiter-mha", 6),
        *[
            ("b200", f"{call}, {kv_dtype} cache, aic12-{engine}", 10)
            for call in ("attention prefill", "attention decode", "MLA decode")
            for kv_dtype in ("bf16", "fp8")
            for engine in (("sglang",) if "MLA" in call else ("vllm", "sglang"))
        ],
        ("mi300x", "MLA decode, moonmath-mla-aiter", 12),
        ("h100-sxm", "MLA decode, aic-sglang", 7),
        ("h200", "MLA decode, aic-sglang", 7),
    ],
)
def test_the_shipped_constants_follow_the_published_timings(errors_pct, gpu, label, limit_pct):
    assert mean(errors_pct[gpu, label]) < limit_pct
