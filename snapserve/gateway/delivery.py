"""Writing a stream's frames to its client, with keep-alive comments while no replica sends any."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from aiohttp import web
from multidict import CIMultiDict

from snapserve import metrics
from snapserve.gateway import refusals, relay
from snapserve.gateway.call import Call
from snapserve.gateway.refusals import HttpError
from snapserve.gateway.request_record import ANSWER_CUT, CLIENT_LEFT
from snapserve.gateway.stream import Stream
from snapserve.migration import events
from snapserve.migration.stream_messages import Body, ResponseHead

_COMMENT = b": keep-alive\n\n"
_GRACE_SECONDS = 0.2  # A replica that has the request sends its own comments, at the same interval.


class Delivery:
    def __init__(self, call: Call, stream: Stream) -> None:
        self._call = call
        self._stream = stream
        self._response: web.StreamResponse | None = None
        self._written_at = time.monotonic()

    async def run(self, keep_alive_seconds: float, deployment: str) -> web.StreamResponse:
        """Write the whole response. Raises HttpError if no replica took the request and nothing has been sent."""

        def unavailable() -> HttpError:
            return refusals.unavailable(deployment, self._stream.endpoints.stop_reason)

        keep_alive = asyncio.create_task(self._keep_alive(keep_alive_seconds)) if keep_alive_seconds else None
        try:
            error = await self._write_frames(unavailable, keeps_alive=keep_alive is not None)
            if self._response is None:
                raise unavailable()
            if error:
                metrics.FAILURES.add(1, "stream")
                self._call.record.status = ANSWER_CUT
                event = events.error_event(self._call.route, error, self._stream.transcript.events_sent)
                await relay.abort_response(self._call.request, self._response, event)
        except ConnectionError:
            self._call.record.status = CLIENT_LEFT
        finally:
            if keep_alive:
                keep_alive.cancel()
        return web.Response() if self._response is None else self._response

    async def _write_frames(self, unavailable: Callable[[], HttpError], keeps_alive: bool) -> bytes | None:
        """Write the stream's frames. Returns the error that the response must end with, or None if it is complete."""
        stream = self._stream
        is_late_error = False
        async with contextlib.aclosing(stream.frames()) as frames:
            async for frame in frames:
                self._written_at = time.monotonic()
                if isinstance(frame, ResponseHead) and self._response is None:
                    await self._begin(relay.response_for(frame.status, CIMultiDict(frame.headers), stream.replica_id))
                elif isinstance(frame, ResponseHead):
                    # A status was already sent with a keep-alive comment, so an error can only be an event.
                    is_late_error = frame.status != 200
                elif is_late_error:
                    return frame.data if isinstance(frame, Body) else unavailable().body
                elif self._response is not None:
                    if isinstance(frame, Body):
                        await self._response.write(frame.data)
                        stream.write_event = stream.write_event or self._direct_writer(self._response, keeps_alive)
                    else:
                        await self._response.write_eof()
        if stream.has_ended:
            return None
        return stream.error if stream.transcript.head else unavailable().body

    def _direct_writer(self, response: web.StreamResponse, keeps_alive: bool) -> Callable[[bytes], None] | None:
        """A function that writes an event without waiting. None if the response is not chunked, as in HTTP/1.0."""
        transport = self._call.request.transport
        if transport is None or response.headers.get("Transfer-Encoding") != "chunked":
            return None
        write = self._call.event_writer.writer_for(transport)

        def write_and_note_time(event: bytes) -> None:
            write(event)
            self._written_at = time.monotonic()

        return write_and_note_time if keeps_alive else write

    async def _begin(self, response: web.StreamResponse) -> None:
        if relay.REPLICA_HEADER not in response.headers:
            self._call.add_own_headers(response)
        self._response = response
        await response.prepare(self._call.request)

    async def _keep_alive(self, seconds: float) -> None:
        with contextlib.suppress(ConnectionError):
            while not self._stream.has_ended:
                left = self._written_at + seconds + _GRACE_SECONDS - time.monotonic()
                if left > 0:
                    await asyncio.sleep(left)
                    continue
                if self._response is None:
                    await self._begin(web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"}))
                assert self._response is not None
                if self._response.content_type != "text/event-stream":
                    return
                self._written_at = time.monotonic() - _GRACE_SECONDS
                await self._response.write(_COMMENT)
