"""The HTML report in real headless Chromium."""

import shlex
import shutil
from contextlib import contextmanager

import pytest

import tilecast
from tilecast import plots
from tilecast.cli.app import run
from tilecast.plots.load_curves import latency_against_load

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
def opened(browser, path, width=1200, locale="en-US"):
    """The page, which must log nothing and ask for nothing but itself."""
    page, logged, requested = (
        browser.new_page(viewport={"width": width, "height": 900}, locale=locale),
        [],
        [],
    )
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
            *("Latency against throughput", "Ranking", "What fits", "Where the time goes", "Rooflines"),
            *("Cost", "Assumptions", "Evidence", "Reproduce it"),
        ]
        assert page.inner_text("pre") == f"tilecast {COMMAND} {report}"


def from_the_top(page, selector):
    return [
        one.text_content()
        for one in sorted(page.locator(selector).all(), key=lambda one: one.bounding_box()["y"])
    ]


def test_a_changed_price_gives_the_page_that_its_command_writes(browser, report, tmp_path):
    with opened(browser, report) as page:
        winner, *_, last = ranking(page)
        set_price(page, tilecast.load_gpu(last).name, 0.05)
        assert page.inner_text("#winner") == last != winner
        words = shlex.split(page.inner_text("pre"))
        words[words.index("-o") + 1] = str(tmp_path / "fresh.html")
        assert words.count("--price") == 1 and run(words[1:]) == 0
        with opened(browser, tmp_path / "fresh.html") as fresh:
            for part in (*PRICED_PARTS, "#fits table", "#time dl", "#rooflines", "#evidence"):
                assert page.inner_text(part) == fresh.inner_text(part)
            for part in '[id^="memory-row"][id$="name"]', '[id^="decode-row"][id*="text"]':
                assert from_the_top(page, part) == from_the_top(fresh, part) != []
            for part in ".chart div", "#frontier svg":  # the same colours, too
                assert page.locator(part).first.screenshot() == fresh.locator(part).first.screenshot()


@pytest.mark.parametrize("locale", ["en-US", "de-DE"])
def test_a_price_may_have_a_decimal_comma_or_point_in_any_locale(browser, report, locale):
    with opened(browser, report, locale=locale) as page:
        before = page.inner_text("#cost")
        for typed in "2,5", "2.5", " $2,50 ":
            set_price(page, "mi300x", "")
            assert page.inner_text("#cost") != before
            page.keyboard.type(typed)
            assert page.inner_text("#cost") == before


def test_the_wheel_over_a_price_scrolls_the_page(browser, report):
    with opened(browser, report) as page:
        page.click('input[data-gpu="mi300x"]')
        top = page.evaluate("scrollY")
        page.mouse.wheel(0, 200)
        page.wait_for_function(f"() => scrollY > {top}")
        assert page.input_value('input[data-gpu="mi300x"]') == "2.5"


def test_without_a_sound_price_the_recommendation_says_that_cost_no_longer_ranks(browser, report):
    with opened(browser, report) as page:
        before = [page.inner_text(part) for part in PRICED_PARTS]
        assert "not ranked by cost" not in before[0]
        for price in "", "0", "-1", "two", "1,250", "1.2.3":
            set_price(page, "mi300x", price)
            rates = page.locator('#ranking [data-label="Tokens/s per GPU"]').all_inner_texts()
            assert rates == sorted(rates, key=lambda rate: -float(rate.replace(",", "")))
            said = "not ranked by cost, but by throughput per GPU: there is no valid price for MI300X"
            assert said in page.inner_text("#recommendation")
            assert ("Give a number above 0" in page.inner_text(".prices")) == bool(price)
            set_price(page, "mi300x", 2.5)
            assert [page.inner_text(part) for part in PRICED_PARTS] == before


def test_a_third_gpu_lowers_the_winners_chance(browser, report):
    rates = {
        one.gpu.name: one.best.tokens_per_s_per_gpu
        for one in tilecast.compare("llama-3.1-70b", **QUESTION).choices
    }
    with opened(browser, report) as page:
        chances = []
        for third in 100, 1.13:  # its cost per token, over the winner's
            for gpu, cost in {"h100-sxm": 1, "a100-sxm-80gb": 1.12, "mi300x": third}.items():
                set_price(page, gpu, cost * rates[gpu] / 100)
            chances.append(int(page.inner_text('#recommendation [data-slot="chance"]').rstrip("%")))
        assert chances[1] < chances[0] - 10
        assert "Too close to call" in page.inner_text("#recommendation")


def test_a_fixed_load_is_ranked_by_its_bill(browser, tmp_path):
    # One GPU of either kind holds these users, so the faster one's cheaper tokens save nothing.
    comparison = tilecast.compare("llama-3.1-8b", gpu="a100,h100", users=4, price="a100=2,h100=1")
    plots.write_report(comparison, tmp_path / "users.html")
    with opened(browser, tmp_path / "users.html") as page:
        set_price(page, "h100-sxm", 2.1)
        assert page.inner_text("#recommendation h2") == "1 \N{MULTIPLICATION SIGN} A100 SXM 80 GB"
        assert page.locator(".tiles dd").all_inner_texts()[:3] == ["1", "$2.00", "$1,460"]  # 730 hours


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


def test_a_fleets_page_opens_with_the_bill_and_then_the_tails(browser, tmp_path, collisions):
    question = {"rate": 60, "output_len": 40, "requests": 300, "max_ttft_ms": 500, "max_itl_ms": 80}
    comparison = tilecast.compare("llama-3.1-8b", gpu="a100,h100", tp=1, pp=1, price=2, **question)
    plots.write_report(comparison, tmp_path / "fleet.html")
    winner, other = comparison.choices
    with opened(browser, tmp_path / "fleet.html", width=390) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert page.locator("section > h2").all_inner_texts()[1:4] == [
            "Latency against load",
            "Ranking",
            "How to run it",
        ]
        assert page.inner_text("#plans pre >> nth=0").strip() == winner.launch_command
        for choice, price in (winner, 2), (other, 0.1):
            set_price(page, choice.gpu.name, price)
            bill = price * choice.gpus_needed
            assert page.inner_text("#winner") == choice.gpu.label
            tiles = [
                str(choice.gpus_needed),
                f"${bill:.2f}",
                f"${730 * bill:,.2f}" if bill < 1 else f"${730 * bill:,.0f}",
            ]
            assert page.locator(".tiles dd").all_inner_texts()[:3] == tiles
    figure = latency_against_load(comparison)
    assert collisions(figure) == []
    for axes, target in zip(figure.axes, (500, 80), strict=True):
        assert [target, target] in [list(line.get_ydata()) for line in axes.lines]
