from contextlib import contextmanager
from itertools import combinations

import numpy as np
import pytest
from matplotlib.path import Path
from matplotlib.text import Text
from matplotlib.transforms import Affine2D

from tilecast import plots
from tilecast.cli.app import run

AWKWARD = "<b>$x^2$ & *a|b* </script> [bold]"


@pytest.fixture(scope="session")
def awkward_gpu(tmp_path_factory):
    """The path of a GPU whose name is markup in every format, and that name."""
    path = tmp_path_factory.mktemp("gpu") / "odd.toml"
    path.write_text(f'base = "h100"\nname = "{AWKWARD}"\nsms = 64\n')
    return str(path), AWKWARD


@pytest.fixture
def full_disk():
    """A context in which a write fails once its file passes 8 KiB."""
    resource = pytest.importorskip("resource")

    @contextmanager
    def limited():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return limited


@pytest.fixture
def drawn(monkeypatch, tmp_path):
    """Run a command with -o, and return the figure that it would save, which must be legible."""

    def draw(command, *more):
        figures = []
        monkeypatch.setattr(plots, "save", lambda figure, path: figures.append(figure))
        assert run([*command.split(), *more, "-o", str(tmp_path / "figure.png")]) == 0
        assert collisions(figures[0]) == []
        return figures[0]

    return draw


@pytest.fixture(name="collisions")
def collisions_fixture():
    return collisions


def collisions(figure):
    """The texts that leave the figure, and the pairs that overlap, as they are really drawn."""
    outlines, draw = [], Text.draw

    def record(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text():
            outlines.append((text.get_text(), outline(text, renderer)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Text, "draw", record)
        figure.draw_without_rendering()
    frame = figure.bbox.padded(1)
    outside = [name for name, box in outlines if frame.count_contains(box.vertices) < len(box.vertices)]
    return outside + [
        (a, b) for (a, first), (b, second) in combinations(outlines, 2) if first.intersects_path(second)
    ]


def outline(text, renderer):
    """A text's box, turned as the text is, less a pixel all round."""
    angle, centre = text.get_rotation(), Text.get_window_extent(text, renderer).get_points().mean(axis=0)
    text.set_rotation(0)
    half = Text.get_window_extent(text, renderer).size / 2 - 1
    text.set_rotation(angle)
    corners = half * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1)])
    return Path(Affine2D().rotate_deg(angle).translate(*centre).transform(corners), closed=True)
