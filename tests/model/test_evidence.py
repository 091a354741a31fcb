"""A label follows the kernel, engine, GPU and kind of shape that were timed."""

import pytest

from tilecast import attention, generate, load_gpu
from tilecast.hw_profiles.families import extrapolated

PREFILL = {"q_heads": 32, "kv_heads": 8, "head_dim": 128, "q_len": 2048, "causal": True}


@pytest.mark.parametrize(
    ("gpu", "changes", "evidence"),
    [
        ("h100", {"impl": "fa2"}, "measured"),
        ("h100", {"impl": "fa2", "engine": "vllm"}, "extrapolated"),
        ("h100", {"impl": "fa2", "head_dim": 160}, "extrapolated"),
        ("h100", {"impl": "fa3"}, "measured"),
        ("h100", {"impl": "fa3", "engine": "sglang"}, "published"),
        ("h100", {"impl": "fa3", "engine": "sglang", "head_dim": 64}, "extrapolated"),
        ("h100", {"impl": "fa3", "page_size": 16}, "extrapolated"),
        ("h100-pcie", {"impl": "fa3"}, "extrapolated"),
        ("a100", {"engine": "vllm"}, "published"),
        ("a100", {"impl": "cudnn"}, "extrapolated"),  # it borrows FA2's schedule, but not its timings
    ],
)
def test_the_label(gpu, changes, evidence):
    assert attention(gpu=gpu, **PREFILL | changes).evidence == evidence


def test_an_unseen_kernel_and_an_unseen_gpu_have_the_ranges_that_leaving_them_out_gave():
    kernel, gpu = attention(gpu="h100", **PREFILL, impl="fa1"), attention(gpu="rtx-3090", **PREFILL)
    assert kernel.high_us / kernel.time_us == pytest.approx(extrapolated("kernel").high)
    assert gpu.high_us / gpu.time_us == pytest.approx(extrapolated("gpu").high)


def test_a_released_files_accuracy_still_covers_its_whole_kind(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('base = "h100"\n[accuracy.fa3]\nprefill = {evidence = "measured", low = 0.9, high = 1.2}')
    estimate = attention(gpu=load_gpu(path), **PREFILL, engine="sglang")
    assert (estimate.evidence, estimate.high_us) == ("measured", pytest.approx(1.2 * estimate.time_us))


def test_a_pipeline_is_extrapolated_although_its_kernels_were_timed():
    plain, piped = (generate("llama-3.1-8b", gpu="h100", pp=pp, batch=4) for pp in (1, 2))
    assert (plain.evidence, piped.evidence, piped.weakest) == ("measured", "extrapolated", ("the pipeline",))
