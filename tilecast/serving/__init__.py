"""Whole requests on a server: a run of steps, the search for the best set-up, and its cost."""

from tilecast.serving.calls import compare, generate
from tilecast.serving.comparison import Choice, Comparison
from tilecast.serving.generation import Generation
from tilecast.serving.requests import Serving
from tilecast.serving.simulation import Simulation, simulate
from tilecast.serving.speculation import Speculation

__all__ = [
    "Choice",
    "Comparison",
    "Generation",
    "Serving",
    "Simulation",
    "Speculation",
    "compare",
    "generate",
    "simulate",
]
