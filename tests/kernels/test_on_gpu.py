"""Each kernel against the float64 reference, on a real GPU."""

import numpy as np
import pytest

from tilecast import kernels
from tilecast.errors import InputError
from tilecast.kernels import reference
from tilecast.model.schedules.own.tiles import ATTENTION_TILES, LINEAR_TILES

pytestmark = pytest.mark.gpu

# Rounding the weights and then the output each cost about half of the type's last place.
LIMITS = {"bfloat16": 4e-3, "float16": 5e-4}
BUILT = [(impl, tiles) for impl, its in ATTENTION_TILES.items() for tiles in its]


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture(params=LIMITS)
def draw(torch, request):
    return lambda *shape: torch.randn(*shape, dtype=getattr(torch, request.param), device="cuda")


def exact(*tensors):
    return [x.double().cpu().numpy() for x in tensors]


def assert_close(result, expected):
    error = np.linalg.norm(exact(result)[0] - expected) / np.linalg.norm(expected)
    assert error < LIMITS[str(result.dtype).removeprefix("torch.")]  # false of NaN


def skip_unless_it_runs(torch, impl, tiles=None):
    gpu = torch.cuda.get_device_properties(0)
    if impl == "wgmma" and gpu.major != 9:
        pytest.skip("needs Hopper")
    if tiles and tiles.smem_bytes > gpu.shared_memory_per_block_optin:
        pytest.skip("needs more shared memory")


@pytest.mark.parametrize(("impl", "tiles"), BUILT, ids=str)
def test_attention_on_awkward_shapes(torch, draw, impl, tiles):
    skip_unless_it_runs(torch, impl, tiles)
    for batch, q_len, q_heads, kv_heads, kv_len, causal in (
        (2, 333, 4, 2, 777, False),
        (1, 77, 6, 2, 401, True),
        (3, 390, 24, 4, 390, True),  # more tiles than SMs, and an odd number in a head
        (1, 200, 2, 2, 70, True),  # the first 130 queries see no key
        (2, 1, 71, 1, 1000, True),
        (1, 1, 3, 3, 1, False),
    ):
        q = draw(batch, q_len, q_heads, tiles.depth)
        # The keys are the start of a longer cache, whose rest must not be read. The values lie head by head.
        cache = draw(batch, kv_len + 300, kv_heads, tiles.depth)
        cache[:, kv_len:] = torch.nan
        k, v = cache[:, :kv_len], draw(batch, kv_heads, kv_len, tiles.depth).transpose(1, 2)
        result = kernels.attention(q, k, v, causal, impl, (tiles.block_m, tiles.block_n))
        assert_close(result, reference.attention(*exact(q, k, v), causal))


@pytest.mark.parametrize("tiles", ATTENTION_TILES["wgmma"], ids=str)
def test_wgmma_raises_its_maximum_when_scores_jump(torch, draw, tiles):
    skip_unless_it_runs(torch, "wgmma")
    # Heads enough for both paired and single jobs. With 33, a pair spans two sequences.
    q, k, v = draw(4, 520, 33, tiles.depth), *(draw(4, 520, 3, tiles.depth) for _ in range(2))
    # Some jumps stay under the lazy softmax's limit, some pass it, and some overflow fp32.
    k[0, 200::7] *= 3
    k[1, 300] *= 20
    k[2, 400] *= 300
    for causal in (False, True):
        result = kernels.attention(q, k, v, causal, "wgmma", (tiles.block_m, tiles.block_n))
        assert_close(result, reference.attention(*exact(q, k, v), causal))


@pytest.mark.parametrize("q_len", [1, 3, 40, 600])
def test_the_default_kernel_with_a_cache_shared_by_the_batch(draw, q_len):
    q, k, v = draw(3, q_len, 8, 128), *(draw(1, 900, 2, 128).expand(3, -1, -1, -1) for _ in range(2))
    assert_close(kernels.attention(q, k, v, causal=True), reference.attention(*exact(q, k, v), True))


@pytest.mark.parametrize("splits", [1, 2, 7, 33, 130, 5000, "best", "fa2", "fa3", "sequence-aware"])
def test_any_splits_give_the_same_answer(draw, splits):
    q, k, v = draw(1, 2, 7, 64), draw(1, 20001, 1, 64), draw(1, 20001, 1, 64)
    assert_close(kernels.attention(q, k, v, True, splits=splits), reference.attention(*exact(q, k, v), True))


@pytest.mark.parametrize("splits", [1, 5])
@pytest.mark.parametrize("score", [500, -500])
def test_unified_maximum_falls_back_on_either_side(draw, score, splits):
    q, k, v = draw(2, 1, 8, 128), draw(2, 1500, 2, 128), draw(2, 1500, 2, 128)
    assert kernels.unified_max_attention(q, k, v, splits=splits).fallback_rows == 0
    # One row meets the score at every key, and another at one key.
    q[..., :2], k[..., :2] = 0, 0
    q[0, 0, 1, 0] = q[1, 0, 6, 1] = score * 128**0.5
    k[0, :, 0, 0] = k[1, 1234, 1, 1] = 1
    result = kernels.unified_max_attention(q, k, v, splits=splits)
    assert_close(result.output, reference.attention(*exact(q, k, v)))
    assert result.fallback_rows == 2


def test_unified_maximum_counts_the_rows_outside_a_narrow_range(draw):
    q, k, v = draw(4, 1, 8, 64), draw(4, 300, 8, 64), draw(4, 300, 8, 64)
    scores = np.einsum("bqhd,bkhd->bhk", *exact(q, k)) / 8
    outside = ((scores <= 1 - 4.2) | (scores >= 1 + 2.2)).any(axis=2).sum()
    result = kernels.unified_max_attention(q, k, v, maximum=1, safe_range=(-4.2, 2.2))
    assert 0 < outside < 32
    assert result.fallback_rows == outside
    assert_close(result.output, reference.attention(*exact(q, k, v)))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("kv_len", "head_dim", "splits"), [(1, 128, 1), (1025, 128, 5), (640, 64, None)])
def test_rope_writes_the_cache_and_attends(torch, draw, fused, kv_len, head_dim, splits):
    q, k_new, v_new = draw(2, 1, 40, head_dim), draw(2, 1, 2, head_dim), draw(2, 1, 2, head_dim)
    k, v = draw(2, kv_len, 2, head_dim), draw(2, kv_len, 2, head_dim)
    earlier = k[:, :-1].clone()
    angles = 6 * torch.rand(head_dim // 2, device="cuda")
    turn = angles.cos(), angles.sin()
    result = kernels.rope_attention(q, k_new, v_new, k, v, *turn, fused=fused, splits=splits)
    assert_close(k[:, -1:], reference.rope(*exact(k_new, *turn)))
    assert torch.equal(v[:, -1:], v_new)
    assert torch.equal(k[:, :-1], earlier)
    rotated = torch.from_numpy(reference.rope(*exact(q, *turn))).to(q.dtype)
    assert_close(result, reference.attention(*exact(rotated, k, v)))


@pytest.mark.parametrize("impl", [*LINEAR_TILES, "cublas", None])
@pytest.mark.parametrize("m", [1, 2, 3, 8, 13, 30, 70])
def test_linear(draw, impl, m):
    for n, k in ((1001, 2056), (77, 8), (130, 11008)):
        x, weight = draw(m, k + 8)[:, :k], draw(n, k)
        assert_close(kernels.linear(x, weight, impl), reference.linear(*exact(x, weight)))


def test_linear_with_m_padded_to_64(draw):
    x, weight = draw(5, 1032), draw(333, 1032)
    assert_close(kernels.linear(x, weight, "flat-double", (64, 16)), reference.linear(*exact(x, weight)))


def test_a_chain_of_kernels_replays_in_a_graph_on_new_inputs(torch, draw):
    """Each kernel starts before the last has ended, and must still see all of its results."""
    q, k, v, weight = draw(2, 1, 8, 128), draw(2, 5000, 2, 128), draw(2, 5000, 2, 128), draw(1024, 1024) / 4

    def chain(pause=lambda: None):
        x = q
        for impl in ("gemv", "flat-double") * 4:
            x = kernels.attention(x, k, v, splits=9).view(2, -1)
            pause()
            x = kernels.linear(x, weight, impl).view(q.shape)
            pause()
        return x

    chain()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain()
    for _ in range(3):
        q.copy_(draw(*q.shape))
        graph.replay()
        assert torch.equal(result, chain(torch.cuda.synchronize))


def test_real_tensors_are_refused_clearly(draw):
    q = draw(1, 16, 2, 128)
    for bad, words in (
        (q.cpu(), "NVIDIA GPU"),
        (q.float(), "bfloat16 or float16"),
        (draw(1, 16, 2, 256)[..., ::2], "contiguous last axis"),
        (q.clone().requires_grad_(), "no backward pass"),
    ):
        with pytest.raises(InputError, match=words):
            kernels.attention(bad, q, q)
