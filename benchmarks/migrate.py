"""What clients see while their replica is migrated or checkpointed, beside stop-and-copy and recomputing.

usage: python -m benchmarks.migrate MODEL FOLDER [--streams 32] [--context 4096] [--runs 3] [-- VLLM ARGUMENTS]

FOLDER gets two stores. The second stands for another host, reached over loopback TCP. On a GPU all engines share it,
so give `--kv-cache-memory-bytes`. `--max-model-len` must be 3,000 above the context.
The destination is idle until the requests commit.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.handover import LIVE, RECOMPUTE, STOP_AND_COPY
from benchmarks.servers import NAME, seconds_per_token, snapserve
from snapserve.fleet import channel, client, gpus

_USUAL_TOKENS, _MOST_TOKENS = 24, 3000
Times = list[list[float]]
"""For each stream, when each of its tokens came."""


class Host:
    def __init__(self, home: Path, model: str, arguments: list[str]) -> None:
        self.home, self._model, self._arguments = home, model, arguments
        self.url = ""

    def run(self, *words: object) -> Any:
        return json.loads(snapserve(words[0], "--json", *words[1:], home=self.home))

    @contextlib.contextmanager
    def process(self, *words: object) -> Iterator["subprocess.Popen[str]"]:
        environment = os.environ | {"SNAPSERVE_HOME": str(self.home)}
        command = [sys.executable, "-m", *map(str, words)]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield process
            finally:
                process.terminate()

    @contextlib.contextmanager
    def warm(self, *options: object) -> Iterator[None]:
        self.run("snapshot", self._model)
        channel.log_file(self.home, "agent").parent.mkdir(parents=True, exist_ok=True)
        (self.home / "way").write_text(LIVE)
        with self.process("benchmarks.handover", self.home):
            while not (connection := client.connect(self.home)):
                time.sleep(0.05)
            try:
                with connection:  # An agent with no deployment exits when its last client leaves.
                    options += ("--name", NAME, "--port=0", *["--share-gpu"] * bool(gpus.usable_gpus()))
                    self.url = self.run("warm", self._model, *options, "--standby=1", "--", *self._arguments)["url"]
                # The standby stays, for the load's sake. No other is started during a measurement.
                self.run("warm", self._model, *options, "--standby=0", "--", *self._arguments)
                yield
            finally:
                self.run("stop")

    def serving(self) -> str:
        return str(next(replica["id"] for replica in self.run("ps") if replica["state"] == "serving"))


@contextlib.asynccontextmanager
async def decoding(url: str, streams: int, context: int) -> AsyncIterator[Times]:
    """Streams with prompts that no replica has seen."""

    async def one(session: aiohttp.ClientSession, times: list[float]) -> None:
        body = {"model": NAME, "prompt": random.choices(range(10, 500), k=context), "max_tokens": _MOST_TOKENS}
        async with session.post(f"{url}/completions", json=body | {"stream": True, "ignore_eos": True}) as response:
            response.raise_for_status()
            async for line in response.content:
                times += [time.perf_counter()] if line.startswith(b"data: {") else []
        raise RuntimeError("A stream ended before its measurement.")

    all_times: Times = [[] for _ in range(streams)]
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session, asyncio.TaskGroup() as group:
        tasks = [group.create_task(one(session, times)) for times in all_times]
        yield all_times
        for task in tasks:
            task.cancel()


async def tokens_after(times: Times, since: float, tokens: int) -> None:
    while not all(len(each) >= tokens and each[-tokens] > since for each in times):
        await asyncio.sleep(0.01)


def gaps(times: Times, start: float, end: float) -> list[float]:
    return [after - before for each in times for before, after in itertools.pairwise(each) if start < before < end]


async def observe(host: Host, words: list[str], streams: int, context: int) -> dict[str, float]:
    async with decoding(host.url, streams, context) as times:
        await tokens_after(times, 0, 2)
        await tokens_after(times, calm := time.perf_counter(), _USUAL_TOKENS)
        started = time.perf_counter()
        report = await asyncio.to_thread(host.run, *words)
        await tokens_after(times, ended := time.perf_counter(), 2)
    usual = gaps(times, calm, started)
    during = sorted(gaps(times, started - statistics.median(usual), ended))
    # Each stream's longest gap is its pause, and the others are decoding beside the copy.
    beside = during[: -streams if "migrate" in words else None] or [float("nan")]
    return {
        "usual gap, ms": 1000 * statistics.median(usual),
        "pause, ms": 1000 * (during[-1] - statistics.median(usual)),
        "handover, ms": report.get("pause_ms", 0),
        "slowdown, %": 100 * (statistics.mean(beside) / statistics.mean(usual) - 1),
        "MB": report.get("bytes", report.get("size")) / 1e6,
        "live tokens": sum(context + sum(when < ended for when in each) for each in times),
        "recomputed": report.get("recomputed_tokens", 0),
    }


def show(label: str, runs: list[dict[str, float]]) -> None:
    columns = {name: [run[name] for run in runs] for name in runs[0]}
    cells = [f"{name} {statistics.median(v):.1f} ({min(v):.1f} to {max(v):.1f})" for name, v in columns.items()]
    print(f"{label}: {'; '.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    for name, default in (("streams", 32), ("context", 4096), ("runs", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    at = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    given, arguments = parser.parse_args(sys.argv[1:at]), sys.argv[at + 1 :]
    here, there = (Host(given.folder / name, given.model, arguments) for name in ("here", "there"))
    print(*gpus.models(gpus.usable_gpus()) or ["CPU"])

    def idle() -> list[dict[str, float]]:
        return [{"ms a token": 1000 * seconds_per_token(here.url, given.streams, 64)} for _ in range(given.runs + 1)][
            1:
        ]

    def measure(way: str, command: str, *options: str) -> dict[str, float]:
        # Sleeping empties the caches, so that no earlier run's blocks follow.
        for host, replicas in ((there, 0), (here, 0), (here, 1)):
            host.run("scale", replicas)
        (here.home / "way").write_text(way)
        return asyncio.run(observe(here, [command, here.serving(), *options], given.streams, given.context))

    with here.warm("--no-migration", "--replicas=1", "--max-replicas=2"):
        show("Without migration", idle())
    with (
        here.warm("--migration", "--replicas=1", "--max-replicas=2"),
        there.warm("--migration", "--replicas=0", "--max-replicas=1"),
        there.process("snapserve", "node", "--listen=127.0.0.1:0") as node,
    ):
        show("With migration, idle", idle())
        assert node.stdout is not None
        over_tcp = ("--to", node.stdout.readline().strip(), "--transport=tcp")
        for label, way, *words in (
            ("Live, direct", LIVE, "migrate", "--deadline=10m"),
            ("Live, over TCP", LIVE, "migrate", "--deadline=10m", *over_tcp),
            ("Stop-and-copy, over TCP", STOP_AND_COPY, "migrate", "--deadline=10m", *over_tcp),
            ("Recompute", RECOMPUTE, "migrate", "--deadline=10m"),
            ("Checkpoint", LIVE, "checkpoint"),
        ):
            show(label, [measure(way, *words) for _ in range(given.runs)])


if __name__ == "__main__":
    main()
