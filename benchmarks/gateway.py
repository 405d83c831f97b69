"""What the gateway costs for each token, with migration on, before stand-in replicas that only send tokens.

usage: scripts/offline python -m benchmarks.gateway [--replicas N] [--streams N] [--rate TOKENS] [--clients N]

It runs the same streams straight from the stand-ins, through snapserve's gateway, and through `vllm-router` if that is
installed. docs/benchmarks.md gives the method.
"""

import argparse
import asyncio
import contextlib
import importlib.util
import json
import multiprocessing
import os
import selectors
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from urllib.parse import urlsplit

import numpy as np
import psutil
from aiohttp import web

from benchmarks import routing, servers
from snapserve.api.gateway import DeploymentRoutes, Route
from snapserve.gateway.daemon import tune_garbage_collector
from snapserve.gateway.pool import EndpointPool
from snapserve.gateway.server import Gateway
from snapserve.migration import stream_messages
from snapserve.migration.messages import EngineAddress
from snapserve.migration.stream_messages import Began, Body, ResponseHead, Step
from snapserve.notifier import Notifier

_SETTLING_SECONDS = 2
_STARTS_A_SECOND = 500  # The count begins once all streams have started.
_SECONDS = 5
_CHOICE = {"index": 0, "delta": {"content": " token"}, "logprobs": None, "finish_reason": None}
_CHUNK = {"id": f"chatcmpl-{'0' * 16}", "object": "chat.completion.chunk", "created": 1, "model": servers.NAME}
_EVENT = b"data: %s\n\n" % json.dumps(_CHUNK | {"choices": [_CHOICE]}, separators=(",", ":")).encode()
_TOKEN: list = [Step("0.0", (7,)), Body(_EVENT)]


class StandIn:
    """Gives each of its streams a token in every step, for ever."""

    def __init__(self) -> None:
        self._writes: dict[asyncio.Transport, bytes] = {}
        self._feeds: dict[str, tuple[asyncio.Transport, dict[str, list]]] = {}

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        name = request.headers.get(stream_messages.STREAM_HEADER)
        feed = request.headers.get(stream_messages.FEED_HEADER)
        if request.method == "GET" and not feed:
            return web.json_response({"data": []})
        response = web.StreamResponse(
            headers={"Content-Type": "text/event-stream", stream_messages.FEED_HEADER: feed or ""}
        )
        await response.prepare(request)
        assert request.transport is not None
        first: list = [ResponseHead(200, [("content-type", "text/event-stream")]), Began("0.0", b"")]
        if feed and name:
            self._feeds[feed][1][name] = [*first, *_TOKEN]
        elif feed:
            self._feeds[feed] = request.transport, {}
        else:
            await response.write(stream_messages.encode_frames(first) if name else _EVENT)
            self._writes[request.transport] = _chunk(stream_messages.encode_frames(_TOKEN) if name else _EVENT)
        return await asyncio.Future()

    def step(self) -> None:
        self._writes = {transport: data for transport, data in self._writes.items() if not transport.is_closing()}
        for transport, data in self._writes.items():
            transport.write(data)
        for transport, streams in self._feeds.values():
            if streams and not transport.is_closing():
                transport.write(_chunk(stream_messages.encode_batch(list(streams.items()))))
                streams.update(dict.fromkeys(streams, _TOKEN))


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


async def _stand_in(path: str, port: int, step_seconds: float, offset: float) -> None:
    stand_in = StandIn()
    runner = web.ServerRunner(web.Server(stand_in.answer, handler_cancellation=True))
    await runner.setup()
    await web.UnixSite(runner, path, backlog=4096).start()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
    while True:
        await asyncio.sleep(step_seconds - (time.monotonic() - offset) % step_seconds)
        stand_in.step()


async def _gateway(paths: list[str], port: int) -> None:
    routes = DeploymentRoutes(id="m", name="m", models=[servers.NAME], migrates=True)
    for number, path in enumerate(paths):
        address = EngineAddress(path, "")
        route = Route(replica=f"m-{number}", key="", fingerprint={}, engine=address, capacity=256, models=routes.models)
        routes.routes.append(route)
    pool = EndpointPool(routes, Notifier())
    await pool.update(routes, b"")
    tune_garbage_collector()
    await Gateway(lambda: [pool]).listen("127.0.0.1", port)
    await asyncio.Future()


@contextlib.contextmanager
def _serving(port: int, main: Callable) -> Iterator[int]:
    process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(main()))
    process.start()
    try:
        while not servers.answers(f"http://127.0.0.1:{port}/health"):
            time.sleep(0.05)
        yield process.pid or 0
    finally:
        process.kill()
        process.join()


def _read_streams(ports: list[int], start: float) -> tuple[int, np.ndarray]:
    """A stream from each port. Returns the tokens that came from `start` on, and the gaps before them."""
    body = json.dumps({"model": servers.NAME, "messages": [{"role": "user", "content": "Hi"}], "stream": True})
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    tokens, gaps = 0, []
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as opened:
        for port in ports:
            connection = opened.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            selector.register(connection, selectors.EVENT_READ, [start])
        while time.monotonic() < start + _SECONDS:
            for key, _ in selector.select(1):
                count, now = os.read(key.fd, 1 << 16).count(b"data: "), time.monotonic()
                if now > start:
                    tokens += count
                    gaps.append(now - key.data[0])
                key.data[0] = now
    return tokens, np.array(gaps)


def measure(label: str, ports: list[int], given: argparse.Namespace, pid: int | None = None) -> None:
    start = time.monotonic() + _SETTLING_SECONDS + given.streams / _STARTS_A_SECOND
    streams = [ports[number % len(ports)] for number in range(given.streams)]
    with ProcessPoolExecutor(given.clients) as clients:
        reading = [clients.submit(_read_streams, streams[n :: given.clients], start) for n in range(given.clients)]
        used = []
        for moment in (start, start + _SECONDS):
            time.sleep(max(moment - time.monotonic(), 0))
            used.append(np.array(psutil.Process(pid).cpu_times()[:2]))
        counts, gaps = zip(*(each.result() for each in reading), strict=True)
    user, kernel = 1e6 * (used[1] - used[0]) / sum(counts)
    cost = f", {user + kernel:.1f} µs of CPU a token, {kernel:.1f} of them in the kernel" if pid else ""
    gap = 1000 * np.percentile(np.concatenate(gaps), 99)
    print(f"{label}: {sum(counts) / _SECONDS:.0f} tokens a second, 99th-percentile gap {gap:.1f} ms{cost}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"--replicas": 8, "--streams": 200, "--rate": 10_000, "--clients": 1}.items():
        parser.add_argument(name, type=int, default=default)
    given = parser.parse_args()
    step = given.streams / given.rate
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        os.environ["SNAPSERVE_HOME"] = folder
        paths = {f"{folder}/{number}": servers.free_port() for number in range(given.replicas)}
        for number, (path, port) in enumerate(paths.items()):
            running.enter_context(_serving(port, partial(_stand_in, path, port, step, step * number / len(paths))))
        stand_ins = [each.pid for each in psutil.Process().children()]
        measure("No gateway", list(paths.values()), given)
        port = servers.free_port()
        with _serving(port, partial(_gateway, list(paths), port)) as pid:
            measure("snapserve", [port], given, pid)
        if importlib.util.find_spec("vllm_router"):
            with routing.router("round_robin", [f"http://127.0.0.1:{each}" for each in paths.values()]) as url:
                (router,) = [each for each in psutil.Process().children() if each.pid not in stand_ins]
                measure("vllm-router, round robin", [urlsplit(url).port or 0], given, router.pid)


if __name__ == "__main__":
    main()
