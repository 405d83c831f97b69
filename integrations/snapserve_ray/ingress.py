"""Serve's ingress, which keeps each answer's journal as a gateway does, so that a stream outlives its replica."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any, ClassVar

from snapserve.errors import SnapserveError
from snapserve.gateway import routing
from snapserve.gateway.stream import Stream
from snapserve.gateway.suspects import Suspects
from snapserve.migration import events
from snapserve.migration.stream_messages import Body, ResponseHead
from snapserve.migration.transcript import Outgoing
from snapserve_ray import calls, upstream_llm
from snapserve_ray.leases import LeaseHolder, Replicas


class OpenAiIngress(upstream_llm.Ingress):
    """snapserve's ingress. It has the stock class's name, which is the deployment's."""

    batch_milliseconds: ClassVar[dict[str, float]] = {}
    """For each model whose streams can move."""
    _replicas: Replicas | None = None
    _suspects: Suspects | None = None

    def generate(self, call: str, body: Any, headers: dict[str, str], handle: Any) -> AsyncGenerator[Any, None] | None:
        # An adapter is named MODEL:ADAPTER.
        milliseconds = self.batch_milliseconds.get(body.model.partition(":")[0])
        if call not in ("chat", "completions") or milliseconds is None:
            return None
        proxy_request = calls.proxy_request_for(call, body, headers)
        route = proxy_request.target.path
        generation = routing.generation_of(route, routing.read_fields(proxy_request.body))
        if generation is None:
            return None
        self._replicas = self._replicas or Replicas()
        self._suspects = self._suspects or Suspects()
        stream = Stream(
            proxy_request, route, None, generation, LeaseHolder(self._replicas, handle, body), self._suspects
        )
        return _answers(call, stream, milliseconds)


async def _answers(call: str, stream: Stream, milliseconds: float) -> AsyncGenerator[Any, None]:
    frames = stream.frames()
    async with contextlib.AsyncExitStack() as held:
        held.push_async_callback(frames.aclose)
        head = await anext(frames, None)
        if not isinstance(head, ResponseHead):
            yield upstream_llm.error_response(503, "No replica could answer.", "ServiceUnavailableError")
        elif not dict(head.headers).get("content-type", "").startswith("text/event-stream"):
            body = b"".join([frame.data async for frame in frames if isinstance(frame, Body)])
            yield calls.answer_of(call, head.status, body)
        else:
            if milliseconds:
                held.pop_all()  # The batches are read in a task of their own, which closes the frames.
            async with contextlib.aclosing(upstream_llm.in_batches(_events(stream, frames), milliseconds)) as batches:
                async for batch in batches:
                    yield batch


async def _events(stream: Stream, frames: AsyncGenerator[Outgoing, None]) -> AsyncGenerator[str, None]:
    async with contextlib.aclosing(frames):
        async for frame in frames:
            if isinstance(frame, Body):
                yield frame.data.decode()
    if not stream.has_ended:
        yield events.error_event(stream.route, stream.error).decode()
        # Or Serve would end it as if it were whole.
        raise SnapserveError("A stream lost its replica, and found no other.")
