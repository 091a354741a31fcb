"""A continuous-batching server, step by step: traffic and a plan in, each request's latencies out."""

from tilecast.serving.simulation.calls import simulate
from tilecast.serving.simulation.cluster import run
from tilecast.serving.simulation.plan import Plan
from tilecast.serving.simulation.result import Simulation
from tilecast.serving.simulation.traffic import Request, Traffic, TrafficOptions, read_traffic

__all__ = ["Plan", "Request", "Simulation", "Traffic", "TrafficOptions", "read_traffic", "run", "simulate"]
