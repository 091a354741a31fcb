import pytest

import tilecast
from tilecast import plots
from tilecast.cli.app import run
from tilecast.plots.rooflines.ceilings import Ceilings

HEADER = "gpu,impl,phase,batch,q_heads,head_dim,kv_len,time_us\n"


def labels(axes):
    """Each label's text, and the point that it names."""
    return {text.get_text(): text.xy for text in axes.texts if text.get_text()}


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_the_ceilings_and_ridges_are_the_gpus():
    [axes] = plots.roofline(gpus=["a100"]).axes
    named = labels(axes)
    # 108 SMs x 2,048 FLOPs x 1.41 GHz = 312 TFLOP/s, over 2.039 TB/s = 153 FLOPs a byte.
    assert named["153"] == pytest.approx((152.95, 311.87), rel=1e-3)
    # Shared memory gives 128 B a clock, so its ridge is 2,048 / 128.
    assert named["16"][0] == pytest.approx(16)
    achievable = tilecast.load_gpu("a100").measured.hbm_efficiency * 2.039
    assert f"HBM: {achievable:.2f} of 2.04 TB/s" in named
    assert {text.partition(":")[0] for text in named} >= {"L2", "SRAM", "bf16"}


@pytest.mark.parametrize("gpu", tilecast.gpu_names())
def test_every_gpus_achievable_peak_is_below_its_rated_one(gpu):
    for peak in Ceilings(tilecast.load_gpu(gpu), ["bf16", "fp8", "int8", "fp32"]).peaks:
        assert 0.1 * peak.rated < peak.achievable < peak.rated


def test_with_no_flags_it_draws_the_ladder_from_unfused_to_fa3(drawn):
    [axes] = drawn("roofline").axes
    for impl in "unfused", "fa1", "fa2", "fa3":
        estimate = tilecast.attention(
            gpu="h100", impl=impl, phase="prefill", batch=4, q_heads=32, head_dim=128, kv_len=4096
        )
        expected = estimate.flops / estimate.traffic.hbm_bytes, estimate.flops / estimate.time_us / 1e6
        assert labels(axes)[impl] == pytest.approx(expected)


def test_each_gpu_has_a_panel_with_the_variants_that_it_runs(drawn, awkward_gpu):
    path, name = awkward_gpu
    figure = drawn("roofline --batch 8 --kv-heads 8 --gpu", f"a100,mi300x,b200,{path}")
    assert [axes.get_title("left") for axes in figure.axes] == ["A100 SXM 80 GB", "MI300X", "B200", name]
    assert {"ck", "aiter"} <= labels(figure.axes[1]).keys()
    assert "fa4" in labels(figure.axes[2])


def test_a_step_shows_each_operation(drawn):
    [axes] = drawn("roofline llama-3.1-8b --batch 4").axes
    named = {text.rpartition(" ")[0]: spot for text, spot in labels(axes).items()}
    assert named.keys() >= {"attention", "QKV projection", "down projection", "LM head", "element-wise"}
    # Each 2-byte weight does 2 FLOPs for each of 4 tokens.
    assert named["LM head"][0] == pytest.approx(4, rel=0.02)


def test_a_crowded_step_keeps_its_labels_apart(drawn):
    [axes] = drawn("roofline deepseek-v3 --tp 8 --phase prefill").axes
    assert {text.partition(":")[0] for text in labels(axes)} >= {"fp8", "bf16"}
    assert any(text.startswith("other GEMMs") for text in labels(axes))


def test_a_sweep_is_a_trail_in_order(drawn):
    figure = drawn("roofline llama-3.1-8b --batch 64,1,8")
    trail = next(
        line for line in figure.axes[0].lines if line.get_zorder() == 4 and len(line.get_xdata()) == 3
    )
    assert list(trail.get_xdata()) == pytest.approx([1, 8, 64], rel=0.1)
    assert legend(figure)[-2:] == ["from batch 1", "to batch 64"]


def test_measured_rows_are_drawn_at_their_own_time(drawn, tmp_path):
    table = tmp_path / "runs.csv"
    table.write_text(HEADER + "a100,fa2,prefill,1,8,128,1024,100\na100,fa2,prefill,1,8,128,2048,\n")
    figure = drawn("roofline --measured", str(table))
    [axes] = figure.axes
    [ring] = [line for line in axes.lines if line.get_markerfacecolor() == "none"]
    # 4 x 8 heads x 1,024^2 x 128 = 4.295 GFLOP in 100 us.
    assert list(ring.get_ydata()) == pytest.approx([42.95], rel=1e-3)
    assert axes.get_title("left") == "A100 SXM 80 GB"
    assert "fa2 measured" in legend(figure)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("llama-3.1-8b --q-heads 8", "--q-heads is for one attention call"),
        ("--tp 2", "--tp is for a whole model"),
        ("--phase prefill --block-n 1024", "cannot launch"),
        ("--batch 1..100 --kv-len 1..100", "up to 5,000 points"),
        ("--gpu h100 --measured {table}", "no row of arithmetic with a time_us on H100 SXM"),
        ("--gpu mi300x --measured {table}", "line 2: impl fa3 does not run"),
    ],
)
def test_what_cannot_be_drawn_is_one_clear_line(tmp_path, capsys, flags, message):
    table = tmp_path / "runs.csv"
    table.write_text(HEADER + "mi300x,fa3,prefill,1,8,128,1024,100\n")
    words = [word.format(table=table) for word in flags.split()]
    assert run(["roofline", *words, "-o", str(tmp_path / "a.png")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "a.png").exists()
