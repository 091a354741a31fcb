"""What the public calls refuse, and what they launch, with stand-ins for torch and the GPU."""

import math
import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest

from tilecast import kernels
from tilecast.errors import InputError
from tilecast.kernels import checks, combine, driver, flash_mma, flash_wgmma, flat_gemm, gemv, rope, split_kv

H100 = driver.Device(0, "NVIDIA H100 80GB HBM3", (9, 0), 132, 232448)
A10 = driver.Device(0, "NVIDIA A10", (8, 6), 72, 101376)
T4 = driver.Device(0, "Tesla T4", (7, 5), 40, 65536)


@dataclass(frozen=True)
class Tensor:
    shape: tuple
    dtype: str = "torch.bfloat16"
    strides: tuple = ()
    start: int = 0
    is_cuda: bool = True
    requires_grad: bool = False
    device = SimpleNamespace(index=0)

    ndim = property(lambda self: len(self.shape))
    itemsize = property(lambda self: 4 if self.dtype == "torch.float32" else 2)

    def __len__(self):
        return self.shape[0]

    def stride(self, axis):
        return self.strides[axis] if self.strides else math.prod(self.shape[axis:][1:])

    def data_ptr(self):
        return self.start

    def new_empty(self, shape, dtype=None):
        return Tensor(tuple(shape), dtype or self.dtype)


Q, KV = Tensor((2, 300, 8, 128)), Tensor((2, 500, 2, 128))


@pytest.fixture
def gpu(monkeypatch):
    """Keeps each launch's kernel and grid."""
    state = SimpleNamespace(device=H100, launches=[])
    torch = SimpleNamespace(is_grad_enabled=lambda: True, float32="torch.float32", uint8="torch.uint8")
    monkeypatch.setitem(sys.modules, "torch", torch)
    for module in (checks, flash_wgmma):
        monkeypatch.setattr(module, "device_at", lambda _: state.device)
    monkeypatch.setattr(flash_wgmma, "tensor_map", lambda *_: b"")
    for module in (combine, flash_mma, flash_wgmma, flat_gemm, gemv, rope, split_kv):
        monkeypatch.setattr(
            module, "launch", lambda kernel, grid, *_, **__: state.launches.append((kernel, grid))
        )
    return state


def launched(gpu):
    return [(kernel.name, grid) for kernel, grid in gpu.launches]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"q": [1.0]}, "`q` must be a torch tensor on an NVIDIA GPU"),
        ({"k": replace(KV, is_cuda=False)}, "`k` must be a torch tensor on an NVIDIA GPU"),
        ({"q": Tensor((300, 8, 128))}, r"must be \[batch, length, heads, head_dim\]"),
        ({"q": Tensor((2, 0, 8, 128))}, "each axis of `q` must be from 1"),
        ({"q": replace(Q, dtype="torch.float32")}, "bfloat16 or float16"),
        ({"v": replace(KV, dtype="torch.float16")}, "`v` is torch.float16"),
        ({"q": replace(Q, strides=(614400, 2048, 256, 2))}, "contiguous last axis"),
        ({"q": replace(Q, strides=(309600, 1032, 129, 1))}, "16-byte boundaries"),
        ({"q": replace(Q, start=2)}, "16-byte boundaries"),
        ({"q": replace(Q, requires_grad=True)}, "no backward pass"),
        ({"k": Tensor((3, 500, 2, 128))}, r"`k` must be \[2, 500, 2, 128\]"),
        ({"v": Tensor((2, 499, 2, 128))}, "to match `k`"),
        ({"q": Tensor((2, 300, 7, 128))}, "multiple of `kv_heads`"),
        (dict.fromkeys("qkv", Tensor((2, 9, 8, 96))), "64 or 128"),
        ({"impl": "wgmm"}, "did you mean wgmma"),
        ({"impl": "mma", "tiles": (48, 48)}, "choose from 128 x 64, 128 x 32"),
        ({"tiles": 128}, r"must be \(block_m, block_n\)"),
        ({"splits": 0}, "`splits` must be at least 1"),
        ({"splits": "fa9"}, "did you mean fa"),
        ({"impl": "mma", "splits": 4}, "mma does not support `splits`"),
    ],
)
def test_attention_refuses_before_any_launch(gpu, changes, words):
    with pytest.raises(InputError, match=words):
        kernels.attention(**{"q": Q, "k": KV, "v": KV} | changes)
    assert not gpu.launches


def test_a_gpu_that_cannot_run_the_kernel_is_refused(gpu):
    gpu.device = T4
    with pytest.raises(InputError, match="Ampere GPU or a later one, not Tesla T4"):
        kernels.attention(Q, KV, KV)
    gpu.device = A10
    with pytest.raises(InputError, match="wgmma does not run on"):
        kernels.attention(Q, KV, KV, impl="wgmma")


def test_the_default_suits_the_call_and_the_gpu(gpu):
    long, token = Tensor((4, 4096, 32, 128)), Tensor((4, 1, 32, 128))
    for gpu.device in (H100, A10):
        kernels.attention(long, long, long)
        kernels.attention(token, long, long, splits=1)
    assert [name for name, _ in launched(gpu)] == ["flash_wgmma", "split_kv", "flash_mma", "split_kv"]
    assert all(kernel.smem_bytes <= A10.smem_bytes for kernel, _ in gpu.launches[2:])


def test_a_split_decode_packs_heads_and_combines(gpu):
    cache = Tensor((3, 4096, 2, 128))
    kernels.attention(Tensor((3, 5, 8, 128)), cache, cache, splits=12)
    # 5 tokens x 4 heads are 2 tiles for each of 2 KV heads. The combine has 120 rows x 32 quads x 2 lanes.
    assert launched(gpu) == [("split_kv", (4, 12, 3)), ("combine", (120 * 32 * 2 // 128,))]


def test_unfused_rope_takes_one_more_launch(gpu):
    q, new, angles = Tensor((2, 1, 8, 128)), Tensor((2, 1, 2, 128)), Tensor((64,), "torch.float32")
    for fused in (True, False):
        kernels.rope_attention(q, new, new, KV, KV, angles, angles, fused, splits=1)
    assert [name for name, _ in launched(gpu)] == ["split_kv", "rope_append", "split_kv"]
    with pytest.raises(InputError, match="for one new token"):
        kernels.rope_attention(Q, new, new, KV, KV, angles, angles)
    with pytest.raises(InputError, match="`sin` must be a float32 tensor"):
        kernels.rope_attention(q, new, new, KV, KV, angles, Tensor((64,)))


@pytest.mark.parametrize(
    "options", [{"safe_range": (-3, 12)}, {"safe_range": (3, -3)}, {"maximum": math.nan}]
)
def test_a_unified_maximum_that_fp16_cannot_hold_is_refused(gpu, options):
    q, kv = (replace(x, dtype="torch.float16") for x in (Q, KV))
    with pytest.raises(InputError, match=next(iter(options))):
        kernels.unified_max_attention(q, kv, kv, **options)


def test_linear_pads_m_to_8_unless_told_otherwise(gpu):
    x, weight = Tensor((3, 4096)), Tensor((1000, 4096))
    kernels.linear(x, weight, "flat-double")
    kernels.linear(x, weight, "flat-double", tiles=(64, 16))
    assert [kernel.variant[0].block_m for kernel, _ in gpu.launches] == [8, 64]
    with pytest.raises(InputError, match="multiple of 8 long, not 4097"):
        kernels.linear(Tensor((3, 4097)), weight)
    with pytest.raises(InputError, match="to match `x`"):
        kernels.linear(Tensor((3, 2048)), weight)
