"""Paged attention against the float64 reference, on a real GPU."""

import numpy as np
import pytest

from tilecast import kernels
from tilecast.errors import InputError
from tilecast.kernels import reference
from tilecast.model.schedules.own import paged

pytestmark = pytest.mark.gpu

LIMITS = {"bfloat16": 4e-3, "float16": 5e-4}  # as for the other attention kernels


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def paged_inputs(torch, lengths, heads, page_size, dtype="bfloat16", fp8=False):
    """Shuffled pages. Whatever lies past a sequence's end is NaN, and so must not be read."""
    (q_heads, kv_heads, head_dim), dtype = heads, getattr(torch, dtype)
    counts = [-(-length // page_size) for length in lengths]
    table = torch.zeros(len(lengths), max(counts) + 1, dtype=torch.int32)
    cache = torch.randn(sum(counts) + 1, 2, page_size, kv_heads, head_dim)
    cache[0] = torch.nan
    for row, length, pages in zip(
        table, lengths, (1 + torch.randperm(sum(counts))).split(counts), strict=True
    ):
        row[: len(pages)] = pages
        if length % page_size:
            cache[pages[-1], :, length % page_size :] = torch.nan
    k, v = cache.to("cuda", torch.float8_e4m3fn if fp8 else dtype).unbind(1)
    q = torch.randn(len(lengths), 1, q_heads + 1, head_dim).to("cuda", dtype)[:, :, 1:]
    return q, k, v, table.cuda(), torch.tensor(lengths, dtype=torch.int32).cuda()


def assert_matches(result, inputs, window=0, k_scale=1.0, v_scale=1.0):
    q, k, v, table, lengths = (x.cpu().double().numpy() for x in inputs)
    expected = reference.paged_attention(q, k * k_scale, v * v_scale, table, lengths, window)
    errors, sizes = (
        np.linalg.norm(x.reshape(len(q), -1), axis=1)
        for x in (result.cpu().double().numpy() - expected, expected)
    )
    assert (errors <= LIMITS[str(result.dtype).removeprefix("torch.")] * sizes).all()  # false of NaN


@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_awkward_batches(torch, dtype, fp8, head_dim):
    many = np.random.default_rng(0).integers(0, 150, 301).tolist()
    for lengths, heads, page_size, window in (
        ([1], (3, 3), 16, 0),
        ([9001], (7, 1), 64, 0),  # one sequence in more shares than the combine loads at once
        ([700, 0, 1, 3333, 64, 129], (8, 2), 16, 0),
        ([700, 0, 1, 3333, 64, 129], (24, 2), 5, 301),
        ([130, 77], (71, 1), 1, 0),
        ([40, 300], (140, 140), 256, 1),  # more heads than SMs
        (many, (16, 4), 16, 0),  # a share spans many sequences
    ):
        inputs = paged_inputs(torch, lengths, (*heads, head_dim), page_size, dtype, fp8)
        assert_matches(kernels.paged_attention(*inputs, window, 0.7, 3.0), inputs, window, 0.7, 3.0)


@pytest.mark.parametrize(("first", "fp8"), [(1, False), (2, True)])
def test_the_tiles_for_gpus_with_less_shared_memory(torch, monkeypatch, first, fp8):
    offered = paged.paged_tiles
    monkeypatch.setattr(paged, "paged_tiles", lambda *shape: offered(*shape)[first:])
    inputs = paged_inputs(torch, [700, 0, 1, 33333, 64, 129], (24, 2, 128), 16, fp8=fp8)
    assert_matches(kernels.paged_attention(*inputs), inputs)


@pytest.mark.parametrize("dtype", LIMITS)
def test_every_fp8_number_is_read_exactly(torch, dtype):
    q, k, v, table, lengths = paged_inputs(torch, [1], (2, 2, 128), 16, dtype, fp8=True)
    codes = torch.arange(256, dtype=torch.uint8).view(2, 128)
    codes[:, -1] = 0  # NaN
    v.view(torch.uint8)[1, 0] = codes
    assert kernels.paged_attention(q, k, v, table, lengths)[0, 0].equal(v[1, 0].to(q.dtype))


def test_pages_and_lengths_out_of_range_are_left_out(torch):
    inputs = q, k, v, table, lengths = paged_inputs(torch, [640] * 5, (8, 2, 128), 16)
    k[0] = v[0] = 1
    lengths[:3] = torch.tensor([-7, -(2**31), 2**31 - 1])
    table[3, ::3], table[3, 1], table[3, 2], table[4] = len(k), -1, 2**31 - 1, -(2**31)
    for window in (0, 100, 2**40):
        result = kernels.paged_attention(*inputs, window)
        assert_matches(result, inputs, window)
        assert result[[0, 1, 4]].equal(torch.zeros_like(q[:3]))


def test_one_graph_serves_any_lengths(torch):
    inputs = paged_inputs(torch, [5000] * 6, (8, 2, 128), 16)
    kernels.paged_attention(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = kernels.paged_attention(*inputs)
    for lengths in ([1] * 6, [5000, 3, 0, 17, 1, 2], [100, 2000, 4999, 64, 128, 1234], [0] * 6):
        inputs[4].copy_(torch.tensor(lengths))
        graph.replay()
        assert_matches(result, inputs)


def test_bad_arguments_are_named(torch):
    names = ("q", "k_pages", "v_pages", "page_table", "kv_lens")
    q, k, v, table, lengths = inputs = paged_inputs(torch, [20, 30], (8, 2, 128), 16)
    for change, message in (
        ({"q": q.expand(2, 3, 8, 128)}, "`q` must be .* for one new token"),
        ({"q": q[:, :, :7]}, "multiple of `kv_heads`"),
        ({"q": q[..., :96], "k_pages": k[..., :96], "v_pages": v[..., :96]}, "64 or 128"),
        ({"k_pages": k[..., :64]}, "`k_pages` must be .* to match `q`"),
        ({"k_pages": k.to(torch.float8_e5m2)}, "`k_pages` must be .*e4m3"),
        ({"v_pages": v.to(torch.float8_e4m3fn)}, "but `k_pages` is"),
        ({"v_pages": v[1:]}, "to match `k_pages`"),
        ({"page_table": table.long()}, "`page_table` must be torch.int32"),
        ({"page_table": table[:1]}, "`page_table` must be .* to match `q`"),
        ({"kv_lens": [20, 30]}, "`kv_lens` must be a torch tensor"),
        ({"kv_lens": lengths[:, None]}, r"`kv_lens` must be \[batch\]"),
        ({"window": -1}, "`window` must be at least 0"),
        ({"k_scale": 0}, "`k_scale`"),
        ({"v_scale": float("nan")}, "`v_scale`"),
    ):
        with pytest.raises(InputError, match=message):
            kernels.paged_attention(**dict(zip(names, inputs, strict=True)) | change)
