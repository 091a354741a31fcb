"""Users' tiles, against what Triton 3.9 compiles and what an H100 measured."""

import csv
from pathlib import Path
from statistics import mean

import pytest

import tilecast
from tilecast import CannotLaunchError, InputError
from tilecast.grouping import grouped
from tilecast.tables.read import read_rows
from tilecast.validate.datasets.cases import RECORDED

with (Path(__file__).parent / "triton_figures.csv").open() as file:  # from scripts/triton_figures.py
    FIGURES = list(csv.DictReader(file))
GPUS = sorted({row["gpu"] for row in FIGURES})
LLAMA = {"q_heads": 32, "kv_heads": 8, "head_dim": 128, "q_len": 2048}


def call(gpu="h100", **arguments):
    return tilecast.attention(gpu=gpu, **LLAMA | arguments)


def block(gpu="h100", **arguments):
    """Its threads, registers and shared memory, whether or not it can launch."""
    try:
        return call(gpu, **arguments).main.occupancy
    except CannotLaunchError as refusal:
        return refusal.occupancy


def tile(block_m, block_n, stages, warps=None):
    return {"block_m": block_m, "block_n": block_n, "stages": stages, "warps": warps}


def beside_the_compiler(gpu, **only):
    for row in FIGURES:
        if row["gpu"] == gpu and only.items() <= row.items():
            inputs = {key: row[key] for key in row if key not in ("smem_bytes", "regs", "spills")}
            try:
                yield row, block(**inputs)
            except InputError as error:  # the assembler fails these, and only a sample went that far
                assert "wgmma" in str(error) and not row["regs"]


@pytest.mark.parametrize("gpu", GPUS)
def test_forward_shared_memory_is_the_compilers(gpu):
    pairs = beside_the_compiler(gpu, phase="prefill", dtype="bf16")
    misses = [abs(ours.smem_bytes - int(row["smem_bytes"])) for row, ours in pairs]
    assert len(misses) > 190
    slack = 1024 if gpu == "b200" else 0  # where its barriers fall decides the padding
    assert mean(miss <= slack for miss in misses) >= 0.98


@pytest.mark.parametrize("gpu", ["h100", "mi210", "mi300x"])
def test_backward_shared_memory_is_the_compilers(gpu):
    pairs = list(beside_the_compiler(gpu, phase="backward"))
    assert [ours.smem_bytes for _, ours in pairs] == [int(row["smem_bytes"]) for row, _ in pairs] != []


@pytest.mark.parametrize("gpu", GPUS)
def test_no_tile_that_fits_is_refused_and_few_that_do_not_are_taken(gpu):
    limit = tilecast.load_gpu(gpu).smem_per_block
    verdicts = [
        (int(row["smem_bytes"]) <= limit, ours.blocks_per_sm > 0) for row, ours in beside_the_compiler(gpu)
    ]
    assert (True, False) not in verdicts
    assert verdicts.count((False, True)) <= 0.02 * len(verdicts) < verdicts.count((False, False))


@pytest.mark.parametrize("gpu", sorted({row["gpu"] for row in FIGURES if row["regs"]}))
def test_registers_are_near_the_compilers(gpu):
    # With 32 registers or fewer the assembler has given up, and put everything in local memory.
    pairs = [(int(row["regs"] or 0), ours.regs) for row, ours in beside_the_compiler(gpu)]
    pairs = [(theirs, ours) for theirs, ours in pairs if theirs > 32]
    assert mean(abs(ours / theirs - 1) for theirs, ours in pairs) < (0.07 if gpu == "h100" else 0.15)


@pytest.mark.parametrize(
    ("gpu", "head_dim", "sizes", "smem_bytes"),
    [
        ("rtx-4090", 128, (128, 64, 3), 2 * 128 * (128 + 2 * 2 * 64)),  # Q, and two buffers of K and V
        ("mi300x", 128, (128, 64, 2), 2 * 128 * 2 * 64),  # one buffer, and Q is in registers
        ("a100", 256, (32, 64, 3), 2 * 256 * (32 + 2 * 2 * 64) + 2 * 32 * 64),  # warps exchange P
        ("h100", 128, (128, 64, 3), 2 * 128 * (128 + 3 * 2 * 64)),  # a buffer for each stage
    ],
)
def test_usual_tiles_launch(gpu, head_dim, sizes, smem_bytes):
    assert call(gpu, head_dim=head_dim, **tile(*sizes)).main.launch.smem_bytes == smem_bytes


def test_head_dims_are_padded_to_powers_of_two():
    assert block(head_dim=192, v_head_dim=128, **tile(128, 32, 3)).smem_bytes == 2 * (
        128 * 256 + 3 * 32 * (256 + 128)
    )


def test_a_backward_tile_that_does_not_fit_says_why():
    with pytest.raises(CannotLaunchError, match="B of shared memory, where a block may have 101,376"):
        call("rtx-4090", phase="backward", head_dim=256, **tile(64, 64, 1))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"block_n": 37}, "`block_n` to be a power of two, not 37; try 32 or 64"),
        ({"block_m": 96}, "`block_m` to be a power of two"),
        ({"warps": 3}, "`warps` to be a power of two"),
        ({"block_n": 8}, "`block_n` of at least 16"),
        ({"block_n": 16, "dtype": "fp8"}, "`block_n` of at least 32"),
        ({"block_m": 8, "phase": "backward"}, "`block_m` of at least 16"),
        ({"block_m": 2048, "block_n": 1024}, "1,048,576 scores"),
        ({"head_dim": 256, **tile(256, 32, 1, 16)}, "too few for one wgmma"),
        ({"warps": 64, "block_m": 16}, "2,048 threads"),
    ],
)
def test_what_triton_refuses_is_refused(arguments, reason):
    with pytest.raises(InputError, match=reason):
        call(**arguments)


def test_tiles_under_one_instruction_are_legal_where_triton_pads_them():
    assert block(head_dim=64, **tile(8, 64, 2, 4)).smem_bytes == 18432  # the compiler's figure
    assert call("mi300x", block_n=8).time_us > call("mi300x", block_n=64).time_us


@pytest.mark.parametrize("gpu", tilecast.gpu_names())
@pytest.mark.parametrize("phase", ["prefill", "backward"])
def test_what_the_user_leaves_open_shrinks_to_fit(gpu, phase):
    assert block(gpu, impl="triton", head_dim=256, phase=phase).blocks_per_sm


def test_the_compilers_figures_replace_the_estimates():
    given = call(**tile(64, 64, 2, 4), regs=200, smem_bytes="120KiB").main
    assert (given.launch.regs, given.launch.smem_bytes, given.occupancy.blocks_per_sm) == (200, 122880, 1)
    assert call(**tile(128, 256, 3), smem_bytes=0).impl == "triton"
    with pytest.raises(InputError, match="`smem_bytes` needs `impl` triton"):
        call(impl="fa2", smem_bytes=0)


def test_warps_that_outnumber_the_rows_repeat_the_scores():
    four, eight, sixteen = (call(**tile(64, 64, 3, warps)) for warps in (4, 8, 16))
    assert [one.main.launch.step.exps for one in (four, eight, sixteen)] == [4096, 2 * 4096, 4 * 4096]
    assert 1.3 * four.time_us < eight.time_us < sixteen.time_us / 1.3


def test_each_stage_up_to_three_hides_more_of_the_loads():
    one, two, three = (call(**tile(128, 128, stages, 8)).time_us for stages in (1, 2, 3))
    assert one > 1.1 * two > 1.1 * 1.05 * three


def test_spills_are_reported_and_cost_time():
    crowded, roomy = (call(**tile(128, 128, 3, warps)) for warps in (4, 8))
    assert crowded.to_dict()["spills"] > 100 > roomy.to_dict()["spills"] == 0
    assert crowded.time_us > 1.5 * roomy.time_us
    assert "spills about" in crowded.explain()


def test_a_count_of_registers_under_the_estimate_spills_only_if_the_sums_cannot_fit():
    assert block(**tile(64, 64, 3, 4)).regs > 160 > 64 + 32 > 80  # a thread's output and scores
    assert [call(**tile(64, 64, 3, 4), regs=regs).main.launch.spills > 0 for regs in (160, 80)] == [
        False,
        True,
    ]


def test_backward_issues_seven_products_where_five_are_useful():
    backward = call(phase="backward", **tile(64, 128, 2, 8))
    launch = backward.main.launch
    assert launch.step_count * launch.step.tensor_flops == pytest.approx(7 / 5 * backward.flops)


def test_the_first_ranked_tile_is_near_the_fastest_that_was_measured():
    rows = [row for row in read_rows(RECORDED / "h100-sxm/attention-tiles.csv") if "time_us" in row.measured]
    losses = []
    for sweep in grouped(rows, lambda row: (row.arguments["head_dim"], row.arguments["causal"])).values():
        first = min(sweep, key=lambda row: row.predict(row.gpu).time_us)
        losses.append(first.measured["time_us"] / min(row.measured["time_us"] for row in sweep) - 1)
    assert len(losses) == 6 and mean(losses) < 0.04


def test_the_tile_order_decides_what_amds_private_caches_keep():
    shape = {"q_heads": 128, "kv_heads": 128, "q_len": 131072}
    swizzled, across = (call("mi300x", **shape, tile_order=order) for order in ("swizzled", "block-first"))
    assert swizzled.traffic.l2_hit_rate > 0.9 > 0.05 > across.traffic.l2_hit_rate
    assert across.time_us > 1.1 * swizzled.time_us
