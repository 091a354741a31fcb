"""Figures and the report. Each figure is a function that returns a matplotlib figure, for `save` to write."""

from tilecast.plots.accuracy import predicted_against_measured
from tilecast.plots.breakdowns import memory_budget, time_by_kind, time_by_operation, traffic_by_level
from tilecast.plots.frontier import latency_throughput
from tilecast.plots.heat_maps import heat_map
from tilecast.plots.readings import Input, Reading
from tilecast.plots.report import write_report
from tilecast.plots.rooflines import roofline
from tilecast.plots.rooflines.trails import Mark
from tilecast.plots.saving import check_format, save
from tilecast.plots.servers import latency_percentiles, run_over_time
from tilecast.plots.sweeps import bars, lines
from tilecast.plots.timelines import timeline

__all__ = [
    "Input",
    "Mark",
    "Reading",
    "bars",
    "check_format",
    "heat_map",
    "latency_percentiles",
    "latency_throughput",
    "lines",
    "memory_budget",
    "predicted_against_measured",
    "roofline",
    "run_over_time",
    "save",
    "time_by_kind",
    "time_by_operation",
    "timeline",
    "traffic_by_level",
    "write_report",
]
