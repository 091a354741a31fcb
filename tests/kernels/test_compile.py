"""Every kernel compiles with no GPU, and needs what its schedule says that it needs."""

import subprocess
import sys

import pytest

from tilecast.hw_profiles import load_gpu
from tilecast.kernels import (
    combine,
    compiler,
    flash_mma,
    flash_wgmma,
    flat_gemm,
    gemv,
    layer_ops,
    naive,
    paged,
    paged_combine,
    rope,
    split_kv,
    tiled,
)
from tilecast.kernels.variants import variants
from tilecast.model.schedules.own.paged import paged_tiles
from tilecast.model.schedules.own.tiles import LINEAR_TILES, CombineTiles, choices
from tilecast.model.timing.occupancy import occupancy_of

A100, H100 = (8, 0), (9, 0)
MMA = flash_mma.build(choices("mma", 128)[0])
COMBINE = combine.build(CombineTiles(64))
# One variant of each kernel, and an instruction without which it would not be that kernel.
KERNELS = [
    (naive.build(choices("naive", 64)[0])[0], "fma.rn.f32"),
    (tiled.build(choices("tiled", 64)[0]), "ex2.approx"),
    (MMA, "mma.sync.aligned.m16n8k16.row.col.f32.bf16"),
    (flash_wgmma.build(choices("wgmma", 128)[0]), "wgmma.mma_async"),
    (split_kv.build(choices("split-kv", 128)[0], False, False), "cp.async.cg"),
    (split_kv.build(choices("unified-max", 64)[1], True, True), "vote.sync"),
    (paged.build(paged_tiles(128, 4, 1)[0]), "prmt.b32"),
    (gemv.build(LINEAR_TILES["gemv"][0]), "ld.global.L1::no_allocate"),
    (flat_gemm.build(LINEAR_TILES["flat-double"][0]), "ldmatrix"),
]


def assert_matches_its_schedule(kernel):
    tiles = kernel.variant[0]
    binary = compiler.assemble(compiler.to_ptx(kernel, "bf16", H100), H100)
    assert "Performance Loss" not in binary.report  # as when wgmma is serialised
    assert binary.stack_bytes <= 64  # a few spills, but no array in local memory
    assert binary.regs == pytest.approx(tiles.regs, abs=16)  # CUDA versions differ a little
    smem_bytes = binary.static_smem_bytes + kernel.smem_bytes
    if kernel.name != "naive_scores":  # the schedule's figure is for the softmax
        assert smem_bytes == tiles.smem_bytes
    compiled, scheduled = (
        occupancy_of(load_gpu("h100"), kernel.threads, regs, smem_bytes).blocks_per_sm
        for regs in (binary.regs, tiles.regs)
    )
    assert compiled == pytest.approx(scheduled, rel=0.25)


@pytest.mark.parametrize(("kernel", "instruction"), KERNELS, ids=[kernel.name for kernel, _ in KERNELS])
def test_a_kernel_matches_its_schedule(kernel, instruction):
    assert instruction in compiler.to_ptx(kernel, "bf16", H100)
    assert_matches_its_schedule(kernel)


def test_the_small_kernels_compile():
    _, softmax, output = naive.build(choices("naive", 64)[0])
    for kernel in (softmax, output, COMBINE, rope.build(64)):
        binary = compiler.assemble(compiler.to_ptx(kernel, "fp16", H100), H100)
        assert binary.stack_bytes == 0
        # The softmax keeps a maximum and a total for each of 64 threads.
        assert binary.static_smem_bytes == (2 * 4 * 64 if kernel is softmax else 0)


def test_the_decoders_small_kernels_compile_for_a100():
    norm, rotation = layer_ops.build_add_norm(1), layer_ops.build_rope(64)
    for kernel in (layer_ops.EMBED, layer_ops.SWIGLU, norm, rotation, paged_combine.build(64)):
        assert compiler.assemble(compiler.to_ptx(kernel, "fp16", A100), A100).stack_bytes == 0


def test_the_mma_kernel_compiles_for_a100_in_fp16():
    ptx = compiler.to_ptx(MMA, "fp16", A100)
    assert "m16n8k16.row.col.f32.f16.f16" in ptx
    assert compiler.assemble(ptx, A100).cubin.startswith(b"\x7fELF")


def test_every_variant_has_its_own_place_in_the_cache():
    kernels = variants(H100)
    assert len({(kernel.name, repr(kernel.variant)) for kernel in kernels}) == len(kernels)
    assert "flash_wgmma" not in {kernel.name for kernel in variants(A100)}


def test_machine_code_is_kept_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    bf16, fp16 = (compiler.cached_cubin(COMBINE, dtype, H100) for dtype in ("bf16", "fp16"))
    assert bf16 != fp16
    monkeypatch.setattr(compiler, "assemble", None)
    assert compiler.cached_cubin(COMBINE, "bf16", H100) == bf16


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert compiler.cached_cubin(COMBINE, "bf16", H100).startswith(b"\x7fELF")


def test_importing_the_kernels_does_not_import_torch():
    code = "import sys; sys.modules['torch'] = None; import tilecast.kernels"
    subprocess.run([sys.executable, "-c", code], check=True)
