"""A feed: one connection on which a busy replica sends the frames of many requests, a whole engine step at a time.

Each request still has its own connection. Closing that one is what aborts it.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Iterator
from typing import Protocol

import aiohttp

from snapserve.migration import stream_messages
from snapserve.migration.stream_messages import FEED_HEADER, FEED_ROUTE, Frame

FEWEST_REQUESTS = 4
"""With fewer on a replica, a feed would save less than it costs to open."""


class Receiver(Protocol):
    def receive(self, frames: list[Frame]) -> None: ...

    def fail(self, cause: object) -> None: ...


class Feed:
    """It opens at once, and closes when its last receiver has left."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self.name = secrets.token_hex(8)
        self.is_closed = False
        self._receivers: dict[str, Receiver] = {}
        self._is_open = False
        self._answered = asyncio.Event()
        self._reading = asyncio.create_task(self._read(session))

    @contextlib.contextmanager
    def joined(self, name: str, receiver: Receiver) -> Iterator[None]:
        self._receivers[name] = receiver
        try:
            yield
        finally:
            del self._receivers[name]
            if not self._receivers:
                self.is_closed = True
                self._reading.cancel()

    async def has_opened(self) -> bool:
        await self._answered.wait()
        return self._is_open and not self.is_closed

    async def _read(self, session: aiohttp.ClientSession) -> None:
        buffer = bytearray()
        try:
            # aiohttp raises RuntimeError if the session has been closed.
            with contextlib.suppress(aiohttp.ClientError, RuntimeError):
                async with session.get(FEED_ROUTE, headers={FEED_HEADER: self.name}) as response:
                    self._is_open = response.headers.get(FEED_HEADER) == self.name
                    self._answered.set()
                    while self._is_open and (data := await response.content.readany()):
                        buffer += data
                        for name, frames in stream_messages.take_batches(buffer):
                            if receiver := self._receivers.get(name):
                                receiver.receive(frames)
        finally:
            self.is_closed = True
            self._answered.set()
            for receiver in list(self._receivers.values()) if self._is_open else ():
                receiver.fail("its feed has ended")
