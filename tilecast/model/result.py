"""What every answer can do. Its words come from the layers above, which are imported only when asked."""


class Result:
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
