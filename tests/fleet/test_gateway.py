"""Faults and rare routes, forced with stand-ins for replicas. `test_warm.py` has the gateway before real ones."""

import asyncio
import contextlib
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from snapserve.fleet import routing
from snapserve.fleet.gateway import Gateway
from snapserve.fleet.line import Line


class Local(SimpleNamespace):
    places = property(lambda deployment: deployment.serving)
    take = property(lambda deployment: deployment.line.take)
    give_back = property(lambda deployment: deployment.line.give_back)


class Replica(SimpleNamespace):
    __hash__ = object.__hash__


@pytest.fixture
def through_gateway(tmp_path_factory):
    """Runs `use(client, deployment)` against a gateway whose replicas answer with these handlers. None is dead."""

    async def run(handlers, use):
        async with contextlib.AsyncExitStack() as stack:
            replicas = []
            for number, handler in enumerate(handlers):
                path = str(tmp_path_factory.mktemp("s") / "http")
                if handler:
                    runner = web.ServerRunner(web.Server(handler, handler_cancellation=True))
                    await runner.setup()
                    stack.push_async_callback(runner.cleanup)
                    await web.UnixSite(runner, path).start()
                session = aiohttp.ClientSession("http://replica", connector=aiohttp.UnixConnector(path))
                await stack.enter_async_context(session)
                replica = Replica(id=f"r{number}", state="serving", running=0, capacity=1, models={"m"}, engine=None)
                replica.session, replica.refresh_models = session, nothing
                replicas.append(replica)
            deployment = Local(name="m", models={"m"}, serving=replicas, api_keys=[], migrates=False, on_load=int)
            deployment.adapters = []
            deployment.note_adapter = lambda route, body, _: deployment.adapters.append((route, body))
            deployment.expects_replicas, deployment.limits_replicas, deployment.max_queue = False, False, 2
            deployment.line = Line(deployment)
            gateway = Gateway(lambda: [deployment])
            await gateway.listen(None, 0)
            stack.push_async_callback(gateway.close)
            async with aiohttp.ClientSession(gateway.url.removesuffix("/v1")) as client, asyncio.timeout(60):
                await use(client, deployment)

    return lambda handlers, use: asyncio.run(run(handlers, use))


async def nothing():
    pass


async def echo(request):
    return web.Response(body=request.raw_path.encode() + await request.read())


def test_a_request_that_finds_a_dead_replica_goes_to_another(through_gateway):
    async def use(client, deployment):
        for _ in range(2):
            response = await client.post("/any/route%20x?a=%26", data=b"\xff body")
            assert await response.read() == b"/any/route%20x?a=%26\xff body"

    through_gateway([None, echo], use)


def test_a_stream_that_is_cut_never_looks_complete(through_gateway):
    async def dying(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"data: 1\n\n")
        await asyncio.sleep(0.1)
        request.transport.abort()
        return response

    async def use(client, deployment):
        response = await client.post("/v1/completions", json={"model": "m"})
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()

    through_gateway([dying], use)


def test_a_client_that_leaves_before_any_answer_is_cancelled(through_gateway):
    begun, cancelled = asyncio.Event(), asyncio.Event()

    async def slow(request):
        begun.set()
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    async def use(client, deployment):
        asking = asyncio.ensure_future(client.post("/v1/completions", json={"model": "m"}))
        await begun.wait()
        assert deployment.serving[0].running == 1
        asking.cancel()
        await cancelled.wait()
        assert deployment.serving[0].running == 0

    through_gateway([slow], use)


def test_held_requests_are_served_in_order_and_one_that_leaves_frees_its_place(through_gateway):
    bodies = []

    async def noting(request):
        bodies.append(await request.text())
        return web.Response()

    async def use(client, deployment):
        async def send(body, waiting):
            asking = asyncio.ensure_future(client.post("/v1/completions", data=body))
            while deployment.line.waiting != waiting:
                await asyncio.sleep(0.01)
            return asking

        replicas, deployment.serving = deployment.serving, []
        deployment.expects_replicas = deployment.limits_replicas = True
        leaving, first = await send("leaving", 1), await send("first", 2)
        refused = await client.post("/v1/completions", data="refused")
        assert (refused.status, refused.headers["Retry-After"]) == (429, "5")
        leaving.cancel()
        while deployment.line.waiting == 2:
            await asyncio.sleep(0.01)
        second = await send("second", 2)
        deployment.serving = replicas
        deployment.line.advance()
        assert [(await asking).status for asking in (first, second)] == [200, 200]
        assert bodies == ["first", "second"]

    through_gateway([noting], use)


def test_a_request_that_bypassed_the_line_gives_its_room_to_the_next(through_gateway):
    async def use(client, deployment):
        deployment.limits_replicas = True
        with deployment.line.bypass(deployment.serving[0]):
            asking = asyncio.ensure_future(client.post("/v1/completions"))
            while not deployment.line.waiting:
                await asyncio.sleep(0.01)
        assert (await asking).status == 200

    through_gateway([echo], use)


def test_a_stored_response_is_found_on_whichever_replica_has_it(through_gateway):
    async def without(request):
        return web.Response(status=404)

    async def use(client, deployment):
        for _ in range(3):
            assert (await client.get("/v1/responses/resp_1")).status == 200
            assert (await client.post("/v1/responses", json={"previous_response_id": "resp_1"})).status == 200
        replicas, deployment.serving, deployment.expects_replicas = deployment.serving, [], True
        asking = asyncio.ensure_future(client.post("/v1/responses", json={"previous_response_id": "resp_1"}))
        while not deployment.line.waiting:
            await asyncio.sleep(0.01)
        deployment.serving = replicas
        deployment.line.advance()
        assert (await asking).status == 200

    through_gateway([without, echo, without], use)


def test_an_adapter_is_loaded_on_every_replica_and_kept_for_new_ones(through_gateway):
    bodies = []

    async def loading(request):
        bodies.append(await request.read())
        return web.Response()

    async def use(client, deployment):
        await client.post("/v1/load_lora_adapter", data=b"{}")
        assert bodies == [b"{}"] * 2 and deployment.adapters == [("/v1/load_lora_adapter", b"{}")]

    through_gateway([loading, loading], use)


def test_websockets_pass_both_ways(through_gateway):
    async def shouting(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        async for message in socket:
            await socket.send_str(message.data.upper())
        return socket

    async def use(client, deployment):
        for route in ("/v1/realtime?model=m", "/ping"):  # The second does not go through the queue.
            async with client.ws_connect(route) as socket:
                await socket.send_str("hello")
                assert await socket.receive_str() == "HELLO"

    through_gateway([shouting], use)


def test_a_form_is_routed_by_its_model_field(through_gateway):
    async def use(client, deployment):
        for model, expected in (("m", 200), ("other", 404)):
            form = aiohttp.FormData({"model": model})
            form.add_field("file", b"\r\n--audio", filename="model")
            assert (await client.post("/v1/audio/transcriptions", data=form)).status == expected

    through_gateway([echo], use)


def test_merged_metrics_are_one_valid_page():
    page = '# HELP a A.\n# TYPE a gauge\na{m="x} y"} 1.0\n# HELP b B.\n# TYPE b gauge\nb 2.0\n'
    families = text_string_to_metric_families(routing.merge_metrics([("r0", page), ("r1", page)]))
    assert [(family.name, [sample.labels for sample in family.samples]) for family in families] == [
        ("a", [{"replica": "r0", "m": "x} y"}, {"replica": "r1", "m": "x} y"}]),
        ("b", [{"replica": "r0"}, {"replica": "r1"}]),
    ]
