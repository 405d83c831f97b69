"""What the gateway records of each request, with stand-ins for replicas."""

import asyncio
import json

import aiohttp
import pytest
from aiohttp import web

from snapserve.api.keys import ApiKeys
from snapserve.engine.server_options import ServerOptions
from snapserve.gateway.request_record import ID_HEADER
from snapserve.migration.stream_messages import Body, End, ResponseHead, encode_frames
from snapserve.rpc import channel
from tests.command import samples
from tests.gateway.stand_ins import echo, through_gateway, until

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
TRACE = {"traceparent": f"00-{TRACE_ID}-b7ad6b7169203331-01", "tracestate": "vendor=1"}


@pytest.fixture
def log(store):
    store.create()
    channel.make_run_folder(store.root)
    return channel.log_file(store.root, channel.ACCESS_LOG)


def lines(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


@pytest.mark.parametrize("migrates", [False, True])
def test_a_request_is_logged_without_its_text_or_key_and_its_trace_is_passed_on(log, migrates):
    ids, received = [], []

    async def replica(request):
        received.append(request.headers)
        return web.Response(body=encode_frames([ResponseHead(200, []), Body(b"private answer"), End()]))

    async def use(client, deployment):
        deployment.migrates = migrates
        deployment.api_keys = ApiKeys.of(["private-key"])
        body = {"model": "m", "prompt": "private prompt", "prompt_cache_key": "private", "cache_salt": "private"}
        for key in ("private-key", "private-wrong-key"):
            headers = TRACE | {"Authorization": f"Bearer {key}"}
            response = await client.post("/v1/completions?private=1", json=body, headers=headers)
            await response.read()
            ids.append(response.headers[ID_HEADER])
        headers = {"Authorization": "Bearer private-key"}
        await client.post("/v1/completions", json={"model": "private name"}, headers=headers)
        await client.get("/health")

    through_gateway([replica], use)
    served, refused, unknown = lines(log)
    assert "private" not in log.read_text()
    assert [served["id"], refused["id"]] == ids and len(set(ids)) == 2
    expected = {"deployment": "m", "model": "m", "status": 200, "replicas": ["r0"], "routing": "miss"}
    assert served.items() >= (expected | {"route": "/v1/completions", "trace_id": TRACE_ID}).items()
    assert 0 <= served["queue_seconds"] <= served["seconds"]
    assert [(line["status"], line["deployment"]) for line in (refused, unknown)] == [(401, None), (404, None)]
    assert {name: received[0][name] for name in TRACE} == TRACE
    assert received[0].get("X-Request-Id") == (ids[0] if migrates else None)


@pytest.mark.parametrize(("given", "is_kept"), [("mine", True), ("x" * 257, False), ("two words", False)])
def test_a_clients_own_id_is_used_if_it_is_fit_for_a_log(log, given, is_kept):
    async def use(client, deployment):
        response = await client.post("/a%22%1Bb%FF", headers={"X-Request-Id": given})
        assert (response.headers[ID_HEADER] == given) == is_kept

    through_gateway([echo], use)
    (line,) = lines(log)
    assert (line["id"] == given) == is_kept and line["route"].startswith('/a"\x1bb')


def test_a_cut_answer_and_a_client_that_leaves_are_told_apart(log):
    async def replica(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"data: 1\n\n")
        await asyncio.sleep(0.1 if request.path == "/dies" else 60)
        request.transport.abort()
        return response

    async def use(client, deployment):
        with pytest.raises(aiohttp.ClientPayloadError):
            await (await client.post("/dies")).read()
        (await client.post("/waits")).close()
        await until(lambda: not deployment.serving[0].running)

    through_gateway([replica], use)
    assert [line["status"] for line in lines(log)] == [502, 499]


def test_the_metrics_show_the_queue_and_every_finished_request(log):
    async def scrape(client):
        return samples(await (await client.get("/metrics")).text())

    async def use(client, deployment):
        replicas, deployment.serving, deployment.expects_replicas = deployment.serving, [], True
        body = {"model": "m", "prompt": "x" * 1000}
        waiting = [asyncio.ensure_future(client.post("/v1/completions", json=body)) for _ in range(2)]
        await until(lambda: deployment.queue.waiting == 2)
        assert (await client.post("/v1/completions", json=body)).status == 429
        assert (await scrape(client))["queue_depth", "m"] == 2
        for replica in replicas:
            replica.capacity = 2
        deployment.serving = replicas
        deployment.queue.advance()
        assert len({(await each).headers["X-Snapserve-Replica"] for each in waiting}) == 1
        await until(lambda: not any(replica.running for replica in replicas))
        deployment.serving = []
        found = await scrape(client)
        assert (found["requests_total", "m", "200"], found["requests_total", "m", "429"]) == (2, 1)
        assert (found["routed_requests_total", "m", "hit"], found["routed_requests_total", "m", "miss"]) == (1, 1)
        assert (found["queue_depth", "m"], found["queue_wait_seconds_count", "m"]) == (0, 3)

    through_gateway([echo, echo], use)


def test_engines_without_a_prefix_cache_take_turns(log):
    async def use(client, deployment):
        deployment.options = ServerOptions(caches_prefixes=False)
        answers = [await client.post("/v1/completions", json={"prompt": "x" * 1000}) for _ in range(2)]
        assert {answer.headers["X-Snapserve-Replica"] for answer in answers} == {"r0", "r1"}

    through_gateway([echo, echo], use)
