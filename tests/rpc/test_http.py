"""A gateway's requests to a replica on another host. The node is real; its agent and the engine are stand-ins."""

import asyncio
import contextlib
import os
import tempfile
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from snapserve.errors import SnapserveError
from snapserve.gateway.remote_endpoint import RemoteEndpoint
from snapserve.migration.messages import EngineAddress
from snapserve.migration.peers import Peers
from snapserve.migration.session_messages import Session
from snapserve.node import peer_server
from snapserve.rpc import channel, http_connector, http_pool
from snapserve.rpc.server import UnixServer, listening
from snapserve.rpc.trust import Trust
from snapserve.snapshot.store import Store
from tests.migration.link import Link

TOKEN = b"a token for the tests"
MIB = 1 << 20


class OtherHost:
    def __init__(self, home):
        self.store = Store(home)
        self.is_open = True
        self.admitting = asyncio.Event()
        self.admitting.set()
        self.asked = self.running = self.handlers = self.written = 0

    async def admit(self, client, session):
        assert session.replica == "m-0"
        self.asked += 1
        if not self.is_open:
            raise SnapserveError("m-0 takes no requests.")
        if self.asked == 1:
            await self.admitting.wait()
        self.running += 1
        try:
            await client.send(EngineAddress(self.socket, "secret"))
            await asyncio.Future()
        finally:
            self.running -= 1

    async def answer(self, request):
        self.handlers += 1
        try:
            return await getattr(self, request.match_info["route"])(request)
        finally:
            self.handlers -= 1

    async def echo(self, request):
        return web.Response(body=await request.read() or b"empty")

    async def refuse(self, request):
        return web.Response(status=413)

    async def never(self, request):
        await asyncio.Future()

    async def endless(self, request):
        await (response := web.StreamResponse()).prepare(request)
        while True:
            await response.write(bytes(MIB))
            self.written += MIB

    async def dies(self, request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(b"start")
        request.transport.close()
        return response

    async def shouts(self, request):
        await (socket := web.WebSocketResponse()).prepare(request)
        await socket.send_str("first")
        async for message in socket:
            await socket.send_str(message.data.upper())
        return socket

    @contextlib.asynccontextmanager
    async def started(self):
        application = web.Application(client_max_size=64 * MIB)
        application.router.add_route("*", "/{route}", self.answer)
        engine = web.AppRunner(application, handler_cancellation=True)
        await engine.setup()
        channel.make_run_folder(self.store.root)
        with (
            tempfile.TemporaryDirectory(dir="/tmp") as folder,
            listening(self.store.root, channel.AGENT) as agent,
            peer_server.open_node(self.store, ["127.0.0.1:0"], Trust(TOKEN, trusts_network=True)) as self.node,
            contextlib.closing(Link(self.node.addresses[0])) as self.link,
        ):
            self.socket = str(Path(folder, "engine"))
            await web.UnixSite(engine, self.socket, backlog=2048).start()
            accepting = asyncio.create_task(UnixServer(self.admit, Session).accept(agent))
            try:
                yield self
            finally:
                self.link.is_cut = False
                accepting.cancel()
                await asyncio.wait([accepting])
        await engine.cleanup()


@pytest.fixture
def run(tmp_path, caplog):
    """Runs a scenario, which is given the other host and the gateway's endpoint for its replica."""

    async def with_hosts(scenario, through_link):
        async with asyncio.timeout(120), OtherHost(tmp_path).started() as host:
            address = host.link.address if through_link else host.node.addresses[0]
            endpoint = RemoteEndpoint(address, Peers([], TOKEN, False, "tcp"), "m-0", {}, None)
            try:
                await scenario(host, endpoint)
            finally:
                await endpoint.close()
            await until(lambda: not (host.running or host.handlers))

    yield lambda scenario, through_link=False: asyncio.run(with_hosts(scenario, through_link))
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


async def echoes(endpoint, data=b"x"):
    async with endpoint.session.post("/echo", data=data) as answer:
        return await answer.read() == data


def count_handshakes(monkeypatch):
    opened, real = [], http_connector.handshake.connect_async
    monkeypatch.setattr(http_connector.handshake, "connect_async", lambda *given: opened.append(1) or real(*given))
    return opened


def test_requests_reuse_a_connection_and_each_is_admitted_and_counted_only_while_it_runs(run, monkeypatch):
    opened = count_handshakes(monkeypatch)

    async def scenario(host, endpoint):
        for number in range(1, 4):
            assert await echoes(endpoint) and host.asked == number
            await until(lambda: not host.running)
        async with endpoint.session.head("/echo") as answer:
            assert answer.content_length == 5
        assert await echoes(endpoint) and len(opened) == 1
        host.is_open = False
        with pytest.raises(aiohttp.ClientError):
            await echoes(endpoint)
        host.is_open = True
        assert endpoint.is_reachable and await echoes(endpoint)

    run(scenario)


@pytest.mark.filterwarnings("ignore:Sending a large body")
def test_requests_that_all_send_more_than_the_buffers_hold_get_their_own_bytes_back(run):
    async def scenario(host, endpoint):
        assert all(await asyncio.gather(*(echoes(endpoint, os.urandom(3 * MIB)) for _ in range(20))))

    run(scenario)


def test_more_requests_run_at_once_than_a_node_has_threads(run, monkeypatch):
    monkeypatch.setattr("snapserve.rpc.peer_listener._MOST_CONNECTIONS", 80)

    async def scenario(host, endpoint):
        requests = [asyncio.ensure_future(endpoint.session.get("/never")) for _ in range(120)]
        await until(lambda: host.handlers == host.running == 120)
        assert await echoes(endpoint) and not any(request.done() for request in requests)
        for request in requests:
            request.cancel()
        await until(lambda: not (host.handlers or host.running))

    run(scenario)


def test_a_slow_reader_holds_back_its_own_engine_and_no_other_request(run):
    async def scenario(host, endpoint):
        async with endpoint.session.get("/endless") as unread:
            # The engine gets as far as the sockets' buffers reach, and then stands still while others go on.
            before = None
            while host.written != before:
                before = host.written
                for _ in range(30):
                    assert await echoes(endpoint)
                assert host.written < 64 * MIB
            await unread.content.readexactly(before + 8 * MIB)
        await until(lambda: not (host.handlers or host.running))

    run(scenario)


def test_a_client_that_hangs_up_without_reading_aborts_its_request(run):
    async def scenario(host, endpoint):
        async with endpoint.session.get("/endless"):
            for _ in range(30):
                assert await echoes(endpoint)
            assert host.handlers == 1
        await until(lambda: not (host.handlers or host.running))

    run(scenario)


def test_a_request_that_is_admitted_slowly_holds_up_no_other(run):
    async def scenario(host, endpoint):
        host.admitting.clear()
        slow = asyncio.create_task(echoes(endpoint, b"early"))
        await until(lambda: host.asked)
        assert await echoes(endpoint) and not slow.done()
        host.admitting.set()
        assert await slow

    run(scenario)


@pytest.mark.filterwarnings("ignore:Sending a large body")
@pytest.mark.parametrize("size", [100, 200_000, 20 * MIB])
def test_the_body_of_a_request_that_was_answered_early_is_not_taken_for_a_request(run, size):
    async def scenario(host, endpoint):
        inner = b"GET /echo HTTP/1.1\r\nHost: replica\r\n\r\n"
        async with endpoint.session.post("/refuse", data=inner * (size // len(inner))) as answer:
            assert answer.status == 413
        assert await echoes(endpoint) and host.asked == 2

    run(scenario)


def test_a_request_that_is_not_valid_http_is_answered_with_400(run):
    async def scenario(host, endpoint):
        async with endpoint.session.get(URL("/caf\u00e9", encoded=True)) as answer:
            assert answer.status == 400
        assert await echoes(endpoint)

    run(scenario)


def test_an_answer_that_the_engine_breaks_off_never_looks_complete(run):
    async def scenario(host, endpoint):
        with pytest.raises(aiohttp.ClientPayloadError):
            async with endpoint.session.get("/dies") as answer:
                await answer.read()
        assert endpoint.is_reachable and await echoes(endpoint)

    run(scenario)


def test_a_websocket_counts_as_running_until_it_is_closed(run):
    async def scenario(host, endpoint):
        async with endpoint.session.ws_connect("/shouts") as socket:
            assert await socket.receive_str() == "first"
            for text in ("hello", "again"):
                await socket.send_str(text)
                assert await socket.receive_str() == text.upper() and host.running == 1
        await until(lambda: not host.running)

    run(scenario)


def test_both_ends_notice_a_silent_link_but_wait_for_a_silent_request(run, monkeypatch):
    monkeypatch.setattr(http_pool, "SILENCE_SECONDS", 2)
    monkeypatch.setattr(http_pool, "_PING_SECONDS", 0.1)

    async def scenario(host, endpoint):
        silent = asyncio.ensure_future(endpoint.session.post("/never"))
        await asyncio.sleep(3)
        await until(lambda: host.running)
        assert endpoint.is_reachable and not silent.done()
        host.link.is_cut = True
        with pytest.raises(aiohttp.ClientError):
            await silent
        assert not endpoint.is_reachable
        await until(lambda: not (host.running or host.handlers))
        host.link.is_cut = False
        await until(lambda: endpoint.is_reachable)
        assert await echoes(endpoint)

    run(scenario, through_link=True)


def test_a_node_that_stops_cuts_its_requests_and_later_ones_are_known_not_to_have_been_sent(run):
    async def scenario(host, endpoint):
        running = asyncio.ensure_future(endpoint.session.post("/never"))
        await until(lambda: host.handlers)
        await asyncio.to_thread(host.node.__exit__)
        with pytest.raises(aiohttp.ClientError):
            await running
        await until(lambda: not endpoint.is_reachable)
        with pytest.raises(aiohttp.ClientConnectorError, match="cannot be reached"):
            await echoes(endpoint)

    run(scenario)


def test_a_wrong_token_reaches_no_engine_and_a_new_one_is_used_at_once(run):
    async def scenario(host, endpoint):
        right, endpoint.peers = endpoint.peers, Peers([], b"another token altogether", False, "tcp")
        with pytest.raises(aiohttp.ClientConnectorError, match="The token is wrong"):
            await echoes(endpoint)
        assert not endpoint.is_reachable and not host.asked
        endpoint.peers = right
        assert await echoes(endpoint) and endpoint.is_reachable

    run(scenario)


def test_an_idle_pool_is_closed_and_opened_again_on_demand(run, monkeypatch):
    monkeypatch.setattr(http_connector, "IDLE_SECONDS", 0.2)

    async def scenario(host, endpoint):
        assert await echoes(endpoint)
        await until(lambda: not host.node._listener.connections)
        assert endpoint.is_reachable and await echoes(endpoint)

    run(scenario)


def test_requests_and_answers_are_encrypted_even_on_a_trusted_network(run):
    async def scenario(host, endpoint):
        endpoint.peers = Peers([], TOKEN, True, "tcp")
        host.link.record()
        assert await echoes(endpoint, b"a private prompt")
        assert host.link.has_carried(b"Hello")
        assert not any(map(host.link.has_carried, [b"a private prompt", b"HTTP/1.1", b"m-0", TOKEN]))

    run(scenario, through_link=True)


def test_a_request_that_is_cut_by_closing_the_endpoint_opens_no_new_connection(run, monkeypatch):
    async def scenario(host, endpoint):
        running = asyncio.ensure_future(endpoint.session.get("/never"))
        await until(lambda: host.handlers)
        opened = count_handshakes(monkeypatch)
        await endpoint.close()
        with pytest.raises(aiohttp.ClientError):
            await running
        assert not opened

    run(scenario)
