"""The samples were recorded on an H200 with torch 2.11 and Nsight Compute 2025.3, and cut down."""

import json
from pathlib import Path

import pytest

H100 = {"id": 0, "name": "NVIDIA H100 80GB HBM3", "numSms": 132, "totalGlobalMem": 85018279936}


@pytest.fixture(scope="session")
def samples():
    return Path(__file__).parent / "samples"


class Recorder:
    """Builds a small trace, an event at a time."""

    def __init__(self, path):
        self.path, self.events = path, []

    def op(self, name, *arguments, dtype="c10::BFloat16", ts=None, dur=1):
        """An argument is a tensor's dimensions, a scalar's text or None. Returns the operation's id."""
        tensors = [isinstance(one, list) for one in arguments]
        args = {
            "External id": (own := len(self.events) + 1),
            "Input Dims": [one if tensor else [] for one, tensor in zip(arguments, tensors, strict=True)],
            "Input type": [dtype if tensor else "Scalar" for tensor in tensors],
            "Concrete Inputs": [one if isinstance(one, str) else "" for one in arguments],
        }
        start = 10 * own if ts is None else ts
        self.events.append({"cat": "cpu_op", "name": name, "tid": 1, "ts": start, "dur": dur, "args": args})
        return own

    def kernel(self, op=None, name="kernel", dur=100, ts=None, device=0):
        args = {"device": device} | ({"External id": op} if op else {})
        start = 1000 * len(self.events) if ts is None else ts
        self.events.append({"cat": "kernel", "name": name, "ts": start, "dur": dur, "args": args})

    def saved(self, devices=(H100,)):
        self.path.write_text(json.dumps({"traceEvents": self.events, "deviceProperties": devices}))
        return self.path


@pytest.fixture
def trace(tmp_path):
    return Recorder(tmp_path / "trace.json")
