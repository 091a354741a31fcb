"""The vocabulary of a forward step: the tokens that go in, and the named workloads that they become."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from tilecast.model.dtypes import ELEMENT_BYTES
from tilecast.model.launch import ceil_div
from tilecast.model.llm.deployment import Deployment, Weight
from tilecast.model.workloads import Collective, Elementwise, Gemm, Workload

Group = Literal["attention", "matmul", "experts", "elementwise", "communication", "engine"]


class Part(NamedTuple):
    """Sequences that each add `q_len` tokens and then hold `kv_len`. A step holds any number of parts."""

    phase: Literal["prefill", "decode"]
    batch: int
    q_len: int
    kv_len: int

    @property
    def tokens(self) -> int:
        return self.batch * self.q_len

    @property
    def sampled(self) -> int:
        """Tokens that reach the head: a prompt's last, or every one that is being verified."""
        return self.batch if self.phase == "prefill" else self.tokens


Parts = Sequence[Part]


def count_tokens(parts: Parts) -> int:
    return sum([part.batch * part.q_len for part in parts])


def fullest_share(parts: Parts, groups: int) -> Parts:
    """What the first of `groups` gets when the sequences are dealt in turn, the largest first."""
    if groups == 1:
        return parts
    share, dealt = [], 0
    for part in sorted(parts, key=lambda part: (part.q_len, part.kv_len), reverse=True):
        if batch := ceil_div(dealt + part.batch, groups) - ceil_div(dealt, groups):
            share.append(part._replace(batch=batch))
        dealt += part.batch
    return share


class Call(NamedTuple):
    name: str
    group: Group
    workload: Workload
    repeats: int = 1
    stand_in: bool = False  # the workload only resembles what runs, so its timings are no evidence
    hidden: bool = False  # it runs inside or beside another call, so only its HBM traffic adds time


Calls = Iterator[Call]


def product(name: str, tokens: int, weight: Weight) -> Call:
    return Call(name, "matmul", Gemm(tokens, *weight))


def one_pass(
    deployment: Deployment,
    name: str,
    tokens: int,
    reads: float,
    writes: float,
    flops: float = 0,
    exps: float = 0,
    reduces: bool = False,
) -> Call:
    """A kernel that `reads` and `writes` so many values a token, with `flops` and `exps` for each written."""
    size, written = ELEMENT_BYTES[deployment.wide_dtype], tokens * writes
    work = Elementwise(
        name, tokens, tokens * reads * size, written * size, written * flops, written * exps, reduces
    )
    return Call(name, "elementwise", work)


def exchange(deployment: Deployment, name: str, op: str, gpus: int, values: float) -> Calls:
    if gpus > 1:
        size = ELEMENT_BYTES[deployment.wide_dtype]
        yield Call(name, "communication", Collective(op, gpus, values * size, deployment.network))
