"""Serve's real ingress, with a fake stream, to force a moment that `test_serve.py` meets only by chance."""

import asyncio
from types import SimpleNamespace

import pytest
from starlette.requests import Request

from snapserve.migration.stream_messages import Body, ResponseHead

pytestmark = pytest.mark.vllm


class EndlessStream:
    has_ended = False

    def __init__(self):
        self.closed = asyncio.Event()
        self._frames = self._generate()  # Held here, so that the garbage collector cannot close it.

    def frames(self):
        return self._frames

    async def _generate(self):
        try:
            yield ResponseHead(200, [("content-type", "text/event-stream")])
            while True:
                yield Body(b"data: {}\n\n")
                await asyncio.sleep(0.01)
        finally:
            self.closed.set()


@pytest.mark.parametrize("milliseconds", [0, 50])
def test_a_client_that_leaves_during_a_send_closes_its_stream(milliseconds):
    from snapserve_ray import ingress, upstream_llm

    stream, sending = EndlessStream(), asyncio.Event()

    class Ingress(upstream_llm.Ingress):
        def __init__(self):
            self._model_cards = {"m": None}

        def _get_configured_serve_handle(self, model):
            return None

        def generate(self, call, *_):
            return ingress._answers(call, stream, milliseconds)

    async def send(message):
        if message["type"] == "http.response.body":
            sending.set()
            await asyncio.Future()

    async def leave():
        scope = {"type": "http", "headers": []}
        response = await Ingress().completions(SimpleNamespace(model="m"), Request(scope))
        answering = asyncio.create_task(response(scope, asyncio.Future, send))
        await sending.wait()
        assert not stream.closed.is_set()
        answering.cancel()
        await asyncio.wait_for(stream.closed.wait(), 10)

    asyncio.run(leave())
