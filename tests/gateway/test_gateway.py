"""Faults and rare routes, forced with stand-ins for replicas. `test_warm.py` has the gateway before real ones."""

import asyncio
import json

import aiohttp
import pytest
from aiohttp import web

from snapserve.engine.messages import ADAPTERS_HEADER, BLAME_HEADER, GUILTY, ISOLATION_HEADER, SUSPECT
from snapserve.engine.server_options import ServerOptions
from snapserve.migration.adapters import Adapter
from snapserve.migration.stream_messages import Body, End, ResponseHead, encode_frames
from tests.gateway.stand_ins import echo, through_gateway, until


def test_a_request_that_finds_a_dead_replica_goes_to_another():
    async def use(client, deployment):
        for _ in range(2):
            response = await client.post("/any/route%20x?a=%26", data=b"\xff body")
            assert await response.read() == b"/any/route%20x?a=%26\xff body"

    through_gateway([None, echo], use)


def test_an_offer_to_upgrade_to_http_2_as_from_java_is_passed_over():
    async def use(client, deployment):
        headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}
        assert await (await client.post("/a", data=b"body", headers=headers)).read() == b"/abody"

    through_gateway([echo], use)


def test_a_stream_that_is_cut_never_looks_complete():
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


def test_a_client_that_leaves_before_any_answer_is_cancelled():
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


def test_held_requests_are_served_in_order_and_one_that_leaves_frees_its_place():
    bodies = []

    async def noting(request):
        bodies.append(await request.text())
        return web.Response()

    async def use(client, deployment):
        async def send(body, waiting):
            asking = asyncio.ensure_future(client.post("/v1/completions", data=body))
            while deployment.queue.waiting != waiting:
                await asyncio.sleep(0.01)
            return asking

        replicas, deployment.serving = deployment.serving, []
        deployment.expects_replicas = deployment.limits_replicas = True
        leaving, first = await send("leaving", 1), await send("first", 2)
        refused = await client.post("/v1/completions", data="refused")
        assert (refused.status, refused.headers["Retry-After"]) == (429, "5")
        leaving.cancel()
        while deployment.queue.waiting == 2:
            await asyncio.sleep(0.01)
        second = await send("second", 2)
        deployment.serving = replicas
        deployment.queue.advance()
        assert [(await asking).status for asking in (first, second)] == [200, 200]
        assert bodies == ["first", "second"]

    through_gateway([noting], use)


def test_a_request_that_bypassed_the_queue_gives_its_room_to_the_next():
    async def use(client, deployment):
        deployment.limits_replicas = True
        with deployment.queue.bypass(deployment.serving[0]):
            asking = asyncio.ensure_future(client.post("/v1/completions"))
            await until(lambda: deployment.queue.waiting)
        assert (await asking).status == 200

    through_gateway([echo], use)


def test_a_stored_response_is_found_on_whichever_replica_has_it():
    async def without(request):
        return web.Response(status=404)

    async def use(client, deployment):
        for _ in range(3):
            assert (await client.get("/v1/responses/resp_1")).status == 200
            assert (await client.post("/v1/responses", json={"previous_response_id": "resp_1"})).status == 200
        replicas, deployment.serving, deployment.expects_replicas = deployment.serving, [], True
        asking = asyncio.ensure_future(client.post("/v1/responses", json={"previous_response_id": "resp_1"}))
        await until(lambda: deployment.queue.waiting)
        deployment.serving = replicas
        deployment.queue.advance()
        assert (await asking).status == 200

    through_gateway([without, echo, without], use)


def test_an_adapter_is_tried_out_on_replicas_until_one_has_its_folder():
    async def without(request):
        return web.Response(status=404)

    async def loading(request):
        assert request.headers[ADAPTERS_HEADER]
        return web.Response(text="Success", headers={ADAPTERS_HEADER: '{"a": {"image": "id"}}'})

    async def use(client, deployment):
        response = await client.post("/v1/load_lora_adapter", data=b"{}")
        assert await response.text() == "Success" and ADAPTERS_HEADER not in response.headers
        assert deployment.adapter_changes == [{"a": Adapter("id")}]

    through_gateway([without, loading, without], use)


def test_an_adapter_that_crashes_engines_is_refused_after_two():
    asked = []

    async def crashing(request):
        asked.append(request)
        return web.Response(
            status=503, headers={BLAME_HEADER: GUILTY if ISOLATION_HEADER in request.headers else SUSPECT}
        )

    async def use(client, deployment):
        for _ in range(2):
            assert (await client.post("/v1/load_lora_adapter", data=b"{}")).status == 400
        assert len(asked) == 2

    through_gateway([crashing] * 4, use)


@pytest.mark.parametrize("status", [200, 400])
def test_a_stream_that_waits_for_a_replica_gets_keep_alives_and_then_its_answer_or_its_error(status):
    answer = b"data: [DONE]\n\n" if status == 200 else b'{"error": {"code": 400}}'

    async def replica(request):
        return web.Response(body=encode_frames([ResponseHead(status, []), Body(answer), End()]))

    async def use(client, deployment):
        deployment.options = ServerOptions(keep_alive_seconds=0.01, allowed_origins=("*",))
        replicas, deployment.serving, deployment.expects_replicas = deployment.serving, [], True
        deployment.migrates = True
        response = await client.post("/v1/completions", json={"stream": True}, headers={"Origin": "http://page.test"})
        assert (response.content_type, response.headers["Access-Control-Allow-Origin"]) == ("text/event-stream", "*")
        assert await response.content.readuntil(b"\n\n") == b": keep-alive\n\n"
        deployment.serving = replicas
        deployment.queue.advance()
        lines = []
        while answer.strip() not in b"".join(lines):
            lines.append(await response.content.readline())
        assert lines[-1].startswith(b"data: ")

    through_gateway([replica], use)


def test_a_request_under_which_replicas_vanish_is_refused_after_the_third():
    seen = []

    async def vanishing(request):
        seen.append(ISOLATION_HEADER in request.headers)
        if seen[-1]:  # As a stream, it gets a head as soon as the engine lets it in.
            await web.StreamResponse().prepare(request)
            await asyncio.sleep(0.05)
        request.transport.abort()
        return web.Response()

    async def use(client, deployment):
        for _ in range(2):
            response = await client.post("/v1/embeddings", json={"input": "a"})
            assert (response.status, response.headers["x-should-retry"]) == (400, "false")
        assert seen == [False, False, True]

    through_gateway([vanishing] * 5, use)


def test_only_a_trusted_proxy_can_say_who_the_client_is():
    async def telling(request):
        return web.json_response([request.headers.get(f"X-Forwarded-{name}") for name in ("For", "Proto")])

    async def use(client, deployment):
        headers = {"X-Forwarded-For": "192.0.2.1, 192.0.2.2", "X-Forwarded-Proto": "https"}
        for proxies, expected in (
            (("127.0.0.1",), ["192.0.2.2", "https"]),
            (("127.0.0.0/8", "192.0.2.2"), ["192.0.2.1", "https"]),
            (("192.0.2.9",), ["127.0.0.1", None]),
        ):
            deployment.options = ServerOptions(trusted_proxies=proxies)
            assert json.loads(await (await client.get("/a", headers=headers)).text()) == expected

    through_gateway([telling], use)


def test_websockets_pass_both_ways():
    async def shouting(request):
        socket = web.WebSocketResponse(protocols=["realtime"])
        await socket.prepare(request)
        async for message in socket:
            await socket.send_str(message.data.upper())
        return socket

    async def use(client, deployment):
        for route in ("/v1/realtime?model=m", "/ping"):  # The second does not go through the queue.
            async with client.ws_connect(route, protocols=["other", "realtime"]) as socket:
                assert socket.protocol == "realtime"
                await socket.send_str("hello")
                assert await socket.receive_str() == "HELLO"

    through_gateway([shouting], use)
