"""Time whole steps of dense models on this GPU: `python benchmarks/steps.py TABLE.csv > timed.csv`.

TABLE has the columns model, phase, batch and context, as the recorded model tables do. A layer is
add+norm, QKV, RoPE+append, FA2, the output projection, add+norm, gate/up, SiLU-times-up and down, in
bf16; the head runs on each sequence's last token. Biases, QK-norm and windows are left out. The three
element-wise kernels are in Triton, which torch installs.
"""

import sys
from pathlib import Path

import torch
import triton
import triton.language as tl

from tilecast import load_model
from tilecast.tables.read import read_rows
from tilecast.tables.write import write_csv
from tilecast.validate.measure.card import Card
from tilecast.validate.measure.library import cublas, fa2

HEADS_A_BLOCK, COLUMNS_A_BLOCK = 16, 1024
WEIGHT_DEVIATION = 0.02


@triton.jit
def _add_norm(x, residual, gain, out, width, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + column, column < width
    total = tl.load(x + at, inside, 0.0).to(tl.float32) + tl.load(residual + at, inside, 0.0).to(tl.float32)
    tl.store(residual + at, total, inside)
    scale = tl.rsqrt(tl.sum(total * total) / width + 1e-5)
    tl.store(out + at, total * scale * tl.load(gain + column, inside, 0.0).to(tl.float32), inside)


@triton.jit
def _silu_times_up(x, out, width, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    gate = tl.load(x + row * 2 * width + column, inside, 0.0).to(tl.float32)
    up = tl.load(x + row * 2 * width + width + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * width + column, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _load_halves(at, mask, D: tl.constexpr):
    return tl.load(at, mask, 0.0).to(tl.float32), tl.load(at + D // 2, mask, 0.0).to(tl.float32)


@triton.jit
def _store_halves(at, low, high, mask, D: tl.constexpr):
    tl.store(at, low, mask)
    tl.store(at + D // 2, high, mask)


@triton.jit(do_not_specialize=["q_len", "kv_len"])
def _rope_append(
    qkv,
    turns,
    q,
    k,
    v,
    q_len,
    kv_len,
    HQ: tl.constexpr,
    HK: tl.constexpr,
    D: tl.constexpr,
    HALF: tl.constexpr,
    GROUP: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    head, i = (tl.program_id(1) * GROUP + tl.arange(0, GROUP))[:, None], tl.arange(0, HALF)[None, :]
    position, inside = kv_len - q_len + token % q_len, (i < D // 2) & (head < HQ + 2 * HK)
    low, high = _load_halves(qkv + (token * (HQ + 2 * HK) + head) * D + i, inside, D)
    cos, sin = _load_halves(turns + position * D + i, i < D // 2, D)
    new_low, new_high = low * cos - high * sin, high * cos + low * sin
    slot = ((token // q_len * kv_len + position) * HK + head - HQ) * D + i
    _store_halves(q + (token * HQ + head) * D + i, new_low, new_high, inside & (head < HQ), D)
    _store_halves(k + slot, new_low, new_high, inside & (head >= HQ) & (head < HQ + HK), D)
    _store_halves(v + slot - HK * D, low, high, inside & (head >= HQ + HK), D)


def add_norm(x, residual, gain):
    out, block = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
    _add_norm[(len(x),)](x, residual, gain, out, x.shape[1], block, num_warps=8 if block > 2048 else 4)
    return out


def silu_times_up(x):
    out = x.new_empty(len(x), width := x.shape[1] // 2)
    _silu_times_up[len(x), triton.cdiv(width, COLUMNS_A_BLOCK)](x, out, width, COLUMNS_A_BLOCK)
    return out


def rope_append(qkv, turns, k, v, q_heads):
    batch, kv_len, kv_heads, head_dim = k.shape
    q = qkv.new_empty(batch, len(qkv) // batch, q_heads, head_dim)
    grid = len(qkv), triton.cdiv(q_heads + 2 * kv_heads, HEADS_A_BLOCK)
    sizes = q_heads, kv_heads, head_dim, triton.next_power_of_2(head_dim // 2), HEADS_A_BLOCK
    _rope_append[grid](qkv, turns, q, k, v, q.shape[1], kv_len, *sizes)
    return q


def step(model, phase, batch, context, device="cuda"):
    """What the stopwatch takes. Its launches share weights and caches, which are far larger than L2."""

    def random(*shape, deviation=WEIGHT_DEVIATION):
        return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, deviation)

    [attention], [mlp], hidden = model.attention, model.feed_forward, model.hidden
    q_heads, kv_heads, head_dim = attention.q_heads, attention.kv_heads, attention.head_dim
    shapes = ((q_heads + 2 * kv_heads) * head_dim, hidden), (hidden, q_heads * head_dim)
    shapes += (2 * mlp.width, hidden), (hidden, mlp.width)
    weights = [[random(*shape) for shape in shapes] for _ in range(model.layers)]
    caches = [[random(batch, context, kv_heads, head_dim, deviation=1) for _ in "kv"] for _ in weights]
    head, turns = random(model.vocab, hidden), random(context, head_dim, deviation=0.7)
    gains = 1 + random(model.layers + 1, 2, hidden)
    q_len = context if phase == "prefill" else 1

    def forward(x, residual):
        for (qkv, output, gate_up, down), (k, v), gain in zip(weights, caches, gains, strict=False):
            q = rope_append(cublas(add_norm(x, residual, gain[0]), qkv), turns, k, v, q_heads)
            x = cublas(fa2(q, k, v, causal=q_len > 1).view(len(x), -1), output)
            x = cublas(silu_times_up(cublas(add_norm(x, residual, gain[1]), gate_up)), down)
        return cublas(add_norm(x, residual, gains[-1, 0]).view(batch, q_len, hidden)[:, -1], head)

    def prepare(draw):
        x, residual = draw(batch * q_len, hidden), draw(batch * q_len, hidden).clone()
        return lambda: forward(x, residual)

    return prepare


def timed_rows(path):
    card = Card()
    for row in read_rows(path):
        shape = {name: row.arguments[name] for name in ("phase", "batch", "context")}
        timing = card.stopwatch.time(step(load_model(row.arguments["model"]), **shape))
        about = {"gpu": card.nearest_profile().name, "impl": "fa2", "model": row.cells["model"], **shape}
        yield about | {
            "dtype": "bf16",
            "time_us": f"{timing.time_us:.2f}",
            "spread_pct": f"{timing.spread_pct:.1f}",
        }


if __name__ == "__main__":
    keys = ("gpu", "impl", "model", "phase", "batch", "context", "dtype", "time_us", "spread_pct")
    write_csv(timed_rows(Path(sys.argv[1])), keys, sys.stdout)
