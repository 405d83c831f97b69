"""A store with a node agent whose migrations can be turned into their peers, and clients that time each token."""

import asyncio
import contextlib
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.handover import LIVE
from benchmarks.servers import NAME, snapserve
from snapserve.engine import gpus
from snapserve.rpc import channel, client
from snapserve.snapshot.store import Store

_MOST_TOKENS = 3000
Times = list[list[float]]
"""For each stream, when each of its tokens came."""


class Host:
    def __init__(self, home: Path, model: str, arguments: list[str]) -> None:
        self.home, self._model, self._arguments = home, model, arguments
        self.url = ""
        self.deployments: list[str] = []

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
    def running(self) -> Iterator[None]:
        Store(self.home).create()
        channel.log_file(self.home, "agent").parent.mkdir(parents=True, exist_ok=True)
        (self.home / "way").write_text(LIVE)
        with self.process("benchmarks.handover", self.home):
            while not (connection := client.connect(self.home)):
                time.sleep(0.05)
            try:
                yield
            finally:
                connection.socket.close()  # An agent with no deployment exits when its last client leaves.
                self.run("stop")

    def warm(self, name: str, *options: object) -> None:
        options += ("--name", name, "--port=0", *["--share-gpu"] * bool(gpus.usable_gpus()))
        self.url = self.run("warm", self._model, *options, "--standby=1", "--", *self._arguments)["url"]
        self.deployments.append(name)
        # The standby stays, for the load's sake. No other is started during a measurement.
        self.run("warm", self._model, *options, "--standby=0", "--", *self._arguments)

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


def gaps(times: Times, start: float, end: float, tokens: int = 1) -> list[float]:
    pairs = (pair for each in times for pair in zip(each, each[tokens:], strict=False))
    return [after - before for before, after in pairs if start < before < end]
