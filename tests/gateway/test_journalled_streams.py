"""Journalled streams from stand-in replicas: feeds, stored responses, and each API's own error event."""

import asyncio
import json

import anthropic
import openai
import pytest
from aiohttp import web

from snapserve.gateway import exposition, stored_responses
from snapserve.gateway.feed import Feed
from snapserve.migration import stream_messages
from snapserve.migration.stream_messages import Began, Body, End, ResponseHead, Step, StoredResponse, Unmovable
from tests.command import samples
from tests.gateway.stand_ins import through_gateway, until

HEAD = ResponseHead(200, [("content-type", "text/event-stream")])
EVENTS = {
    "/v1/responses": b'event: response.in_progress\ndata: {"type":"response.in_progress","sequence_number":0}\n\n',
    "/v1/messages": b'event: message_stop\ndata: {"type":"message_stop"}\n\n',
}


async def dies_after_an_event(request):
    event = EVENTS[request.path]
    await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
    is_journalled = stream_messages.STREAM_HEADER in request.headers
    await response.write(stream_messages.encode_frames([HEAD, Unmovable(), Body(event)]) if is_journalled else event)
    await asyncio.sleep(0.1)
    request.transport.abort()
    return response


@pytest.mark.parametrize("migrates", [True, False])
def test_a_stream_that_cannot_be_saved_ends_with_its_apis_own_error_and_is_counted(store, migrates):
    async def use(client, deployment):
        deployment.migrates = migrates
        url = f"http://127.0.0.1:{deployment.address[1]}"
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as sdk:
            with pytest.raises(openai.APIError, match="The replica died"):
                [event async for event in await sdk.responses.create(model="m", input="a", stream=True)]
        async with anthropic.AsyncAnthropic(base_url=url, api_key="none") as sdk:
            with pytest.raises(anthropic.APIStatusError, match="The replica died"):
                [event async for event in await sdk.messages.create(model="m", messages=[], max_tokens=1, stream=True)]
        response = await client.post("/v1/responses", json={"model": "m", "input": "b"})
        while not (line := await response.content.readline()).startswith(b'data: {"type":"error"'):
            pass
        assert json.loads(line[6:])["sequence_number"] == 1

    store.root.mkdir(exist_ok=True)
    through_gateway([dies_after_an_event], use)
    assert samples(exposition.page(store.root))["failures_total", "stream"] == 3


class FeedingReplica:
    def __init__(self):
        self.feed, self.streams = None, []

    async def __call__(self, request):
        name = request.headers[stream_messages.FEED_HEADER]
        await (response := web.StreamResponse(headers={stream_messages.FEED_HEADER: name})).prepare(request)
        if request.path == stream_messages.FEED_ROUTE:
            self.feed = response
        else:
            self.streams.append(request.headers[stream_messages.STREAM_HEADER])
        try:
            await asyncio.Future()
        finally:
            if response is self.feed:
                self.feed = None

    async def send(self, frames_of):
        await self.feed.write(
            stream_messages.encode_batch([(name, frames_of(n)) for n, name in enumerate(self.streams)])
        )


@pytest.mark.parametrize("breaks", [False, True])
def test_a_feed_gives_each_client_its_own_events_and_closes_with_its_last_stream(store, breaks):
    replica = FeedingReplica()

    async def use(client, deployment):
        deployment.migrates, feed = True, Feed(deployment.serving[0].session)
        deployment.serving[0].feed = lambda: feed
        asking = []
        for number in range(3):
            asking.append(asyncio.ensure_future(client.post("/v1/completions", json={"prompt": number})))
            await until(lambda: len(replica.streams) == len(asking))
        await replica.send(lambda number: [HEAD, Unmovable(), Body(b"data: %d\n\n" % number)])
        answers = await asyncio.gather(*asking)
        await replica.send(lambda number: [Body(b"data: more\n\n")])
        await (replica.feed.write_eof() if breaks else replica.send(lambda number: [End()]))
        for number, answer in enumerate(answers):
            assert await answer.content.readuntil(b"more\n\n") == b"data: %d\n\ndata: more\n\n" % number
            assert b"died" in await answer.content.readuntil(b"}}") if breaks else not await answer.read()
        await until(lambda: feed.is_closed and not deployment.serving[0].running and (breaks or not replica.feed))

    through_gateway([replica], use)


@pytest.mark.parametrize("disturbance", ["hold", "withhold"])
def test_a_migration_stops_the_tokens_that_take_the_shortcut(store, disturbance):
    replica = FeedingReplica()

    def event(number):
        return b'data: {"created":1,"choices":[{"index":0,"text":"%d"}]}\n\n' % number

    async def use(client, deployment):
        deployment.migrates, feed = True, Feed(deployment.serving[0].session)
        deployment.serving[0].feed = lambda: feed
        asking = asyncio.ensure_future(client.post("/v1/completions", json={"prompt": "a"}))
        await until(lambda: replica.streams)
        await replica.send(lambda _: [HEAD, Began("0", b"")])
        answer = await asking
        (stream,) = deployment.streams
        for number in range(4):
            await replica.send(lambda _, number=number: [Step("0", (number,)), Body(event(number))])
            assert await answer.content.readuntil(b"\n\n") == event(number)
        assert stream.owner.shortcut

        getattr(stream, disturbance)()
        await replica.send(lambda _: [Step("0", (4,)), Body(event(4))])
        await until(lambda: stream.owner.backlog or stream.transcript.outputs == {"0": 5})
        assert stream.transcript.outputs == {"0": 4 if disturbance == "hold" else 5}
        await asyncio.sleep(0.05)
        assert not answer.content.read_nowait()

        stream.drop_shadow()
        await replica.send(lambda _: [Step("0", (5,)), Body(event(5)), End()])
        assert await answer.read() == event(4) + event(5)
        assert stream.transcript.events_sent == 6

    through_gateway([replica], use)


def test_the_least_recently_used_stored_responses_are_forgotten(monkeypatch):
    monkeypatch.setattr(stored_responses, "MOST_BYTES", 30)
    store = stored_responses.StoredResponses()
    for name in "abbcd":
        store.add(StoredResponse(name, bytes(5), bytes(5)))
        store.get("a")
    assert [name for name in "abcd" if store.get(name)] == ["a", "c", "d"]
