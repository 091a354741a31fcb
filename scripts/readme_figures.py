"""Make the README's answer, its errors and the pictures in docs/images again, by running the real commands.

python scripts/readme_figures.py

It needs the test extra, and Chromium on PATH.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import accuracy_summary
from playwright.sync_api import sync_playwright

from tilecast.files import replacing

ROOT = Path(__file__).resolve().parents[1]
IMAGES = ROOT / "docs" / "images"

ANSWER = "decode llama-3.1-8b --gpu a100,h100,mi300x --batch 1 --context 512 --impl fa2"
FIGURES = {
    "roofline.png": "roofline",
    "sweep.png": "decode llama-3.1-8b --gpu a100,h100,mi300x --batch 1..512:x2",
    "timeline.png": "attention --phase prefill --causal --batch 2 --q-heads 16 --head-dim 128 "
    "--kv-len 4k --impl fa2",
}
REPORT = (
    "report llama-3.1-70b --gpu a100,h100,mi300x --input-len 2048 --output-len 256 --max-tpot-ms 40 "
    "--price a100=1.5,h100=3,mi300x=2.5"
)
PAGE_WIDTH = 1120


def tilecast(command: str, *more: str | Path) -> str:
    words = [sys.executable, "-X", "utf8", "-m", "tilecast", *command.split(), *more]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout


def photograph_report(chromium: str, image: Path) -> None:
    """From the top of the page to the end of its latency figures."""
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright, replacing(image) as draft:
        tilecast(REPORT, "-o", report := Path(folder, "report.html"))
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": PAGE_WIDTH, "height": 900}, device_scale_factor=1.5)
        page.goto(report.as_uri())
        height = page.evaluate("document.getElementById('frontier').getBoundingClientRect().bottom") + 24
        page.screenshot(
            path=draft, full_page=True, clip={"x": 0, "y": 0, "width": PAGE_WIDTH, "height": height}
        )


def main() -> None:
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        sys.exit("the picture of the report needs Chromium on PATH")
    for name, command in FIGURES.items():
        tilecast(command, "-o", IMAGES / name)
    photograph_report(chromium, IMAGES / "report.png")
    answer = f"```console\n$ tilecast {ANSWER}\n{tilecast(ANSWER)}```"
    accuracy_summary.write_section(ROOT / "README.md", "answer", answer)
    accuracy_summary.main()


if __name__ == "__main__":
    main()
