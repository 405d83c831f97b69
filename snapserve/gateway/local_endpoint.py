"""A replica on the gateway's own host, which it reaches on the engine's Unix socket."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from snapserve import settings
from snapserve.api.node import LockEngine
from snapserve.engine.engine import session_to
from snapserve.gateway.cache_routing import CachedPrefixes
from snapserve.gateway.endpoints import RevisionId
from snapserve.gateway.feed import FEWEST_REQUESTS, Feed
from snapserve.gateway.stream import Stream
from snapserve.migration.engine_client import EngineClient, LocalEngineClient
from snapserve.migration.messages import EngineAddress
from snapserve.migration.session_messages import BLOCKS
from snapserve.rpc import channel, client


class LocalEndpoint:
    """It stands for one run of the engine. A replica that has started again is another endpoint."""

    def __init__(self, name: str, address: EngineAddress, revision: RevisionId) -> None:
        self.id = name
        self.revision = revision
        self.running = 0
        self.capacity = 0
        self.models: set[str] = set()
        self.prefixes = CachedPrefixes()
        self.streams: set[Stream] = set()
        self.is_reachable = True
        self.session = session_to(Path(address.socket))
        self._address = address
        self._feed: Feed | None = None

    def feed(self) -> Feed | None:
        if self._feed is None or self._feed.is_closed:
            self._feed = Feed(self.session) if self.running >= FEWEST_REQUESTS else None
        return self._feed

    @contextlib.asynccontextmanager
    async def engine_client(self, purpose: str) -> AsyncIterator[EngineClient]:
        """For blocks the agent locks the engine, and afterwards releases whatever is still held in it."""
        with contextlib.ExitStack() as held:
            if purpose == BLOCKS:
                agent = held.enter_context(client.connected(settings.home(), channel.AGENT, EngineAddress))
                await client.exchange(agent, LockEngine(self.id), EngineAddress)
            yield held.enter_context(contextlib.closing(LocalEngineClient(self.session, self._address)))

    async def close(self) -> None:
        self.is_reachable = False
        for stream in list(self.streams):
            stream.lose_owner()
        await self.session.close()
