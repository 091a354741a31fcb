"""Time real vLLM servers under load, for the replays that fit and check `tilecast simulate`.

    python scripts/measure_servers.py h100-sxm HOST OUT 'qwen3-0.6b.json --kv-cache-memory-bytes 20G' ...

Each argument is a config.json and its flags for `vllm serve`. The weights are vLLM's dummy ones and the
tokenizer is made up, so nothing is downloaded. The servers start together on loopback, so their caches
must fit the GPU together. They are then loaded one at a time. Rows are added to OUT's runs.csv and
requests.csv. To replay them, put any config that is not a preset in OUT's models/, and write what the flags
changed into the `options` column, as `simulate`'s keywords: draft_len=3;max_seqs=256.
"""

import argparse
import asyncio
import csv
import json
import math
import os
import random
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

FIRST_PORT = 8471
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
}
CLOSED_LOOPS = (  # clients, and their mean input and output lengths
    *((1, 128, 64), (1, 2048, 32), (1, 12000, 16), (4, 512, 96)),
    *((16, 1024, 96), (8, 6000, 64), (64, 256, 96), (160, 512, 96)),
)
# Each one's share of the rate that a burst reached, and its prefix's length.
OPEN_LOOPS = (("poisson", 0.3, 0), ("poisson", 0.6, 0), ("poisson", 0.85, 0), ("prefix", 0.5, 2048))
CLOSED_S, OPEN_S, BURST_REQUESTS, PREFIXES, START_S = 1.5, 5.5, 200, 4, 330


class Request(NamedTuple):
    input_len: int
    output_len: int
    prefix_id: int | str = ""
    prefix_len: int = 0


class Reply(NamedTuple):
    sent_s: float
    request: Request
    pieces_s: list[float]


class Server(NamedTuple):
    config: Path
    flags: list[str]
    url: str
    log: Path
    process: subprocess.Popen[bytes]

    def logged(self, pattern: str) -> int:
        return int(re.findall(pattern, self.log.read_text("utf-8"))[0].replace(",", ""))


class Client:
    """Prompts are random token ids, sampled at temperature 1 to a fixed length."""

    def __init__(self, server: Server, session: aiohttp.ClientSession, seed: int) -> None:
        self._url, self._session = server.url, session
        self._vocab = json.loads(server.config.read_text("utf-8"))["vocab_size"]
        self._longest = server.logged(r"max_seq_len=(\d+)")
        self._random, self._ids = random.Random(seed), np.random.default_rng(seed)
        self._prefixes: dict[int | str, list[int]] = {}

    async def runs(self) -> AsyncIterator[tuple[dict[str, Any], list[Reply]]]:
        for count in (1, 8, 100):  # some kernels compile at first use
            await self.open_loop(math.inf, self.chat, count)
        for clients, *lengths in CLOSED_LOOPS:
            if 1.2 * sum(lengths) < self._longest:
                replies = await self.closed_loop(clients, partial(self.near, *lengths))
                yield {"load": "closed", "concurrency": clients}, replies
        burst = await self.open_loop(math.inf, self.chat, BURST_REQUESTS)
        yield {"load": "burst"}, burst
        for load, share, prefix_len in OPEN_LOOPS:
            rate = round(share * BURST_REQUESTS / duration_s(burst), 1)
            replies = await self.open_loop(rate, partial(self.chat, prefix_len), round(OPEN_S * rate))
            yield {"load": load, "rate": rate}, replies

    def near(self, input_len: int, output_len: int) -> Request:
        return Request(*(round(n * self._random.uniform(0.8, 1.2)) for n in (input_len, output_len)))

    def chat(self, prefix_len: int = 0) -> Request:
        own = min(self._longest - 300 - prefix_len, 12000, 16 + round(self._random.lognormvariate(6.2, 1.0)))
        output_len = min(200, 4 + round(self._random.lognormvariate(4.0, 0.6)))
        prefix_id = self._random.randrange(PREFIXES) if prefix_len else ""
        return Request(own + prefix_len, output_len, prefix_id, prefix_len)

    async def closed_loop(self, clients: int, draw: Callable[[], Request]) -> list[Reply]:
        """Each client sends at least two requests, and then more until the time is up."""
        end_s = time.perf_counter() + CLOSED_S

        async def client() -> list[Reply]:
            replies: list[Reply] = []
            while len(replies) < 2 or time.perf_counter() < end_s:
                request = draw()
                replies.append(await self._send(request, self._body(request)))
            return replies

        return [one for its in await asyncio.gather(*(client() for _ in range(clients))) for one in its]

    async def open_loop(self, rate: float, draw: Callable[[], Request], count: int) -> list[Reply]:
        requests = [draw() for _ in range(count)]
        bodies, tasks, due_s = list(map(self._body, requests)), [], time.perf_counter()
        for request, body in zip(requests, bodies, strict=True):
            await asyncio.sleep(max(0, due_s - time.perf_counter()))
            tasks.append(asyncio.create_task(self._send(request, body)))
            due_s += self._random.expovariate(rate)
        return await asyncio.gather(*tasks)

    def _body(self, request: Request) -> str:
        ids = self._ids.integers(10, self._vocab - 1000, request.input_len).tolist()
        prefix = self._prefixes.setdefault(request.prefix_id, ids[: request.prefix_len])
        prompt, tokens = prefix + ids[len(prefix) :], request.output_len
        fixed = {"model": "m", "ignore_eos": True, "temperature": 1.0, "stream": True}
        return json.dumps(fixed | {"prompt": prompt, "max_tokens": tokens})

    async def _send(self, request: Request, body: str) -> Reply:
        reply, headers = Reply(time.perf_counter(), request, []), {"Content-Type": "application/json"}
        async with self._session.post(f"{self._url}/v1/completions", data=body, headers=headers) as response:
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b'data: {"error'):
                    raise RuntimeError(line)
                if line.startswith(b"data: {"):
                    reply.pieces_s.append(time.perf_counter())
        return reply


def duration_s(replies: list[Reply]) -> float:
    return max(reply.pieces_s[-1] for reply in replies) - min(reply.sent_s for reply in replies)


def record(out: Path, run: dict[str, Any], replies: list[Reply]) -> None:
    start_s = min(reply.sent_s for reply in replies)
    rows = [
        {"run": run["run"], "arrival_s": round(sent_s - start_s, 4), **request._asdict()}
        | {"ttft_ms": round(1e3 * (pieces_s[0] - sent_s), 2)}
        | {"latency_ms": round(1e3 * (pieces_s[-1] - sent_s), 2)}
        for sent_s, request, pieces_s in sorted(replies, key=lambda reply: reply.sent_s)
    ]
    inputs, outputs, ttft_ms, latency_ms = (
        np.array([row[key] for row in rows]) for key in ("input_len", "output_len", "ttft_ms", "latency_ms")
    )
    figures = {"input_len": inputs.mean(), "output_len": outputs.mean(), "duration_s": duration_s(replies)}
    figures |= {"tokens_per_s": outputs.sum() / duration_s(replies), "latency_s": latency_ms.mean() / 1e3}
    itl_ms = 1e3 * np.concatenate([np.diff(reply.pieces_s) for reply in replies])
    for name, values in {
        "ttft": ttft_ms,
        "tpot": (latency_ms - ttft_ms) / (outputs - 1),
        "itl": itl_ms,
    }.items():
        p50, p99 = np.percentile(values, (50, 99))
        figures |= {f"{name}_ms": values.mean(), f"{name}_p50_ms": p50, f"{name}_p99_ms": p99}
    rounded = {key: round(float(value), 3) for key, value in figures.items()}
    append(out / "runs.csv", [run | {"requests": len(rows)} | rounded])
    append(out / "requests.csv", rows)


def append(path: Path, rows: list[dict[str, Any]]) -> None:
    with path.open("a", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        if not file.tell():
            writer.writeheader()
        writer.writerows(rows)


@contextmanager
def serving(config: Path, flags: list[str], port: int, out: Path) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as name, (log := out / f"{port}.log").open("wb") as file:
        folder, text = Path(name), config.read_text("utf-8")
        (folder / "config.json").write_text(text, "utf-8")
        words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(json.loads(text)["vocab_size"])}, "w0"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        words.save(str(folder / "tokenizer.json"))
        special = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w1", "bos_token": "w2"}
        (folder / "tokenizer_config.json").write_text(json.dumps(special), "utf-8")
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", name, "--load-format", "dummy"]
        command += ["--served-model-name", "m", "--host", "127.0.0.1", "--port", str(port)]
        # With a cache of a given size, the fraction only has to be free at the start.
        command += ["--disable-uvicorn-access-log", "--gpu-memory-utilization", "0.05", *flags]
        env = ENVIRONMENT | os.environ
        process = subprocess.Popen(command, stdout=file, stderr=file, env=env, start_new_session=True)
        try:
            yield Server(config, flags, f"http://127.0.0.1:{port}", log, process)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def started(server: Server, deadline_s: float) -> bool:
    while server.process.poll() is None and time.monotonic() < deadline_s:
        if "Application startup complete" in server.log.read_text("utf-8"):
            return True
        time.sleep(0.5)
    print(f"{server.config.stem} did not start; see {server.log}", file=sys.stderr)
    return False


async def measure(server: Server, place: dict[str, str], out: Path, seed: int) -> None:
    about = place | {"model": server.config.stem, "engine": "vllm", "options": ""}
    about["kv_tokens"] = str(server.logged(r"GPU KV cache size: ([\d,]+) tokens"))
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True)) as session:
        number = 0
        async for load, replies in Client(server, session, seed).runs():
            number += 1
            run = {
                "run": f"{place['host']}/{about['model']}/{number}",
                **about,
                "load": "",
                "concurrency": "",
                "rate": "",
            }
            record(out, run | load, replies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gpu")
    parser.add_argument("host", help="a label for this machine, since hosts differ in speed")
    parser.add_argument("out", type=Path)
    parser.add_argument("servers", nargs="+", type=shlex.split)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        servers = [
            stack.enter_context(serving(Path(config), flags, port, given.out))
            for port, (config, *flags) in enumerate(given.servers, FIRST_PORT)
        ]
        deadline_s = time.monotonic() + START_S
        ready = [server for server in servers if started(server, deadline_s)]
        for seed, server in enumerate(ready, given.seed):
            asyncio.run(measure(server, {"gpu": given.gpu, "host": given.host}, given.out, seed))
    sys.exit(len(ready) < len(servers))


if __name__ == "__main__":
    main()
