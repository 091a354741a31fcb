from functools import partial

import numpy as np
import pytest

import tilecast
from tilecast import InputError, compare
from tilecast.serving.confidence import win_probabilities
from tilecast.tables.answers import records_of

REQUESTS = {"input_len": 2048, "output_len": 256}
PRICES = {"a100": 1.5, "h100": 3, "mi300x": 2.5}
compare_70b = partial(compare, "llama-3.1-70b", max_tpot_ms=40, **REQUESTS)


@pytest.fixture(scope="module")
def priced():
    return compare_70b(price=PRICES)


def test_each_choice_meets_the_targets_and_agrees_with_generate(priced):
    assert {choice.gpu.name for choice in priced.choices} == {"a100-sxm-80gb", "h100-sxm", "mi300x"}
    for choice in priced.choices:
        best = choice.best
        layout = {"gpu": choice.gpu, "tp": best.deployment.tp, "batch": best.batch}
        run = tilecast.generate("llama-3.1-70b", mode="serving", engine="vllm", **layout, **REQUESTS)
        assert run.fits and run.tpot_ms == best.tpot_ms <= 40


def test_no_set_up_of_a_plain_sweep_beats_the_search(priced):
    (best,) = (choice.best for choice in priced.choices if choice.gpu.name == "h100-sxm")
    generate = partial(
        tilecast.generate, "llama-3.1-70b", gpu="h100", mode="serving", engine="vllm", **REQUESTS
    )
    runs = (generate(tp=tp, batch=batch) for tp in (2, 4, 8) for batch in range(1, 100, 3))
    found = max(run.tokens_per_s_per_gpu for run in runs if run.fits and run.tpot_ms <= 40)
    assert best.tokens_per_s_per_gpu >= 0.99 * found


@pytest.mark.parametrize(
    ("model", "question"),
    [
        ("deepseek-v3", {"gpu": "h200", "input_len": 2048, "output_len": 500, "max_tpot_ms": 50}),
        ("llama-3.1-70b", {"gpu": "a100"}),
        ("llama-3.1-70b", {"gpu": "h100", "max_tpot_ms": 60, "users": 700}),
    ],
)
def test_fixing_a_flag_never_beats_the_search(model, question):
    found = compare(model, **question).winner
    flags = [{"pp": 2}, {"pp": 4}, {"tp": 4}, {"tp": 16}, {"batch": 64}, {"batch": 128}]
    for flag in flags + [{"ep": 16}, {"ep": 32}, {"dp_attention": True}] * (model == "deepseek-v3"):
        if fixed := compare(model, **question, **flag).winner:
            if "users" in question:
                assert found.gpus_needed <= fixed.gpus_needed, flag
            else:
                assert found.best.tokens_per_s_per_gpu >= 0.985 * fixed.best.tokens_per_s_per_gpu, flag


def test_the_worst_gap_is_shown_and_can_be_a_target():
    question = {"gpu": "h100", "tp": 2, "pp": 1, "input_len": 8192, "max_tpot_ms": 50}
    loose = compare("llama-3.1-8b", **question)
    gap_ms = loose.winner.best.max_gap_ms
    assert "max ITL" in loose.explain() and gap_ms > 50
    tight = compare("llama-3.1-8b", **question, max_itl_ms=50).winner
    assert tight.best.max_gap_ms <= 50 and tight.limit == "the ITL target"


def test_a_fixed_load_is_ranked_by_its_bill():
    result = compare("llama-3.1-8b", gpu="a100,h100", users=4, price="a100=2,h100=2.1")
    first, second = result.choices
    assert (first.cost_per_hour, second.cost_per_hour) == (2, 2.1)
    assert first.cost_per_mtok > second.cost_per_mtok and first.break_even_price == pytest.approx(2.1)


def test_a_third_gpu_that_overlaps_the_winner_makes_it_too_close():
    ask = partial(compare, "llama-3.1-8b", gpu="h100,h200,rx-7900-xtx", tp=1, pp=1, batch=8)
    runs = {choice.gpu.name: choice.best for choice in ask().choices}
    apart = 1.01 * runs["h100-sxm"].high / runs["h200"].low
    costs = {"h100-sxm": 1, "h200": apart, "rx-7900-xtx": 1.01 * apart}
    rows = records_of(ask(price={gpu: cost * runs[gpu].tokens_per_s_per_gpu for gpu, cost in costs.items()}))
    assert [row["too_close"] for row in rows] == [True, False, True]
    first, second, third = (row["win_probability"] for row in rows)
    assert first > third > second and first + second + third == pytest.approx(1)


def test_win_probabilities_match_random_draws():
    merits, spreads = np.array([1, 0.9, 0.7]), [0.03, 0.03, 0.15]
    winners = np.random.default_rng(0).logistic(np.log(merits), spreads, (100_000, 3)).argmax(axis=1)
    assert win_probabilities(merits, spreads) == pytest.approx(np.bincount(winners) / 100_000, abs=0.005)


def test_prices_rank_by_cost_and_the_winner_changes_at_the_break_even(priced):
    costs = [choice.best.cost_per_mtok for choice in priced.choices]
    assert priced.by_cost and costs == sorted(costs)
    last = priced.choices[-1]
    prices = {choice.gpu.name: choice.best.price for choice in priced.choices}
    for factor, winner in ((0.99, last), (1.01, priced.winner)):
        changed = compare_70b(price=prices | {last.gpu.name: factor * last.break_even_price})
        assert changed.winner.gpu == winner.gpu
        assert changed.too_close and "too close to call" in changed.verdict


def test_a_wide_margin_is_called():
    result = compare("llama-3.1-8b", gpu=["a100", "h100"], batch=8, tp=1, price={"a100": 100, "h100": 1})
    assert result.verdict.startswith("H100 SXM wins") and not result.too_close


def test_without_every_price_throughput_ranks():
    result = compare("llama-3.1-8b", batch=[8, 64], tp=1, price={"a100": 0.01})
    rates = [choice.best.tokens_per_s_per_gpu for choice in result.choices]
    assert not result.by_cost and rates == sorted(rates, reverse=True)
    assert "no price" in result.warnings[0]
    assert {run.batch for run in result.winner.candidates} == {8, 64}


def test_it_says_what_limits_the_batch():
    def limit(**options):
        return compare(
            "llama-2-13b", gpu="a100", tp=1, pp=1, input_len=3584, output_len=512, **options
        ).winner.limit

    assert limit() == "memory"
    assert limit(max_tpot_ms=30) == "the TPOT target"
    assert limit(users=3) == "the number of users"


def test_users_are_spread_evenly_over_whole_replicas():
    best = compare(
        "llama-2-13b", gpu="a100", tp=1, pp=1, input_len=3584, output_len=512, users=91
    ).winner.best
    assert (best.batch, best.gpus_needed) == (13, 7)  # at most 15 fit on one


def test_when_nothing_meets_the_targets_it_shows_the_nearest():
    result = compare("llama-3.1-70b", gpu=["a100", "h100"], max_tpot_ms=0.5)
    nearest = result.choices[0].best
    assert result.winner is None and result.verdict.startswith("No set-up meets the targets")
    assert (nearest.deployment.gpu.name, nearest.deployment.tp, nearest.batch) == ("h100-sxm", 8, 1)


def test_a_model_too_large_for_a_node_is_pipelined_unless_that_is_fixed():
    assert compare("llama-3.1-405b", gpu="h100", tp=8, batch=8).winner.best.deployment.pp == 2
    (choice,) = compare("llama-3.1-405b", gpu="h100", tp=8, pp=1).choices
    assert not choice.best.fits and not choice.candidates and "GiB" in choice.reason
    assert choice.gpus_needed is choice.cost_per_mtok is None and "it would fit on 12 GPUs" in choice.reason


def test_expert_layouts_are_searched():
    result = compare("deepseek-v3", gpu="h200", tp=8, pp=1, batch=64)
    layouts = {run.deployment.layout for run in result.winner.candidates}
    assert layouts == {"TP 8", "TP 8, EP 8", "TP 8, EP 8, DP attention"}


@pytest.mark.parametrize(
    "options",
    [{"max_tpot_ms": 0}, {"users": 0}, {"tp": 3}, {"batch": [0]}, {"gpu": []}, {"price": {"h100": -1}}],
)
def test_bad_input_names_its_argument(options):
    with pytest.raises(InputError) as refusal:
        compare("llama-3.1-8b", **options)
    assert refusal.value.inputs == list(options)


def test_the_verdict_tells_a_changed_gpu_from_the_real_one():
    gpus = ["h100", tilecast.load_gpu("h100", {"hbm_bandwidth": "2x"})]
    assert compare("llama-3.1-8b", gpu=gpus, tp=1, batch=8).verdict.startswith(
        "H100 SXM with hbm_bandwidth=2x"
    )


@pytest.mark.parametrize("price", ["h100=2,h100=3", "H100=2,h100-sxm=3"])
def test_two_prices_for_one_gpu_are_refused(price):
    with pytest.raises(InputError, match="two prices"):
        compare("llama-3.1-8b", gpu="h100", price=price)
