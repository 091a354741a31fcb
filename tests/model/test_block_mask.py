"""Block masks: how they are read, and what they leave of the work."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tilecast
from tilecast import InputError
from tilecast.cli.app import run
from tilecast.model.block_mask import block_mask_of, parse_block_mask
from tilecast.model.sparsity import Sparsity, query_tiles, visible

SHAPE = {"gpu": "h100", "q_heads": 32, "kv_heads": 8, "head_dim": 128, "q_len": 8192}
DOCUMENTS = np.kron(np.eye(4), np.ones((16, 16))).astype(bool)  # four of 2,048 tokens, in blocks of 128


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def call(block_mask=DOCUMENTS, **arguments):
    return tilecast.attention(**SHAPE | arguments, block_mask=block_mask)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_scores_keys_and_tiles_agree_with_a_mask_of_every_token(data):
    height, width, block_m, block_n = (data.draw(st.sampled_from([1, 2, 4, 16])) for _ in range(4))
    q_len = data.draw(st.integers(1, 50))
    kv_len = q_len + data.draw(st.integers(0, 50))
    causal, window = data.draw(st.booleans()), data.draw(st.sampled_from([0, 0, 1, 7, 200]))
    blocks = (
        np.random.default_rng(data.draw(st.integers(0, 99))).random(
            (-(-q_len // height), -(-kv_len // width))
        )
        < 0.6
    )
    sparsity = Sparsity(block_mask_of(blocks), q_len, kv_len, causal, window)
    height, width = sparsity.block_size
    query, key = np.indices((q_len, kv_len))
    behind = query + kv_len - q_len - key
    tokens = blocks[query // height, key // width] & ((behind >= 0) | (not causal and not window))
    tokens &= (behind < window) | (not window)
    assume(tokens.any())
    assert visible(sparsity) == (tokens.sum(), tokens.any(axis=0).sum())

    live = np.zeros_like(blocks)  # a block with one visible score is walked whole
    live[query[tokens] // height, key[tokens] // width] = True
    walked = live[query // height, key // width]
    tiles = set(zip(query[walked] // block_m, key[walked] // block_n, strict=True))
    runs = query_tiles(sparsity, block_m, block_n, 1)
    steps, masked = (
        sum(run.length * getattr(run, name) for run in runs) for name in ("last_steps", "masked_steps")
    )
    assert (
        steps == len(tiles)
        or (window and steps > len(tiles))
        or (causal and block_m > height and steps > len(tiles))
    )
    assert (
        len(tiles & set(zip(query[~tokens] // block_m, key[~tokens] // block_n, strict=True)))
        <= masked
        <= steps
    )


def test_flops_bytes_and_the_ideal_follow_the_mask():
    masked, dense = call(), call(None)
    assert (masked.impl, masked.flops, masked.ideal_us) == ("triton", dense.flops / 4, dense.ideal_us / 4)
    assert call(causal=True).flops == call(None, q_len=2048, batch=4, causal=True).flops
    first_keys = np.arange(64)[None] < 16
    assert call(first_keys).workload.kv_bytes == 2048 * 8 * 2 * 128 * 2
    assert masked.time_us < 0.35 * call(np.ones((64, 64), bool)).time_us
    assert "128 x 128 tokens, and 25.0% of all scores" in masked.notes[0]


def test_a_last_block_may_be_short_and_a_row_may_be_empty():
    assert call(np.ones((32, 32), bool), q_len=4000).workload.sparsity.block_size == (128, 128)
    assert call(np.ones((10, 10), bool), q_len=1000).workload.sparsity.block_size == (100, 100)
    half = DOCUMENTS & (np.arange(64) < 32)
    assert call(half, splits=2).flops == call().flops / 2


def test_a_sparse_decode_reads_only_its_blocks():
    sparse, dense = (
        call(mask, q_len=1, kv_len=65536, batch=32, impl="triton")
        for mask in (np.arange(512)[None] % 8 == 0, None)
    )
    assert sparse.traffic.hbm_read_bytes == pytest.approx(dense.traffic.hbm_read_bytes / 8, rel=0.01)


def test_evidence_covers_only_what_was_timed():
    tree = np.hstack([np.ones((32, 992), bool), np.tri(32, dtype=bool)])
    short = call(tree, q_len=32, kv_len=1024)
    assert [one.evidence for one in (call(), short, call(gpu="a100"))] == ["measured", *["extrapolated"] * 2]
    assert any("another kernel" in note for note in short.notes)


@pytest.mark.parametrize(
    "spelling",
    [
        DOCUMENTS.tolist(),
        np.asfortranarray(DOCUMENTS),
        DOCUMENTS.astype(">i4")[None, None],
        DOCUMENTS.astype(np.uint8),
    ],
)
def test_every_spelling_of_a_mask_gives_one_answer(spelling):
    np.save("mask.npy", spelling)
    assert {call(given).time_us for given in (spelling, "mask.npy", Path("mask.npy"))} == {call().time_us}


def test_a_file_is_read_again_each_time():
    np.save("mask.npy", DOCUMENTS)
    before = call("mask.npy")
    np.save("mask.npy", np.ones((64, 64), bool))
    assert call("mask.npy").flops == 4 * before.flops


def test_an_array_survives_a_row_a_sweep_and_pickling(capsys):
    row = call().to_dict()
    assert parse_block_mask(row["block_mask"]) == block_mask_of(DOCUMENTS)
    Path("t.csv").write_text(
        f"gpu,q_heads,kv_heads,head_dim,q_len,block_mask\nh100,32,8,128,8192,{row['block_mask']}"
    )
    assert run(["predict", "t.csv", "--format", "csv"]) == 0
    assert str(row["time_us"]) in capsys.readouterr().out
    assert pickle.loads(pickle.dumps(call())).time_us == row["time_us"]
    for masks, count in ((DOCUMENTS, 1), (DOCUMENTS.tolist(), 1), ([DOCUMENTS, ~DOCUMENTS, None], 3)):
        rows = tilecast.sweep(tilecast.attention, **SHAPE, block_mask=masks)
        assert (len(rows), rows[0]["time_us"]) == (count, row["time_us"])


@pytest.mark.parametrize(
    ("mask", "arguments", "reason"),
    [
        (DOCUMENTS * 1.0, {}, "holds float64"),
        (DOCUMENTS * 2, {}, "other than 0 and 1"),
        (DOCUMENTS[0], {}, r"shape \(64,\)"),
        (np.stack([DOCUMENTS] * 2), {}, "the same for every sequence and head"),
        (DOCUMENTS[:0], {}, r"shape \(0, 64\)"),
        ([[True], [True, False]], {}, "rectangular"),
        (np.broadcast_to(True, (2**14, 2**14)), {}, "use larger blocks"),
        (DOCUMENTS & False, {}, "hides every key"),
        (DOCUMENTS, {"q_len": 100}, "no block size cuts `q_len` 100"),
        (DOCUMENTS, {"impl": "fa3"}, "fa3 takes no `block_mask`"),
        (DOCUMENTS, {"phase": "backward"}, "not modelled in the backward"),
        (DOCUMENTS, {"q_len": None, "q_lens": [4096, 8192]}, "sequences of one length"),
        ("absent.npy", {}, "cannot read absent.npy"),
        (str(block_mask_of(DOCUMENTS))[:-8], {}, "cut short"),
    ],
)
def test_a_wrong_mask_is_refused(mask, arguments, reason):
    with pytest.raises(InputError, match=reason):
        call(mask, **arguments)


class Tripwire:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_other_files_are_refused_and_never_unpickled():
    np.save("objects.npy", np.array([[Tripwire()]]))
    np.savez("several.npz", DOCUMENTS)
    np.save("whole.npy", DOCUMENTS)
    Path("cut.npy").write_bytes(Path("whole.npy").read_bytes()[:200])
    Path("pickle.npy").write_bytes(pickle.dumps(Tripwire()))
    Path("empty.npy").touch()
    for name in ("objects.npy", "several.npz", "cut.npy", "pickle.npy", "empty.npy"):
        with pytest.raises(InputError, match=f"{name} is not a whole .npy file of booleans"):
            call(name)
    assert not Path("unpickled").exists()
