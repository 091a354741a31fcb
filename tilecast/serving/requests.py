"""The requests to be served, and how: their lengths, the batching, chunked prefill and speculation."""

import math
from dataclasses import dataclass
from typing import TypedDict, Unpack

from tilecast.errors import InputError, require_choice, require_sizes
from tilecast.model.llm.checkpoints.load import ModelLike, load_model
from tilecast.model.llm.description import Model

MODES = ("static", "serving")
INPUT_LEN, OUTPUT_LEN = 1024, 256


class Serving(TypedDict, total=False):
    """The requests, and how they are served. Whatever is absent or None takes its default."""

    input_len: int | None  # 1,024
    output_len: int | None  # 256
    mode: str | None  # `static`, one batch run to its end, or `serving`, a batch always in flight
    chunk_size: int | None  # the most prompt tokens in one step: no limit
    step_overhead_us: float | None  # the caller's own cost in every step: 0
    draft: ModelLike | float | None  # a model, "ngram", or a drafted token's cost as a fraction of a step
    draft_len: int | None  # the best
    acceptance: float | None  # the chance that a drafted token is accepted


@dataclass(frozen=True)
class Requests:
    input_len: int
    output_len: int
    mode: str
    chunk_size: int | None
    step_overhead_us: float
    draft: Model | float | None
    draft_len: int | None
    acceptance: float

    @property
    def context(self) -> int:
        """What a request holds at its end."""
        return self.input_len + self.output_len


def read_requests(default_mode: str, **serving: Unpack[Serving]) -> Requests:
    """Check the arguments and fill in their defaults."""
    sizes = {name: serving.get(name) for name in ("input_len", "output_len", "chunk_size", "draft_len")}
    require_sizes(**{name: size for name, size in sizes.items() if size is not None})  # type: ignore[arg-type]
    mode = (serving.get("mode") or default_mode).strip().lower()
    require_choice("mode", mode, MODES)
    overhead_us = serving.get("step_overhead_us") or 0.0
    if not 0 <= overhead_us < math.inf:
        raise InputError(f"`step_overhead_us` must be 0 or more, not {overhead_us}")
    draft, draft_len, acceptance = serving.get("draft"), serving.get("draft_len"), serving.get("acceptance")
    if acceptance is None and (draft is not None or draft_len):
        raise InputError("speculation needs `acceptance`, the share of drafted tokens accepted, such as 0.7")
    if acceptance is not None and not 0 <= acceptance <= 1:
        raise InputError(f"`acceptance` must be from 0 to 1, not {acceptance}")
    return Requests(
        serving.get("input_len") or INPUT_LEN,
        serving.get("output_len") or OUTPUT_LEN,
        mode,
        serving.get("chunk_size"),
        overhead_us,
        None if acceptance is None else _read_draft("ngram" if draft is None else draft),
        draft_len,
        acceptance or 0.0,
    )


def _read_draft(draft: ModelLike | float) -> Model | float:
    if isinstance(draft, Model):
        return draft
    text = str(draft).strip()
    if text.lower() in ("ngram", "n-gram"):
        return 0.0
    try:
        cost = float(text)
    except ValueError:
        return load_model(text)
    if not 0 <= cost <= 1:
        raise InputError(f"as a fraction of a step, `draft` must be from 0 to 1, not {text}")
    return cost
