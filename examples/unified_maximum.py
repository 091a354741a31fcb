"""Pick a unified maximum for each layer of GPT-2, and see how often its rows would fall back.

    pip install -e '.[gpu]' transformers
    python examples/unified_maximum.py [TEXT_FILE]

It runs on the CPU. The maxima are picked on the first half of the text, and rows are counted on the
second. A row is one head of one query, and it falls back if any of its scores leaves the safe range.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from tilecast.kernels import SAFE_RANGES

MODEL = "openai-community/gpt2"
CONTEXT, MOST_PASSAGES = 1024, 8
TAIL = 0.5e-4  # FlashDecoding++ reports the range that holds 99.99% of the scores


@torch.no_grad()
def scores_by_layer(model, passages):
    """For each layer, its scaled scores as [rows, keys], with NaN for those that the mask hides."""
    states = model(passages, output_hidden_states=True).hidden_states
    hidden = ~torch.ones(CONTEXT, CONTEXT, dtype=torch.bool).tril()
    for block, state in zip(model.h, states, strict=False):
        qkv = block.attn.c_attn(block.ln_1(state))
        q, k, _ = qkv.unflatten(2, (3, model.config.n_head, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT / q.shape[-1] ** 0.5
        yield scores.masked_fill(hidden, torch.nan).flatten(0, 2).numpy()


def extremes(scores):
    return np.nanmin(scores, axis=1), np.nanmax(scores, axis=1)


def fallback_share(rows, maximum, safe_range):
    lowest, highest = rows
    return np.mean((lowest - maximum <= safe_range[0]) | (highest - maximum >= safe_range[1]))


def best_maximum(rows, safe_range):
    """The middle one of the whole numbers that send the fewest rows back."""
    candidates = np.arange(np.floor(rows[0].min()), np.ceil(rows[1].max()) + 1)
    shares = np.array([fallback_share(rows, maximum, safe_range) for maximum in candidates])
    best = candidates[shares == shares.min()]
    return best[len(best) // 2]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="by default, Python's language reference")
    path = parser.parse_args().text
    text = path.read_text("utf-8") if path else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split()), verbose=False).input_ids
    count = min(MOST_PASSAGES, len(tokens) // CONTEXT)
    if count < 2:
        parser.error(f"the text has {len(tokens):,} tokens, and needs {2 * CONTEXT:,}")
    halves = torch.tensor(tokens[: count * CONTEXT]).view(count, CONTEXT).chunk(2)
    model = AutoModel.from_pretrained(MODEL).eval()

    print(
        f"{'':5}{'99.99% of scores':>28}",
        *(f"{f'{dtype}: {low:g} to {high:g}':>20}" for dtype, (low, high) in SAFE_RANGES.items()),
    )
    print(f"layer{'range':>18} fall back", *[f"{'maximum':>10} fall back"] * len(SAFE_RANGES))
    shares = []
    for layer, (seen, unseen) in enumerate(
        zip(*(scores_by_layer(model, half) for half in halves), strict=True)
    ):
        low, high = np.nanquantile(seen, [TAIL, 1 - TAIL])
        seen_rows, unseen_rows = extremes(seen), extremes(unseen)
        shares.append([fallback_share(unseen_rows, 0, (low, high))])
        line = f"{layer:5}{f'{low:.1f} to {high:.1f}':>18}{shares[-1][0]:10.1%}"
        for safe_range in SAFE_RANGES.values():
            maximum = best_maximum(seen_rows, safe_range)
            shares[-1].append(fallback_share(unseen_rows, maximum, safe_range))
            line += f"{maximum:11.0f}{shares[-1][-1]:10.1%}"
        print(line)
    print("  all{:28.1%}{:21.1%}{:21.1%}".format(*np.mean(shares, axis=0)))


if __name__ == "__main__":
    main()
