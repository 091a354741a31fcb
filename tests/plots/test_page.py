"""The HTML report in real headless Chromium."""

import shutil
from contextlib import contextmanager

import pytest

import tilecast
from tilecast import plots
from tilecast.cli.app import run
from tilecast.plots.report import contents

QUESTION = {"input_len": 2048, "output_len": 256, "max_tpot_ms": 40}
PRICES = {"a100-sxm-80gb": 1.5, "h100-sxm": 3, "mi300x": 2.5}
COMMAND = (
    "report llama-3.1-70b --gpu a100,h100,mi300x --input-len 2048 --output-len 256 --max-tpot-ms 40 "
    "--price a100=1.5,h100=3,mi300x=2.5 -o"
)
PRICED_PARTS = "#recommendation", "#ranking .lead", "#ranking table", "#cost"


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("needs Chromium on PATH")
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def report(browser, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    assert run([*COMMAND.split(), str(path)]) == 0
    return path


@contextmanager
def opened(browser, path, width=1200):
    """The page, which must log nothing and ask for nothing but itself."""
    page, logged, requested = browser.new_page(viewport={"width": width, "height": 900}), [], []
    page.on("console", logged.append)
    page.on("pageerror", logged.append)
    page.on("request", lambda request: requested.append(request.url))
    page.goto(path.as_uri())
    yield page
    page.close()
    assert (logged, requested) == ([], [path.as_uri()])


def set_price(page, gpu, price):
    page.fill(f'input[data-gpu="{gpu}"]', str(price))


def ranking(page):
    return page.locator("#ranking tbody th").all_inner_texts()


def names(comparison):
    return [choice.gpu.label for choice in comparison.choices]


def test_the_page_agrees_with_compare(browser, report):
    comparison = tilecast.compare("llama-3.1-70b", price=PRICES, **QUESTION)
    assert report.stat().st_size < 2e6
    with opened(browser, report) as page:
        assert page.inner_text("#winner") == comparison.winner.gpu.label
        assert ranking(page) == names(comparison)
        costs = [float(cell.lstrip("$")) for cell in page.locator("#ranking .cost").all_inner_texts()]
        assert costs == pytest.approx([choice.best.cost_per_mtok for choice in comparison.choices], abs=0.005)
        assert page.locator("section > h2").all_inner_texts()[1:] == [
            *("Ranking", "What fits", "Latency against throughput", "Where the time goes", "Rooflines"),
            *("Cost", "Assumptions", "Evidence", "Reproduce it"),
        ]
        assert page.inner_text("pre") == f"tilecast {COMMAND} {report}"


def test_a_changed_price_gives_the_page_that_compare_would(browser, report, tmp_path, monkeypatch):
    # No price changes the sections, and they are slow to draw.
    monkeypatch.setattr(contents, "sections", lambda _: [])
    with opened(browser, report) as page:
        winner, *_, last = ranking(page)
        last = tilecast.load_gpu(last).name
        set_price(page, last, 0.05)
        comparison = tilecast.compare("llama-3.1-70b", price=PRICES | {last: 0.05}, **QUESTION)
        assert page.inner_text("#winner") == comparison.winner.gpu.label != winner
        assert "have been changed" in page.inner_text("#reproduce")
        plots.write_report(comparison, tmp_path / "fresh.html")
        with opened(browser, tmp_path / "fresh.html") as fresh:
            for part in PRICED_PARTS:
                assert page.inner_text(part) == fresh.inner_text(part)


@pytest.mark.parametrize("price", ["", "0", "-1"])
def test_without_a_sound_price_it_ranks_by_throughput_until_one_is_back(browser, report, price):
    with opened(browser, report) as page:
        before = [page.inner_text(part) for part in PRICED_PARTS]
        set_price(page, "mi300x", price)
        rates = page.locator('#ranking [data-label="Tokens/s per GPU"]').all_inner_texts()
        assert rates == sorted(rates, key=lambda rate: -float(rate.replace(",", "")))
        assert "by throughput" in page.inner_text("#ranking .lead")
        set_price(page, "mi300x", 2.5)
        assert [page.inner_text(part) for part in PRICED_PARTS] == before


@pytest.mark.parametrize("width", [320, 390, 900])
def test_it_never_scrolls_sideways(browser, report, width):
    with opened(browser, report, width) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_with_no_set_up_inside_the_targets_no_price_makes_a_winner(browser, tmp_path, awkward_gpu):
    gpu, name = awkward_gpu
    title = "</title><script>console.log('run')</script> {{ 1 }}"
    comparison = tilecast.compare("llama-3.1-8b", gpu=gpu, tp=1, max_tpot_ms=0.1)
    plots.write_report(comparison, tmp_path / "missed.html", title=title)
    with opened(browser, tmp_path / "missed.html", width=390) as page:
        assert page.title() == page.inner_text("h1") == title
        assert "No GPU has a price" in page.inner_text("#cost")
        page.fill(".prices input", "2")
        verdict = page.inner_text("#recommendation")
        assert "No set-up meets the targets" in verdict
        assert f"The nearest is {name}, TP 1 at batch 1" in verdict
        assert "80% range" in page.text_content("#cost table:visible")
        assert name in page.locator("#rooflines svg text").all_text_contents()
        assert page.locator("b").count() == 0
