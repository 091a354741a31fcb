import math

import numpy as np
import pytest

from tilecast import load_gpu
from tilecast.validate.scores import winners
from tilecast.validate.scores.winners import Pair, Run

SPREADS = {"measured": 0.03, "other": 0.12}


@pytest.fixture(scope="module")
def pairs():
    draw = np.random.default_rng(0).logistic
    return [
        Pair(model, classes, 0.2, 0.2 + draw(0, SPREADS[classes[0]]) - draw(0, SPREADS[classes[1]]))
        for model in "ab"
        for classes in [("measured", "measured"), ("measured", "other")] * 300
    ]


def test_an_error_that_two_gpus_share_cancels():
    h100, b200 = load_gpu("h100"), load_gpu("b200")
    runs = [Run((1,), "a", h100, 100, 50), Run((1,), "a", b200, 200, 100), Run((2,), "a", h100, 1, 1)]
    assert list(winners.pairs_of(runs)) == [Pair("a", ("measured", "other"), math.log(2), math.log(2))]


def test_the_fit_finds_the_spreads_that_drew_the_errors(pairs):
    assert winners.fit_spreads(pairs) == pytest.approx(SPREADS, rel=0.15)


def stated_and_right(section):
    return [
        [float(cell) for cell in line.split("|")[4:6]] for line in section.splitlines() if "| moved" in line
    ]


def test_each_model_is_judged_by_the_spreads_of_the_others(pairs):
    assert all(abs(stated - right) < 3 for stated, right in stated_and_right(winners.section(pairs)))
    wild = [pair._replace(measured=10 * pair.measured - 1.8) if pair.model == "b" else pair for pair in pairs]
    stated, right = stated_and_right(winners.section(wild))[-1]
    assert stated > 99 and right < 92


def test_published_rows_are_paired_across_gpus(tmp_path):
    (tmp_path / "serving").mkdir()
    (tmp_path / "serving" / "runs.csv").write_text(
        "source,model,gpu,engine,tp,pp,ep,dp_attention,gpus,weight_dtype,mode,batch,input_len,output_len,latency_s,notes\n"
        "made-up,llama-3.1-8b,h100-sxm,vllm,2,1,1,false,2,bf16,serving,4,100,100,1.0,\n"
        "made-up,llama-3.1-8b,h200,vllm,1,1,1,false,1,bf16,serving,4,100,100,1.25,\n"
        "made-up,llama-3.1-8b,b200,vllm,1,1,1,false,1,bf16,serving,8,100,100,1.0,\n"
    )
    gpus = {name: load_gpu(name) for name in ("h100-sxm", "h200", "b200")}
    [pair] = winners.pairs_of(winners.published_runs(tmp_path, gpus))
    assert pair.measured == pytest.approx(math.log(2 / 1.25))  # half the GPUs, for a quarter more time
