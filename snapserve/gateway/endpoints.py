"""An endpoint is a replica as a gateway sees it, on this host or another."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import aiohttp
import msgspec

from snapserve.errors import SnapserveError
from snapserve.gateway.cache_routing import CachedPrefixes
from snapserve.gateway.feed import Feed
from snapserve.migration.engine_client import EngineClient
from snapserve.migration.messages import Fingerprint, OrderWithoutBlocks
from snapserve.migration.session_messages import ORDERS


class RevisionId(NamedTuple):
    """Equal for endpoints that can go on with each other's streams."""

    key: str
    encoded_fingerprint: bytes

    @classmethod
    def of(cls, key: str, fingerprint: Fingerprint) -> "RevisionId":
        return cls(key, msgspec.json.encode(fingerprint, order="sorted"))

    @property
    def fingerprint(self) -> Fingerprint:
        return msgspec.json.decode(self.encoded_fingerprint, type=Fingerprint)


class Endpoint(Protocol):
    id: str
    running: int
    capacity: int
    models: set[str]
    is_reachable: bool
    prefixes: CachedPrefixes
    streams: set[Any]
    """Each `Stream` that it runs."""

    @property
    def revision(self) -> RevisionId: ...

    @property
    def session(self) -> aiohttp.ClientSession: ...

    def feed(self) -> Feed | None:
        """The feed that a new request's frames are to come on. None if they come on the request's own connection."""

    def engine_client(self, purpose: str) -> contextlib.AbstractAsyncContextManager[EngineClient]: ...

    async def close(self) -> None:
        """Its streams lose their replica."""


EndpointFilter = Callable[[Endpoint], bool]


async def ask_engine(endpoint: Endpoint, order: OrderWithoutBlocks, answer_type: Any, seconds: float) -> Any:
    """The engine's answer, or None if it gives none in time. Its agent deals with an engine that does not answer."""
    with contextlib.suppress(SnapserveError, TimeoutError):
        async with asyncio.timeout(seconds), endpoint.engine_client(ORDERS) as client:
            return await client.ask(order, answer_type)
    return None


class EndpointSource(Protocol):
    """Where a stream gets endpoints. One that it gives counts the request as running, until it is released."""

    streams: set[Any]
    """Each `Stream` that uses it."""

    @property
    def stop_reason(self) -> str | None:
        """Set while its deployment is stopping."""

    async def acquire(self, is_eligible: EndpointFilter) -> Endpoint | None:
        """For a new request. None if none is to be had."""

    async def failover(self, revision: RevisionId, is_eligible: EndpointFilter, since: float) -> Endpoint | None:
        """For a stream that has lost its endpoint. None if none comes in time."""

    def release(self, endpoint: Endpoint) -> None: ...


FAILOVER_SECONDS = 120  # Long enough for a replica that died to start again.
