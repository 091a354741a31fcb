"""The requests to be served, and how: their lengths, the batching, chunked prefill and speculation."""

from dataclasses import dataclass, replace
from typing import Any, TypedDict

from tilecast.errors import InputError
from tilecast.model.inputs import DEFAULTS
from tilecast.model.llm.checkpoints.load import ModelLike, load_model
from tilecast.model.llm.description import Model


class Serving(TypedDict, total=False):
    """The requests, and how they are served."""

    input_len: int | None
    output_len: int | None
    mode: str | None
    chunk_size: int | None
    max_seqs: int | None
    step_overhead_us: float | None
    draft: ModelLike | float | None
    draft_len: int | None
    acceptance: float | None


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
    max_seqs: int | None = None

    @property
    def context(self) -> int:
        """What a request holds at its end."""
        return self.input_len + self.output_len


def read_requests(**serving: Any) -> Requests:
    """The arguments of `Serving`, with their defaults."""
    requests = Requests(**{name: serving.get(name, DEFAULTS[name]) for name in Serving.__annotations__})
    if "acceptance" not in serving:
        if serving.keys() & {"draft", "draft_len"}:
            raise InputError("speculation needs `acceptance`, the share of drafts accepted, such as 0.7")
        return replace(requests, acceptance=0.0)
    return replace(requests, draft=_read_draft(serving.get("draft", "ngram")))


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
