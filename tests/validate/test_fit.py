from dataclasses import replace
from functools import partial

import pytest

from tilecast import attention, load_gpu
from tilecast.validate.datasets.cases import Elapsed, recorded_cases
from tilecast.validate.fit.solver import Case, Constant, Scored, fit, with_values
from tilecast.validate.scores.accuracy import ranges, scores
from tilecast.validate.scores.accuracy_page import amend

H100 = {"h100-sxm": load_gpu("h100")}
HBM = Constant(("h100-sxm",), "", "hbm_efficiency")
LATENCY = Constant(("h100-sxm",), "fa2-split", "block_cycles")
UNUSED = Constant(("h100-sxm",), "cudnn", "overlap")


def decode(gpu, kv_heads, kv_len):
    return attention(gpu=gpu, impl="fa2", q_heads=32, kv_heads=kv_heads, head_dim=128, kv_len=kv_len)


def priors(*constants):
    return {constant: constant.prior for constant in constants}


def timed_on(gpu, slowdown=lambda kv_heads: 1):
    calls = [
        partial(decode, kv_heads=heads, kv_len=4**power)
        for heads in (2, 4, 8, 16, 32)
        for power in range(4, 9)
    ]
    return [
        Case("h100-sxm", call, call(gpu).time_us * slowdown(heads), "decode", str(heads))
        for call in calls
        for heads in [call.keywords["kv_heads"]]
    ]


def test_a_fit_recovers_the_constants_and_leaves_alone_those_with_no_data():
    truth = {HBM: 0.7, LATENCY: 9000.0}
    result = fit(timed_on(with_values(H100, truth)["h100-sxm"]), H100, priors(HBM, LATENCY, UNUSED))
    assert result.values == pytest.approx(truth, rel=0.02)


def test_a_figure_whose_timings_agree_with_its_prior_counts_as_fitted():
    at_prior = with_values(H100, priors(HBM))["h100-sxm"]
    assert fit(timed_on(at_prior), H100, priors(HBM), folded=False).values == pytest.approx(priors(HBM))


def test_a_fit_stays_within_physical_bounds():
    result = fit(timed_on(load_gpu("h100", {"hbm_bandwidth": "2x"})), H100, priors(HBM))
    assert 0.99 < result.values[HBM] <= 1


def test_a_held_out_prediction_owes_nothing_to_its_own_fold_or_to_the_shipped_constants():
    def held_out_us(gpus, slowdown):
        cases = timed_on(H100["h100-sxm"], lambda kv_heads: slowdown if kv_heads == 8 else 1)
        scored = fit(cases, gpus, priors(HBM, LATENCY)).scored
        return [row.held_out_us for row in scored if row.case.fold == "8"]

    assert held_out_us(H100, 1) == held_out_us(with_values(H100, {HBM: 0.5, LATENCY: 7e3}), 1.3)


def test_a_family_with_no_training_rows_is_predicted_from_its_priors():
    cases = [replace(case, fold="all") for case in timed_on(H100["h100-sxm"])]
    guessed = with_values(H100, priors(HBM, LATENCY))["h100-sxm"]
    for case, held_out_us, _ in fit(cases, H100, priors(HBM, LATENCY)).scored:
        assert held_out_us == case.predict(guessed).time_us != pytest.approx(case.measured_us, rel=1e-3)


def test_scores_and_ranges():
    # Timings run evenly from 0.88 to 1.12 of the prediction, so the middle 80% is 0.904 to 1.096.
    estimate = decode("h100", 8, 4096)
    scored = [Scored(Case("h100-sxm", decode, 88 + row, "decode", ""), 100, estimate) for row in range(25)]
    (accuracy,) = ranges(scored).values()
    assert (accuracy.evidence, accuracy.low, accuracy.high) == ("measured", 0.904, 1.096)
    assert scores(scored)[0].error_pct == pytest.approx(4 * sum(abs(100 / us - 1) for us in range(88, 113)))


def test_the_shipped_constants_predict_the_recorded_runs():
    """A guard against a change of mechanism that was not followed by a refit."""
    scored = []
    for case in recorded_cases():
        result = case.predict(load_gpu(case.gpu))
        scored.append(Scored(case, result.time_us, result))
    libraries = [
        line
        for line in scores(scored)
        if line.label.startswith(("fa2", "cudnn", "cublas", "decode", "prefill"))
    ]
    assert len(libraries) >= 24
    limits_pct = {"fa2 sliding-window decode": 9}  # most of its splits are empty, which the closed form blurs
    assert not [line for line in libraries if line.error_pct > limits_pct.get(line.label, 6.5)]


def test_a_partial_refit_renews_only_the_lines_that_it_scored_whole(tmp_path):
    lines = [
        f"| H100 SXM | {label} | {rows} | **9.9** | +9.9 | - | - |\n" for label, rows in ("a5", "b6", "c5")
    ]
    page = tmp_path / "accuracy.md"
    page.write_text("".join(lines))
    cases = [Case("h100-sxm", decode, 100, label, "") for label in "ab" * 5]
    amend(page, [Scored(case, 102, Elapsed(102)) for case in cases])
    assert page.read_text() == "".join([lines[0].replace("9.9", "2.0"), *lines[1:]])
