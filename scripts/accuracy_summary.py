"""Write the README's errors from the tables of docs/accuracy.md, so that the two pages agree.

python scripts/accuracy_summary.py
"""

import re
import sys
from pathlib import Path

from tilecast.files import write_text
from tilecast.tables.write import markdown_table

ROOT = Path(__file__).resolve().parents[1]
README, PAGE = ROOT / "README.md", ROOT / "docs" / "accuracy.md"

# For each GPU: who timed it and with which attention kernels, and which of the page's lines hold its errors.
OURS = ("us", "PyTorch's FA2 and cuDNN", "(FA2|cuDNN) ", "cuBLAS GEMM, 16-bit", "(decode|prefill) step")
SUMMARY = {
    "H100 SXM": OURS,
    "H200": OURS,
    "A100 SXM 80 GB": ("others", "vLLM's and SGLang's", "attention ", "GEMM ", None),
    "MI300X": ("others", "AITER's, in prefill", "attention prefill", "GEMM ", "request latency"),
}


def _place(name: str) -> re.Pattern[str]:
    return re.compile(f"(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)", re.DOTALL)


def write_section(page: Path, name: str, section: str) -> None:
    text, found = _place(name).subn(lambda _: f"{section}\n", page.read_text("utf-8"))
    if not found:
        sys.exit(f"{page} needs the lines <!-- {name} --> and <!-- /{name} -->")
    write_text(page, text)


def _lines(page: str, name: str) -> list[dict[str, str]]:
    """A table of the page, with each cell under its column's heading."""
    header, _, *rows = (
        [cell.strip(" *") for cell in line.strip("|").split("|")]
        for line in _place(name).search(page)[0].splitlines()
    )
    return [dict(zip(header, row, strict=True)) for row in rows]


def _span(lines: list[dict[str, str]], column: str = "error %") -> str:
    values = sorted({line[column] for line in lines} - {"-"}, key=float)
    return f"{values[0]} to {values[-1]}%" if values[1:] else f"{values[0]}%"


def summary(page: str) -> str:
    lines = _lines(page, "measured") + _lines(page, "published")
    rows, shown = [], []
    for gpu, (timer, kernels, *patterns) in SUMMARY.items():
        errors = []
        for pattern in patterns:
            its = [
                one for one in lines if pattern and one["GPU"] == gpu and re.match(pattern, one["timings"])
            ]
            errors.append(_span(its) if pattern else "not checked")
            shown += its
        rows.append((gpu, timer, kernels, *errors))
    header = ("GPU", "timed by", "attention kernels", "attention", "16-bit GEMM", "whole model")
    unfitted = {line["timings"]: line["error %"] for line in _lines(page, "libraries")}
    return (
        f"{markdown_table(header, rows)}\n\n"
        f"A roofline at rated peaks is {_span(shown, 'rated roofline %')} off on the same kernels.\n\n"
        "**The default attention kernel on H100 and H200 is FlashAttention-3, and its errors are larger.**\n"
        "Against our timings of that library, to which nothing was fitted, tilecast is "
        f"{unfitted['FA3 prefill']}% off in prefill and {unfitted['FA3 decode']}% off in decode."
    )


def main() -> None:
    write_section(README, "accuracy", summary(PAGE.read_text("utf-8")))


if __name__ == "__main__":
    main()
