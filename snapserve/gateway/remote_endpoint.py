"""A replica on another host, as a gateway sees it. Requests reach it through that host's node, over TLS."""

import contextlib
from collections.abc import AsyncIterator

import aiohttp

from snapserve.engine.engine import list_models
from snapserve.gateway.cache_routing import CachedPrefixes
from snapserve.gateway.endpoints import RevisionId
from snapserve.gateway.stream import Stream
from snapserve.migration.engine_client import EngineClient
from snapserve.migration.messages import Fingerprint
from snapserve.migration.peers import Peers
from snapserve.migration.remote_client import RemoteEngineClient, trust_of
from snapserve.migration.session_messages import HTTP, Session
from snapserve.rpc.http_connector import PeerConnector


class RemoteEndpoint:
    def __init__(self, address: str, peers: Peers, name: str, facts: Fingerprint, revision: RevisionId) -> None:
        """`address` is that of the node, and `name` is the replica's id on its own host."""
        self.id = name
        self.revision = revision
        self.state = "serving"
        self.running = 0
        self.capacity = 0
        self.models: set[str] = set()
        self.prefixes = CachedPrefixes()
        self.streams: set[Stream] = set()
        self.peers = peers
        self._address = address
        self._name = name
        self._fingerprint = facts
        self._connector = PeerConnector(address, lambda: trust_of(self.peers), Session(name, facts, HTTP))
        # Like the session of a local engine, it adds nothing to a request and leaves the answer as it is.
        self.session = aiohttp.ClientSession(
            "http://replica",
            connector=self._connector,
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            skip_auto_headers=("Accept-Encoding", "User-Agent"),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    @property
    def is_reachable(self) -> bool:
        """False from when the link to its node breaks until that link has been opened again."""
        return self._connector.is_reachable

    @is_reachable.setter
    def is_reachable(self, value: bool) -> None:
        self._connector.is_reachable = value

    def feed(self) -> None:
        """There is none, because the replica's node would count it as a running request."""

    @contextlib.asynccontextmanager
    async def engine_client(self, purpose: str) -> AsyncIterator[EngineClient]:
        session = Session(self._name, self._fingerprint, purpose)
        with contextlib.closing(RemoteEngineClient(self._address, self.peers, session)) as client:
            yield client

    async def refresh_models(self) -> None:
        self.models = await list_models(self.session)

    async def close(self) -> None:
        self.state = "closed"
        self._connector.disconnect()
        for stream in list(self.streams):
            stream.lose_owner()
        await self.session.close()
