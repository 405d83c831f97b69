"""An API server's end of a feed. See `gateway/feed.py`."""

import asyncio
from typing import Any

from snapserve.migration import stream_messages
from snapserve.migration.stream_messages import FEED_HEADER, Frame


class Feed:
    def __init__(self, name: str, send: Any) -> None:
        self._name = name
        self._send = send
        self._batch: list[tuple[str, list[Frame]]] = []
        self._has_frames = asyncio.Event()
        self._sending = asyncio.Lock()
        self._is_closed = False

    def put(self, stream: str, frames: list[Frame]) -> None:
        """They leave in the loop's next turn. By then the other requests of their step have put theirs."""
        if not self._is_closed:
            self._batch.append((stream, frames))
            self._has_frames.set()

    async def flush(self) -> None:
        async with self._sending:
            if batch := self._batch:
                self._batch = []
                await self._send(
                    {"type": "http.response.body", "body": stream_messages.encode_batch(batch), "more_body": True}
                )

    async def serve(self, receive: Any) -> None:
        """Returns when the gateway has closed it."""
        headers = [(FEED_HEADER.encode(), self._name.encode())]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        flushing = asyncio.create_task(self._keep_flushing())
        try:
            while (await receive())["type"] != "http.disconnect":
                pass
        finally:
            self._is_closed = True
            self._batch = []
            flushing.cancel()

    async def _keep_flushing(self) -> None:
        while True:
            await self._has_frames.wait()
            self._has_frames.clear()
            await self.flush()
