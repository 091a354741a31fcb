import csv

import pytest

from tilecast.hw_profiles import load_gpu
from tilecast.model.schedules.attention import splits
from tilecast.model.schedules.attention.splits import Grid, split_counts
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention, Sequences

RULES = {
    "fa2": splits.fa2_rule,
    "fa3": splits.fa3_rule,
    "fa3_seq_aware": splits.sequence_aware_rule,
    "fa4": splits.fa4_rule,
}


def splits_for(case):
    number = {key: int(value or 0) for key, value in case.items() if key not in ("rule", "note")}
    if case["rule"] == "fa3_dynamic":
        quota = splits.fa3_quota(number["total_blocks"], number["heads"], number["sms"])
        return min(number["max_splits"], -(-number["kv_blocks"] // quota))
    keys = ("work_tiles", "sms", "kv_blocks", "m_blocks", "kv_head_bytes", "causal_or_local")
    return RULES[case["rule"]](Grid(*(number[key] for key in keys)))


def test_rules_match_the_libraries_own_routines(request):
    with (request.path.parent / "split_cases.csv").open() as file:
        cases = list(csv.DictReader(file))
    assert len(cases) == 62
    assert [splits_for(case) for case in cases] == [int(case["splits"]) for case in cases]


def counts(kv_len, kv_heads=8, block_n=128, **choice):
    work = Attention((Sequences(1, 1, kv_len),), 64, kv_heads, 128, 128)
    grid = Grid.of(work, load_gpu("h100"), 128, block_n, packed=True)
    return list(split_counts(work, KernelChoice(**choice), grid, splits.unsplit))


def test_a_forced_count_beats_a_policy_and_a_policy_beats_the_own_rule():
    assert counts(4096, splits=5, split_policy="fa2") == [5]
    assert counts(4096, split_policy="fa2") == [32]  # 8 tiles x 32 = 256 of 264 slots
    assert counts(4096, split_policy="fa3") == [14]  # 112 of 132 SMs is 85% of the best, 128
    assert counts(4096) == [1]


def test_our_kernels_try_each_count_that_shortens_the_splits():
    # 32 blocks in pieces of 32, 16, 11, 8, 7, 6, 5, 4, 3, 2 and 1
    assert splits.worth_trying(Grid(8, 132, 32), even=True) == [1, 2, 3, 4, 5, 6, 7, 8, 11, 16, 32]


@pytest.mark.parametrize("block_n", [128, 176])
def test_sequence_aware_splits_512_keys_on_either_tile(block_n):
    assert counts(512, 1, block_n, split_policy="fa3") == [1]
    assert counts(512, 1, block_n, split_policy="sequence-aware") == [3]
    assert counts(512, 8, block_n, split_policy="sequence-aware") == [1]
    assert counts(384, 1, block_n, split_policy="sequence-aware") == [1]
