"""What a figure of some answers is called and drawn against."""

from collections.abc import Collection, Sequence

from tilecast.cli.render.columns import cell, label
from tilecast.hw_profiles.figures import DIMENSIONS
from tilecast.tables.answers import Answer

ALWAYS_STATED = ("batch", "context", "input_len", "output_len", "dtype")  # even when left to their defaults


def axes_among(names: Sequence[str], answers: Sequence[Answer]) -> list[str]:
    """The inputs that are numbers throughout, the one with the most values first."""
    values = {name: {one.record[name] for one in answers} for name in names}
    numbers = [name for name in names if all(type(value) in (int, float) for value in values[name])]
    return sorted(numbers, key=lambda name: -len(values[name]))


def conditions(answers: Sequence[Answer], besides: Collection[str]) -> str:
    """The inputs that are the same throughout."""
    point, record = answers[0].point, answers[0].record
    stated = {"gpu", *DIMENSIONS, *point.arguments, *ALWAYS_STATED}.difference(besides)
    keys = [key for key in record if key in stated and record[key] is not None]
    return label(record, [key for key in keys if all(one.record[key] == record[key] for one in answers)])


def subject(answers: Sequence[Answer], otherwise: str) -> str:
    """What ran: "llama-3.1-8b decode", or with no model "Attention prefill"."""
    models, phases = ({one.record.get(key) for one in answers} - {None} for key in ("model", "phase"))
    phase = str(phases.pop()) if len(phases) == 1 else ""
    if len(models) > 1:
        return phase.capitalize() or "Models"
    return f"{cell('model', answers[0].record) if models else otherwise} {phase}".strip()
