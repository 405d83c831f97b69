"""No client can stall the gateway, fill its memory, or learn names without a key."""

import asyncio
import contextlib
import gzip
import socket
import tracemalloc
import zlib

import aiohttp
import pytest
from aiohttp import web

from snapserve.api.keys import ApiKeys
from snapserve.gateway import bodies, server
from snapserve.migration.stream_messages import Body, End, ResponseHead, encode_frames
from snapserve.units import KIB, MIB
from tests.gateway.stand_ins import echo, through_gateway, until

GZIP = {"Content-Encoding": "gzip"}
FORM = {"Content-Type": "multipart/form-data; boundary=x"}
KEY = {"Authorization": "Bearer k"}


@contextlib.asynccontextmanager
async def connection(deployment, route, length, body=b"", method="POST", receives=None):
    """A client that has sent a head and this much of its body."""
    raw = socket.socket()
    if receives:
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receives)
    raw.connect(deployment.address)
    reader, writer = await asyncio.open_connection(sock=raw, limit=KIB)
    writer.write(f"{method} {route} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n".encode() + body)
    try:
        yield reader
    finally:
        writer.transport.abort()


async def status_of(reader):
    return int((await reader.readline()).split()[1])


@pytest.mark.parametrize(
    ("method", "route", "expected"),
    [("POST", "/v1/completions", 401), ("POST", "/ping", 200), ("OPTIONS", "/v1/completions", 200)],
)
def test_a_caller_without_a_key_is_answered_before_its_body_has_come(method, route, expected):
    async def use(client, deployment):
        deployment.api_keys = ApiKeys.of(["k"])
        async with connection(deployment, route, 100 * MIB, method=method) as reader:
            assert await status_of(reader) == expected

    through_gateway([echo], use)


def test_a_compressed_body_is_not_inflated_for_a_caller_without_a_key():
    packed = gzip.compress(bytes(50 * MIB), 1)

    async def use(client, deployment):
        deployment.api_keys = ApiKeys.of(["k"])
        tracemalloc.start()
        try:
            for method, expected in (("OPTIONS", 200), ("POST", 401), ("OPTIONS", 200)):
                assert (await client.request(method, "/v1/completions", data=packed, headers=GZIP)).status == expected
            assert tracemalloc.get_traced_memory()[1] < 10 * MIB
        finally:
            tracemalloc.stop()

    through_gateway([echo], use)


def test_compressed_bodies_are_inflated_up_to_the_limit_and_broken_ones_are_refused(monkeypatch):
    monkeypatch.setattr(bodies, "LARGEST_BODY", MIB)
    text = b"word " * 150_000
    whole = gzip.compress(text)

    async def use(client, deployment):
        for data, encoding in ((whole, "gzip"), (zlib.compress(text), "deflate")):
            assert await (await client.post("/a", data=data, headers={"Content-Encoding": encoding})).read() == (
                b"/a" + text
            )
        for data in (b"not gzip", whole[:-9], whole[:-5] + b"wrong", whole + b"more"):
            response = await client.post("/a", data=data, headers=GZIP)
            assert response.status == 400 and "decompressed" in (await response.json())["error"]["message"]
        assert (await client.post("/a", data=gzip.compress(bytes(2 * MIB)), headers=GZIP)).status == 413
        assert (await client.post("/a", data=b"x", headers={"Content-Encoding": "rot13"})).status == 415
        async with connection(deployment, "/a", MIB + 1) as reader:
            assert await status_of(reader) == 413

    through_gateway([echo], use)


def test_large_bodies_are_bounded_in_total_and_small_ones_still_pass(monkeypatch):
    monkeypatch.setattr(bodies, "MOST_BUFFERED", MIB)
    holding = asyncio.Event()

    async def replica(request):
        await request.content.read()
        if request.path == "/hold":
            holding.set()
            await asyncio.Future()
        return web.Response()

    async def use(client, deployment):
        async with connection(deployment, "/hold", MIB + 64 * KIB, bytes(MIB + 64 * KIB)):
            await holding.wait()
            refused = await client.post("/a", data=bytes(100 * KIB))
            assert (refused.status, refused.headers["Retry-After"]) == (503, "5")
            assert (await client.post("/a", data=bytes(10 * KIB))).status == 200
        await until(lambda: not deployment.serving[0].running)
        assert (await client.post("/a", data=bytes(MIB))).status == 200

    through_gateway([replica], use)


def test_a_body_that_stops_coming_is_given_up(monkeypatch):
    monkeypatch.setattr(bodies, "_SILENCE_SECONDS", 0.1)

    async def use(client, deployment):
        async with connection(deployment, "/a", 10, b"half") as reader:
            assert await status_of(reader) == 408

    through_gateway([echo], use)


def turns_while_reading(form):
    """How often other clients get the event loop while a form without a model is read."""

    async def count():
        request = type("Request", (), {"headers": FORM})
        reading, turns = asyncio.ensure_future(bodies.model_of_form(request, form)), 0
        while not reading.done():
            turns += 1
            await asyncio.sleep(0)
        assert reading.result() is None
        return turns

    return asyncio.run(count())


def test_other_clients_get_turns_while_a_large_form_is_read():
    form = b'--x\r\nContent-Disposition: form-data; name="file"\r\n\r\n' + b"\r\n--" * 100_000
    assert turns_while_reading(form) > len(form) // (16 * KIB)


@pytest.mark.parametrize("start", [b"", b"--x\r\n", b"--x\r\n\r\n\r\n--x--\r\n"])
@pytest.mark.parametrize("line", [b'Content-Disposition: form-data; name="model"\r\n', b"a\n"])
def test_a_form_of_endless_lines_is_given_up_early(start, line):
    assert turns_while_reading(start + line * 200_000) < 20


def test_a_form_is_routed_by_its_model_field_wherever_that_is():
    async def use(client, deployment):
        for model, expected in (("m", 200), ("other", 404)):
            form = aiohttp.FormData()
            form.add_field(
                "file", b'\r\nContent-Disposition: form-data; name="model"\r\n\r\nx\r\n--' * 9000, filename="a"
            )
            form.add_field("model", model)
            assert (await client.post("/v1/audio/transcriptions", data=form)).status == expected

    through_gateway([echo], use)


def test_a_client_that_never_reads_loses_its_place(monkeypatch):
    monkeypatch.setattr(server, "UNREAD_SECONDS", 1)

    async def endless(request):
        await (response := web.StreamResponse()).prepare(request)
        while True:
            await response.write(bytes(MIB))

    async def use(client, deployment):
        async with connection(deployment, "/v1/responses", 0, receives=4 * KIB):
            await until(lambda: deployment.serving[0].running)
            await until(lambda: not deployment.serving[0].running)

    through_gateway([endless], use)


def test_a_stream_that_its_replica_has_finished_takes_no_place_while_its_client_reads(monkeypatch):
    monkeypatch.setattr(server, "UNREAD_SECONDS", 3600)

    async def large(request):
        return web.Response(body=encode_frames([ResponseHead(200, []), Body(bytes(30 * MIB)), End()]))

    async def use(client, deployment):
        deployment.migrates = True
        async with connection(deployment, "/v1/completions", 2, b"{}", receives=4 * KIB) as reader:
            assert await status_of(reader) == 200
            await until(lambda: not deployment.serving[0].running)
            assert deployment.streams

    through_gateway([large], use)


def test_a_caller_without_a_key_learns_no_names():
    async def use(client, deployment):
        deployment.name, deployment.models, deployment.api_keys = "hidden", {"hidden"}, ApiKeys.of(["k"])
        deployment.serving[0].id = "hidden-0"
        for _ in ("serving", "not serving"):
            for method, route in (("GET", "/version?model=x"), ("OPTIONS", "/a?model=x"), ("POST", "/a?model=x")):
                response = await client.request(method, route)
                assert "hidden" not in await response.text() + str(response.headers)
            assert "hidden" in await (await client.post("/a?model=x", headers=KEY)).text()
            deployment.serving = []

    through_gateway([echo], use)
