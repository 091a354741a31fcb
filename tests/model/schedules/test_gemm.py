import itertools
import random

import pytest

import tilecast
from tilecast.hw_profiles.architectures import ARCHITECTURES
from tilecast.model.predict import predict
from tilecast.model.schedules.gemm.tiles import Tile, choose_tile
from tilecast.model.workloads import Gemm

FORMATS = [("bf16", "bf16"), ("fp8", "fp8"), ("int8", "int8"), ("fp4", "fp4"), ("fp32", "fp32")]
FORMATS += [("bf16", "fp8"), ("bf16", "int4"), ("bf16", "fp4"), ("fp8", "int4"), ("int4", "fp32")]


def gemm(m, n, k, gpu="h100", **options):
    return tilecast.gemm(gpu=gpu, m=m, n=n, k=k, **options)


@pytest.mark.parametrize(
    ("m", "n", "k", "tile"),
    [  # as cuBLAS's kernel names give them on an H100
        (1, 8192, 8192, Tile(8, 64)),  # 128 tiles nearly fill 132 SMs
        (8, 512, 4096, Tile(8, 64, splits=3)),  # 8 tiles do not, so K is split
        (1273, 4096, 11008, Tile(160, 256)),  # 8 x 16 tiles make one wave, where 128 rows would make two
    ],
)
def test_tiles_are_those_that_cublas_picks(m, n, k, tile):
    assert choose_tile(ARCHITECTURES["hopper"].gemm, 132, 160 * 256, 1, m, n, k // 64) == tile


def test_a_decode_product_streams_its_weight_once():
    estimate = gemm(1, 8192, 8192)
    assert estimate.bound == "hbm"
    assert estimate.traffic.hbm_read_bytes == 2 * (8192 * 8192 + 8192)
    assert estimate.time_us == pytest.approx(46.1, rel=0.08)  # as recorded


def test_a_large_product_is_bound_by_the_tensor_cores():
    estimate = gemm(8192, 8192, 8192)
    assert estimate.bound == "tensor"
    assert estimate.time_us == pytest.approx(1398, rel=0.08)  # as recorded


def test_a_split_writes_fp32_parts_for_a_second_launch():
    product, total = gemm(8, 512, 4096).launches
    assert product.launch.operands[-1].bytes == total.launch.operands[0].bytes == 3 * 8 * 512 * 4
    assert total.launch.auxiliary
    assert product.blocks == 8 * 3


def test_a_coarse_menu_pads_one_extra_row_to_a_whole_tile():
    def cost_of_a_row(gpu):
        return gemm(257, 65536, 8192, gpu).time_us / gemm(256, 65536, 8192, gpu).time_us

    assert cost_of_a_row("a100") > 1.2  # powers of two: 256 rows become at least 320
    assert cost_of_a_row("h100") < 1.1  # multiples of 8


def test_a_batch_fills_the_gpu_where_one_product_cannot():
    h100 = tilecast.load_gpu("h100")
    one, many = (predict(Gemm(128, 128, 512, batch=batch), h100) for batch in (1, 128))
    assert many.flops == 128 * one.flops
    assert many.time_us < 10 * one.time_us


@pytest.mark.parametrize("gpu", ["a100", "h100", "mi300x"])
def test_quantised_weights_speed_up_decode_but_not_prefill(gpu):
    def speedup(m):
        return gemm(m, 28672, 8192, gpu).time_us / gemm(m, 28672, 8192, gpu, weight_dtype="int4").time_us

    assert 2.5 < speedup(2) < 2 / 0.52  # at most the ratio of the bytes
    assert 0.7 < speedup(8192) < 1.1


def test_fp8_runs_in_16_bits_on_a_gpu_without_it():
    assert gemm(4096, 4096, 4096, "a100", dtype="fp8").main.launch.dtype == "bf16"
    assert gemm(4096, 4096, 4096, "a100", dtype="int8").main.launch.dtype == "int8"
    assert gemm(4096, 4096, 4096, "h100", dtype="fp8").main.launch.dtype == "fp8"


def test_weight_only_products_claim_no_evidence():
    assert gemm(16, 4096, 4096, weight_dtype="fp8").evidence == "extrapolated"


def test_any_vendor_name_selects_the_gpus_own_library():
    assert gemm(16, 4096, 4096, "mi300x", impl="cublas").impl == "hipblaslt"
    assert gemm(16, 4096, 4096, "h100", impl="rocblas").impl == "cublas"


@pytest.mark.parametrize("gpu", tilecast.gpu_names())
def test_no_size_or_format_beats_the_ideal(gpu):
    draw = random.Random(0)
    corners = list(itertools.product((1, 4_000_000), repeat=3))
    shapes = corners + [[round(2 ** draw.uniform(0, 18)) for _ in "mnk"] for _ in range(20)]
    for shape, (dtype, weight_dtype) in itertools.product(shapes, FORMATS):
        estimate = gemm(*shape, gpu, dtype=dtype, weight_dtype=weight_dtype)
        assert estimate.ideal_us <= estimate.time_us < float("inf"), (shape, dtype, weight_dtype)


@pytest.mark.parametrize("figure", ["hbm_bandwidth", "l2_bandwidth", "tensor_rate"])
def test_a_faster_part_keeps_the_kernel_and_never_slows_it(figure):
    draw, faster = random.Random(1), tilecast.load_gpu("h100", {figure: "2x"})
    for _ in range(50):
        shape = [round(2 ** draw.uniform(0, 15)) for _ in "mnk"]
        before, after = gemm(*shape), gemm(*shape, faster)
        assert after.main.launch == before.main.launch
        assert after.time_us <= before.time_us


@pytest.mark.parametrize("smaller", [{"sms": "1"}, {"smem_per_block": "16KiB"}, {"register_file": "128KiB"}])
def test_tiles_shrink_to_fit_a_smaller_gpu(smaller):
    assert (
        gemm(4096, 4096, 4096, tilecast.load_gpu("h100", smaller)).time_us > gemm(4096, 4096, 4096).ideal_us
    )
