"""One request on one replica, and the reading of its frames."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

import aiohttp

from snapserve.engine.messages import GUILTY, INNOCENT, ISOLATION_HEADER, ISOLATION_STEPS, SUSPECT
from snapserve.gateway import relay
from snapserve.gateway.endpoints import Endpoint, EndpointSource
from snapserve.migration import stream_messages
from snapserve.migration.stream_messages import Body, Broken, End, Entry, Frame, Step
from snapserve.migration.transcript import Diverged, ReplicaOutput, Transcript

logger = logging.getLogger("snapserve")

_BLAME_SECONDS = 1
_LAST_FRAMES_SECONDS = 5


class AttemptOwner(Protocol):
    request: relay.ProxyRequest
    request_id: str
    transcript: Transcript
    endpoints: EndpointSource

    def advance(self, attempt: "Attempt") -> None:
        """Its backlog has grown."""

    def on_failure(self, attempt: "Attempt") -> None: ...


class Shortcut(NamedTuple):
    """The way of a token when nothing else is happening to its stream. See `Transcript.offer_shortcut`."""

    mark: bytes
    journal: list[Entry]
    write_event: Callable[[bytes], None]


class Attempt(ReplicaOutput):
    """Closing it drops the connection, and vLLM then aborts the request."""

    def __init__(self, stream: AttemptOwner, replica: Endpoint, is_held: bool, isolation: float | None = None) -> None:
        """With `isolation`, the engine runs it apart from other suspects, for at least so many seconds."""
        super().__init__()
        self.replica = replica
        self.revision = replica.revision
        self.name = secrets.token_hex(8)
        self._entries_sent = 0
        self.opened = asyncio.Event()
        self.admitted_at: float | None = None
        """Set once the engine has admitted it."""
        self.blame: str | None = None
        """Its part in the crash of the engine's core, as the engine reported it."""
        self.shortcut: Shortcut | None = None
        self._stream = stream
        self._is_complete = False
        self._is_over = asyncio.Event()
        """It takes no more frames, because it is complete, has failed or was closed."""
        self._isolation = isolation
        self._first_entry = len(stream.transcript.journal)
        self._reading = asyncio.create_task(self._run(is_held))

    @property
    def is_isolated(self) -> bool:
        """The engine still runs it apart, as far as the gateway can tell."""
        steps = len(self._stream.transcript.journal) - self._first_entry
        return self._isolation is not None and steps < ISOLATION_STEPS

    async def wait_for_blame(self) -> None:
        """Wait briefly for the engine to report whether this request has crashed it. For use after a failed command."""
        await asyncio.wait([self._reading], timeout=_BLAME_SECONDS)

    def take_new_entries(self) -> list[Entry]:
        """The journal entries that the engine has not been given yet. They count as given from now on."""
        journal = self._stream.transcript.journal
        entries = journal[self._entries_sent :]
        self._entries_sent = len(journal)
        return entries

    def receive(self, frames: list[Frame]) -> None:
        if self.shortcut and len(frames) == 2:
            mark, journal, write_event = self.shortcut
            step, event = frames
            if type(step) is Step and type(event) is Body and mark in event.data:
                journal.append(step)
                write_event(event.data)
                return
        if not frames or self._is_over.is_set():
            return
        self.shortcut = None
        # On a feed, frames can overtake the head of the request's own response.
        self.admitted_at = self.admitted_at or time.monotonic()
        last = frames[-1]
        self.backlog += frames[:-1] if type(last) is Broken else frames
        try:
            self._stream.advance(self)
        except Diverged as error:
            self.fail(error)
        if type(last) is Broken:
            self.blame = last.reason if last.reason in (INNOCENT, SUSPECT, GUILTY) else None
            self.fail(last.reason)
        elif type(last) is End and not self._is_over.is_set():
            self._is_complete = True
            self._end()

    def _end(self) -> None:
        self.shortcut = None
        self._is_over.set()

    def fail(self, cause: object) -> None:
        if not self._is_over.is_set():
            self._end()
            self.opened.set()
            logger.info("A request on %s broke off: %r", self.replica.id, cause)
            self._stream.on_failure(self)

    async def _run(self, is_held: bool) -> None:
        name = stream_messages.HELD + self.name if is_held else self.name
        headers = {stream_messages.STREAM_HEADER: name, "X-Request-Id": self._stream.request_id}
        if self._isolation is not None:
            headers[ISOLATION_HEADER] = str(self._isolation)
        cause: object = "its answer ended early"
        feed = self.replica.feed()
        with feed.joined(self.name, self) if feed else contextlib.nullcontext():
            if feed and await feed.has_opened():
                headers[stream_messages.FEED_HEADER] = feed.name
            try:
                await self._read(headers)
            except (relay.NoResponse, aiohttp.ClientError) as error:
                cause = error
            finally:
                self.opened.set()
            if stream_messages.FEED_HEADER in headers and self.admitted_at:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._is_over.wait(), _LAST_FRAMES_SECONDS)
            self.fail(cause)

    async def _read(self, headers: dict[str, str]) -> None:
        """Read the request's own response to its end, so that the connection can be used again."""
        buffer = bytearray()
        async with await relay.send(self.replica.session, self._stream.request, headers) as answer:
            self.admitted_at = self.admitted_at or time.monotonic()
            self.opened.set()
            async for data in answer.content.iter_any():
                buffer += data
                self.receive(stream_messages.take_frames(buffer))

    def close(self) -> None:
        if self._is_complete:
            asyncio.get_running_loop().call_later(1, self._reading.cancel)
        else:
            self._reading.cancel()
        self._end()
        self.opened.set()
        self.replica.streams.discard(self._stream)
        self._stream.endpoints.release(self.replica)
