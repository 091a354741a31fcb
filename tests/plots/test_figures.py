import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import tilecast
from tilecast import InputError, plots
from tilecast.cli.app import run

SHAPE = {"q_heads": 32, "kv_heads": 8, "head_dim": 128, "kv_len": 512}
ATTENTION = "attention --q-heads 32 --kv-heads 8 --head-dim 128 --kv-len 512"


def texts(figure):
    return [text.get_text() for text in figure.findobj(Text) if text.get_text()]


def decode(batch, gpu="h100", context=None):
    return tilecast.decode("llama-3.1-8b", gpu=gpu, batch=batch, context=context)


def test_the_check_for_overlaps_finds_them(collisions):
    figure = Figure()
    figure.text(0.5, 0.5, "one")
    figure.text(0.51, 0.5, "two")
    figure.text(0.99, 0.1, "outside")
    assert collisions(figure) == ["outside", ("one", "two")]


def test_one_varying_number_draws_each_gpus_line_in_its_band(drawn):
    figure = drawn("decode llama-3.1-8b --gpu a100,h100 --batch 1..256:x4")
    [axes] = figure.axes
    assert (axes.get_xlabel(), axes.get_ylabel(), axes.get_xscale()) == ("batch", "time (ms)", "log")
    steps = [decode(batch, "a100") for batch in (1, 4, 16, 64, 256)]
    assert list(axes.lines[0].get_ydata()) == pytest.approx([step.time_us / 1000 for step in steps])
    band = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx((steps[0].low_us / 1000, steps[-1].high_us / 1000))
    # 256 sequences of 4,096 tokens at 128 KiB a token are 128 GiB, more than either GPU has.
    assert {"A100 SXM 80 GB", "H100 SXM", "80% range", "does not fit in memory"} <= set(texts(figure))


def test_the_band_of_a_rate_is_the_inverse_of_its_times(drawn):
    [axes] = drawn("decode llama-3.1-8b --batch 1,2 --plot tokens_per_s").axes
    band = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx((1e6 / decode(1).high_us, 2e6 / decode(2).low_us))


def test_a_line_says_where_the_bound_changes(drawn):
    assert any("-bound from" in text for text in texts(drawn("gemm --m 1..4k:x8 --n 8192 --k 8192")))


def test_a_sweep_plots_tflops(drawn):
    [axes] = drawn("gemm --m 1,2 --n 4096 --k 4096 --plot tflops").axes
    assert axes.get_ylabel() == "rate (TFLOP/s)"
    time_us = tilecast.gemm(gpu="h100", m=1, n=4096, k=4096).time_us
    assert axes.lines[0].get_ydata()[0] == pytest.approx(2 * 4096**2 / time_us / 1e6)


def test_a_heat_map_boxes_the_best_cell_that_fits_and_parts_the_bounds():
    cells = {(1, 1): (5, "HBM"), (2, 1): (7, "tensor"), (1, 2): (6, "HBM"), (2, 2): (9, "tensor")}
    readings = [
        plots.Reading(value, x, y, note=note, fits=value < 9) for (x, y), (value, note) in cells.items()
    ]
    figure = plots.heat_map(readings, plots.Input("x"), plots.Input("y"), "rate", best="highest")
    axes = figure.axes[0]
    assert axes.patches[-1].get_xy() == (0.5, -0.5)
    assert [edge.tolist() for edge in axes.collections[-1].get_segments()] == [
        [[0.5, -0.5], [0.5, 0.5]],
        [[0.5, 0.5], [0.5, 1.5]],
    ]
    assert {"HBM", "tensor", "highest that fits"} <= set(texts(figure))


def test_the_command_names_a_heat_maps_bounds(drawn):
    named = texts(drawn("gemm --m 1..8k:x4 --n 4k..32k:x2 --k 4096"))
    assert {"HBM-bound", "tensor-bound", "lowest", "the bound changes"} <= set(named)


def test_two_varying_numbers_draw_a_heat_map(drawn):
    axes, key = drawn("decode llama-3.1-8b --context 1k,2k --batch 1,8,64").axes
    cells = axes.images[0].get_array()
    assert cells.shape == (2, 3)
    assert cells[1, 2] == pytest.approx(decode(64, context=2048).time_us / 1000)
    assert (axes.get_xlabel(), axes.get_ylabel(), key.get_ylabel()) == (
        "batch",
        "context (tokens)",
        "time (ms)",
    )


def test_a_tile_that_cannot_launch_is_a_gap(drawn):
    # Two stages of K and V at 1,024 keys of 128 are 1 MiB of shared memory.
    figure = drawn(f"{ATTENTION} --phase prefill --impl triton --block-m 64,128 --block-n 64,1024")
    assert figure.axes[0].images[0].get_array().mask.tolist() == [[False, False], [True, True]]
    assert "no answer" in texts(figure)


def test_varying_names_draw_bars(drawn):
    [axes] = drawn("decode llama-3.1-8b --gpu a100,h100").axes
    expected = [decode(1, gpu).time_us / 1000 for gpu in ("a100", "h100")]
    assert [bar.get_width() for bar in axes.patches] == pytest.approx(expected)


def test_a_steps_operations_add_up_to_its_time(drawn):
    [axes] = drawn("decode llama-3.1-8b").axes
    assert axes.get_xlabel() == "time (ms)"
    assert sum(bar.get_width() for bar in axes.patches) == pytest.approx(decode(1).time_us / 1000)


def test_a_requests_unlike_steps_are_drawn_as_shares(drawn):
    for axes in drawn("generate llama-3.1-8b --batch 8").axes:
        assert sum(bar.get_width() for bar in axes.patches) == pytest.approx(100)


def test_traffic_has_a_bar_for_each_level(drawn):
    [axes] = drawn(f"{ATTENTION} --batch 8 --plot traffic").axes
    traffic = tilecast.attention(gpu="h100", batch=8, **SHAPE).traffic
    expected = [n / 2**20 for n in (traffic.hbm_bytes, traffic.l2_bytes, traffic.sram_bytes)]
    assert [bar.get_width() for bar in axes.patches] == pytest.approx(expected)


def test_the_memory_budget_fills_the_gpu(drawn):
    [axes] = drawn("memory llama-3.1-8b --batch 8").axes
    assert sum(bar.get_width() for bar in axes.patches) == pytest.approx(81559 / 1024)


def test_the_timeline_shows_idle_sms(drawn):
    # One block for each of 8 KV heads leaves 124 of 132 SMs idle throughout: 94%.
    figure = drawn(f"{ATTENTION} --impl fa2 --splits 1")
    rows = figure.axes[0].images[0].get_array()
    assert len(rows) == 132
    assert (rows == rows[-1, -1]).all(axis=(1, 2)).sum() == 124
    assert "idle for 94%" in " ".join(texts(figure)).replace("\n", " ")


def test_the_timeline_marks_a_last_wave(drawn):
    # 34 x 8 = 272 blocks, where 132 SMs hold 2 each: 8 are left for a second wave.
    figure = drawn(f"{ATTENTION} --impl fa2 --splits 1 --batch 34")
    orange = (figure.axes[0].images[0].get_array() == (0xE6, 0x9F, 0x00)).all(axis=2)
    assert orange.any(axis=1).sum() == 8


def test_latency_against_throughput_stars_each_best_set_up(collisions):
    comparison = tilecast.compare("llama-3.1-8b", gpu=["a100", "h100"], tp=1, max_tpot_ms=30)
    figure = plots.latency_throughput(comparison)
    stars = [tuple(line.get_xydata()[0]) for line in figure.axes[0].lines if line.get_marker() == "*"]
    assert sorted(stars) == sorted((c.best.tpot_ms, c.best.tokens_per_s_per_gpu) for c in comparison.choices)
    assert "target, 30 ms" in texts(figure)
    assert collisions(figure) == []


def test_predicted_against_measured_scores_each_label_and_panel(collisions):
    figure = plots.predicted_against_measured([105, 80, 300], [100, 100, 200], "aab", ["x", "x", "y"])
    # The errors are 5%, 20% and 50%.
    assert {"a: 12.5% on 2 rows", "b: 50.0% on 1 row"} <= set(texts(figure))
    assert "2 rows\nmean absolute error 12.5%\n50% within 10%" in texts(figure)
    assert [axes.get_title("left") for axes in figure.axes] == ["x", "y"]
    assert collisions(figure) == []


@pytest.mark.parametrize("times", [([], []), ([1], [1, 2]), ([1], [0]), ([float("nan")], [1])])
def test_predicted_against_measured_refuses_unsound_times(times):
    with pytest.raises(InputError):
        plots.predicted_against_measured(*times)


def test_one_point_is_still_a_figure(collisions):
    only, x = [plots.Reading(3, 1, span=(2, 4))], plots.Input("x")
    for figure in plots.lines(only, x, "y"), plots.bars(only, "y"), plots.heat_map(only, x, x, "z"):
        assert collisions(figure) == []


def test_names_stay_text(tmp_path, awkward_gpu):
    path, name = awkward_gpu
    title = r"$\nonsense$ " + "\x07<i>"
    plots.save(plots.roofline(gpus=[path], title=title), tmp_path / "odd.svg")
    written = set(ElementTree.parse(tmp_path / "odd.svg").getroot().itertext())
    assert {name, r"$\nonsense$  <i>"} <= written


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("a.SVG", b"<?xml"), ("a.pdf", b"%PDF")])
def test_the_files_name_picks_its_format(tmp_path, name, start):
    plots.save(plots.bars([plots.Reading(1)], "y"), tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_a_failed_write_leaves_the_old_file(tmp_path, full_disk):
    old = tmp_path / "old.png"
    old.write_text("old")
    with full_disk(), pytest.raises(InputError, match=r"cannot write .*old\.png"):
        plots.save(plots.roofline(gpus=["a100"]), old)
    assert old.read_text() == "old"
    assert list(tmp_path.iterdir()) == [old]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("decode llama-3.1-8b -o {}/a.jpg", ".png, .svg or .pdf"),
        ("decode llama-3.1-8b -o {}/absent/a.png", "cannot write"),
        ("decode llama-3.1-8b --plot timeline -o {}/a.png", "choose from operations, traffic"),
        (f"{ATTENTION} --batch 1,2 --plot timeline -o {{}}/a.png", "room for 1 answer"),
    ],
)
def test_a_figure_that_cannot_be_made_is_one_clear_line(tmp_path, capsys, command, message):
    assert run([word.format(tmp_path) for word in command.split()]) == 2
    out, err = capsys.readouterr()
    assert message in err
    assert (out, err.count("\n"), list(tmp_path.iterdir())) == ("", 1, [])


def test_the_users_settings_neither_change_nor_leak_in():
    with matplotlib.rc_context({"font.size": 30, "text.usetex": True}):
        figure = plots.bars([plots.Reading(1, series="a")], "y")
        assert [matplotlib.rcParams[name] for name in ("font.size", "text.parse_math")] == [30, True]
    assert all(text.get_size() < 14 and not text.get_usetex() for text in figure.findobj(Text))


def test_drawing_needs_no_pyplot(tmp_path):
    draw = f"plots.save(plots.roofline(gpus=['a100']), {str(tmp_path / 'a.png')!r})"
    code = f"import sys; from tilecast import plots; {draw}; sys.exit('matplotlib.pyplot' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
