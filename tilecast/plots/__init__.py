"""Figures. Each function returns a matplotlib figure, which `save` writes to a file."""

from tilecast.plots.accuracy import predicted_against_measured
from tilecast.plots.breakdowns import memory_budget, time_by_kind, time_by_operation, traffic_by_level
from tilecast.plots.frontier import latency_throughput
from tilecast.plots.rooflines import Mark, roofline
from tilecast.plots.saving import check_format, save
from tilecast.plots.sweeps import Input, Reading, bars, heat_map, lines
from tilecast.plots.timelines import timeline

__all__ = [
    "Input",
    "Mark",
    "Reading",
    "bars",
    "check_format",
    "heat_map",
    "latency_throughput",
    "lines",
    "memory_budget",
    "predicted_against_measured",
    "roofline",
    "save",
    "time_by_kind",
    "time_by_operation",
    "timeline",
    "traffic_by_level",
]
