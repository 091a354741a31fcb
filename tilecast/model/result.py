"""What every answer can do. Its words and rows come from the layers above, imported only when asked for."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from tilecast.errors import InputError


class Result:
    # The public call that gave it, and its arguments. A part of another result has none.
    question: tuple[Callable[..., Any], Mapping[str, Any]] | None = None

    def __init_subclass__(cls) -> None:
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]  # as its own, so that dataclass adds none

    def __repr__(self) -> str:
        from tilecast.tables.answers import brief

        return f"<{type(self).__name__}: {brief(self)}>"

    def to_dict(self) -> dict[str, Any]:
        """The flat row that `--format csv` writes. Of a comparison, that of its first choice."""
        from tilecast.tables.answers import records_of

        return records_of(self)[0]

    def explain(self) -> str:
        """The text that `--explain` prints."""
        from tilecast.cli.render.respond import explained

        return explained(self)

    @property
    def notes(self) -> tuple[str, ...]:
        """What was assumed, in sentences."""
        from tilecast.explain.assumptions import notes

        return tuple(notes(self))

    @property
    def warnings(self) -> tuple[str, ...]:
        """What may make the answer wrong or unusable."""
        from tilecast.explain.assumptions import warnings

        return tuple(warnings(self))

    def answering(self, call: Callable[..., Any], arguments: Mapping[str, Any]) -> Self:
        """A copy that remembers its question, since a cache may share the original."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), question=(call, arguments))
        return copy

    def asked_again(self, **changes: Any) -> Self:
        """The answer to its question with some arguments changed."""
        if not self.question:
            raise InputError("this is a part of another result, so it cannot be asked again")
        call, arguments = self.question
        answer: Self = call(**{**arguments, **changes})
        return answer
