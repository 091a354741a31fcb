"""What the serving libraries are handed. They need a GPU, so stand-ins record their arguments."""

import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from tilecast import load_gpu
from tilecast.validate.measure.serving import flash, layout
from tilecast.validate.measure.serving.shapes import serving_trials
from tilecast.validate.measure.serving.trials import BatchTrial

HEADS = {"q_heads": 8, "kv_heads": 2, "head_dim": 64}


@pytest.fixture
def draw(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(layout, "DEVICE", "cpu")
    return lambda *shape, dtype: torch.empty(shape)


def test_a_gpu_gets_only_the_libraries_that_run_on_it():
    def libraries(gpu):
        return {trial.library for trial in serving_trials(load_gpu(gpu), 0, 1)}

    assert libraries("h100") == {"torch", "FlashAttention-3", "FlashInfer", "vLLM"}
    assert libraries("a100") == {"torch", "FlashInfer"}
    assert libraries("mi300x") == set()


def test_new_tokens_go_to_the_end_of_their_own_pages(draw):
    trial = BatchTrial(impl="fa3", phase="prefill", q_lens=(1, 3), kv_lens=(5, 10), **HEADS)
    batch = layout.Layout(trial.work, page_size=4)
    (_, a, _), (_, b, c) = batch.page_table().tolist()
    assert sorted(batch.page_list().tolist()) == [0, 1, 2, 3, 4]  # 2 pages and 3
    assert batch.new_slots().tolist() == [4 * a, 4 * b + 3, 4 * c, 4 * c + 1]  # keys 4; 7, 8 and 9


def test_fa3_takes_an_uneven_decode_as_a_padded_cache_and_prompts_end_to_end(draw, monkeypatch):
    monkeypatch.setattr(flash, "fa3_interface", lambda: library)
    library = MagicMock()
    for phase in ("decode", "prefill"):
        BatchTrial(impl="fa3", phase=phase, kv_lens=(5, 10), **HEADS).prepare(draw)()
    (_, k, _), options = library.flash_attn_with_kvcache.call_args
    assert (k.shape, options["cache_seqlens"].tolist(), options["num_splits"]) == ((2, 10, 2, 64), [5, 10], 0)
    q, _, _, q_starts, *_ = library.flash_attn_varlen_func.call_args.args
    assert (q.shape, q_starts.tolist()) == ((15, 8, 64), [0, 5, 15])


@pytest.mark.parametrize(("batch", "most_splits"), [(512, 32), (513, 0)])
def test_vllm_caps_the_splits_of_a_step_that_its_graphs_hold(draw, monkeypatch, batch, most_splits):
    ops, kernels = MagicMock(), MagicMock()
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(_custom_ops=ops))
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", kernels)
    trial = BatchTrial(impl="fa3", engine="vllm", phase="decode", batch=batch, kv_len=9, **HEADS)
    for _ in range(2):
        trial.prepare(draw)()
    assert (kernels.get_scheduler_metadata.call_count, ops.reshape_and_cache_flash.call_count) == (1, 2)
    assert kernels.flash_attn_varlen_func.call_args.kwargs["num_splits"] == most_splits


@pytest.mark.parametrize(("cache", "inputs"), [(None, 2), ("warm", 1)])
def test_the_launches_of_a_warm_trial_share_their_inputs(monkeypatch, cache, inputs):
    monkeypatch.setitem(BatchTrial.plans, (None, "fa3"), lambda work, choice: lambda draw: object())
    trial = BatchTrial(impl="fa3", phase="decode", kv_len=77, cache=cache, **HEADS)
    assert len({trial.prepare(None), trial.prepare(None)}) == inputs
