import gzip
from pathlib import Path
from xml.etree import ElementTree

import pytest

import tilecast
from tilecast import plots
from tilecast.cli.app import run
from tilecast.plots.rooflines.ceilings import SHADES, Ceilings

SAMPLES = Path(__file__).parents[1] / "tables" / "profiles" / "samples"
HEADER = "gpu,impl,phase,batch,q_heads,head_dim,kv_len,time_us\n"


def labels(axes):
    """Each label's text, and the point that it names."""
    return {text.get_text(): text.xy for text in axes.texts if text.get_text()}


def dots(axes):
    """Each marker's place, and the colours of its face and its edge."""
    return [
        (tuple(spot), line.get_markerfacecolor(), line.get_markeredgecolor())
        for line in axes.lines
        if line.get_linestyle() == "None"
        for spot in line.get_xydata()
    ]


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_the_ceilings_and_ridges_are_the_gpus():
    [axes] = plots.roofline(gpus=["a100"]).axes
    named = labels(axes)
    # 108 SMs x 2,048 FLOPs x 1.41 GHz = 312 TFLOP/s, over 2.039 TB/s = 153 FLOPs a byte.
    assert named["153"] == pytest.approx((152.95, 311.87), rel=1e-3)
    # Shared memory gives 128 B a clock, so its ridge is 2,048 / 128.
    assert named["16"][0] == pytest.approx(16)
    assert "HBM: 2.04 TB/s" in named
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


def test_a_point_has_the_colour_of_the_roof_that_it_is_read_against(drawn):
    [axes] = drawn("roofline --impl fa2 --levels all").axes
    estimate = tilecast.attention(
        gpu="h100", impl="fa2", phase="prefill", batch=4, q_heads=32, head_dim=128, kv_len=4096
    )
    traffic, slopes = estimate.traffic, {line.get_color(): line.get_xydata()[0] for line in axes.lines[:3]}
    levels = {
        "HBM": (traffic.hbm_bytes, 3.35),
        "L2": (traffic.l2_bytes, 16.7),
        "SRAM": (traffic.sram_bytes, 33.5),
    }
    for level, (moved, rate) in levels.items():
        [(x, _)] = [spot for spot, *shades in dots(axes) if SHADES[level] in shades]
        assert x == pytest.approx(estimate.flops / moved)
        assert slopes[SHADES[level]][1] / slopes[SHADES[level]][0] == pytest.approx(rate, rel=0.01)


def test_by_default_a_call_has_two_points_at_most_and_mi300x_its_infinity_cache(drawn):
    h100, mi300x = drawn("roofline --gpu h100,mi300x --impl triton").axes
    assert len(dots(h100)) <= 2
    assert "Infinity Cache: 17.2 TB/s" in labels(mi300x)
    assert not any("Infinity" in text for text in labels(h100))


def test_an_extrapolated_point_is_hollow(drawn):
    figure = drawn("roofline --impl fa2 --levels hbm --set sms=132,64")
    assert [face for _, face, _ in dots(figure.axes[1])] == ["white"]
    [(_, face, _)] = dots(drawn("roofline --impl fa2 --levels hbm").axes[0])
    assert face == SHADES["HBM"]
    assert "extrapolated" in legend(figure)


def test_a_steps_gemms_that_would_form_a_blob_are_one_point(drawn):
    for axes in drawn("roofline llama-3.1-8b --gpu a100,h100,mi300x --batch 32").axes:
        named = {text.rpartition(" ")[0]: spot for text, spot in labels(axes).items()}
        assert named.keys() >= {"attention", "element-wise"}
        assert len(dots(axes)) <= 5
        # Each 2-byte weight does 2 FLOPs for each of 32 tokens.
        assert next(x for name, (x, _) in named.items() if "GEMMs" in name) == pytest.approx(32, rel=0.05)


def test_a_crowded_step_keeps_its_labels_apart(drawn):
    [axes] = drawn("roofline deepseek-v3 --tp 8 --phase prefill").axes
    assert {text.partition(":")[0] for text in labels(axes)} >= {"fp8", "bf16"}
    assert any(text.startswith("routed experts") for text in labels(axes))
    assert len(dots(axes)) <= 6


def test_a_sweep_is_a_trail_in_order(drawn):
    figure = drawn("roofline llama-3.1-8b --batch 64,1,8")
    trail = next(line for line in figure.axes[0].lines if len(line.get_xdata()) == 3)
    assert list(trail.get_xdata()) == pytest.approx([1, 8, 64], rel=0.1)
    assert legend(figure)[-2:] == ["from batch 1", "to batch 64"]


def test_measured_rows_are_drawn_at_their_own_time(drawn, tmp_path):
    table = tmp_path / "runs.csv"
    table.write_text(HEADER + "a100,fa2,prefill,1,8,128,1024,100\na100,fa2,prefill,1,8,128,2048,\n")
    figure = drawn("roofline --measured", str(table))
    [axes] = figure.axes
    [((_, height), *_)] = dots(axes)
    # 4 x 8 heads x 1,024^2 x 128 = 4.295 GFLOP in 100 us.
    assert height == pytest.approx(42.95, rel=1e-3)
    assert axes.get_title("left") == "A100 SXM 80 GB"
    assert "fa2 measured" in legend(figure)


def test_a_measurement_above_its_roof_draws_a_warning(drawn, tmp_path, capsys):
    table = tmp_path / "runs.csv"
    for time_us, warned in (100, False), (10, True):
        table.write_text(HEADER + f"a100,fa2,prefill,1,8,128,1024,{time_us}\n")
        assert ("above its roof: check it" in legend(drawn("roofline --measured", str(table)))) == warned
        # 429 TFLOP/s against 312.
        assert ("138% of A100 SXM 80 GB's bf16 roof" in capsys.readouterr().err) == warned


def test_a_trace_is_drawn_on_its_own_gpu_at_its_measured_times(drawn):
    figure = drawn("roofline --from", str(SAMPLES / "llama.json.gz"))
    [axes] = figure.axes
    assert axes.get_title("left") == "H200"
    # Two calls of 2 x 4 x 32 heads x 2,048 x 2,049 x 128 FLOPs took 526 us.
    assert labels(axes)["cudnn_attention 3%"][1] == pytest.approx(523, rel=0.01)
    assert "no FLOPs: bandwidth only" in legend(figure)


@pytest.mark.parametrize("name", ["ncu-details", "ncu-raw", "ncu-set-raw"])
def test_counters_give_a_kernel_its_measured_intensity(drawn, name):
    [axes] = drawn("roofline --from", str(SAMPLES / f"{name}.csv.gz")).axes
    [spot] = [spot for text, spot in labels(axes).items() if text.startswith("flash_fwd_kernel")]
    # 36.9 GFLOP over 20 MB, in about 170 us.
    assert spot == pytest.approx((1830, 217), rel=0.03)


def test_kernels_with_no_flops_are_drawn_by_their_bandwidth(drawn, capsys):
    [axes] = drawn("roofline --from", str(SAMPLES / "ncu-llama-details.csv.gz")).axes
    assert [x for (x, _), *_ in dots(axes)] == pytest.approx([0.01] * len(dots(axes)))
    assert dots(axes)
    assert "ncu --csv --metrics" in capsys.readouterr().err


def test_a_kernels_name_stays_text(tmp_path):
    name, profile, figure = "<b>$x^2$ & </svg>", tmp_path / "profile.csv", tmp_path / "a.svg"
    text = gzip.decompress((SAMPLES / "ncu-details.csv.gz").read_bytes()).decode()
    profile.write_text(text.replace("nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_NNT", name))
    assert run(["roofline", "--from", str(profile), "-o", str(figure)]) == 0
    assert f"{name} 13%" in ElementTree.parse(figure).getroot().itertext()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("llama-3.1-8b --q-heads 8", "--q-heads is for one attention call"),
        ("--levels l3", "unknown --levels"),
        ("--from {table}", "neither a torch.profiler trace nor"),
        ("--from {table} --gpu a100,h100", "drawn on one GPU"),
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
