"""What the gateway needs of a deployment and its replicas, whether they are on this host or on a cluster."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

import aiohttp

from snapserve.fleet.port import Port
from snapserve.fleet.server_options import ServerOptions
from snapserve.fleet.suspects import Suspects
from snapserve.migration.adapters import AdapterChanges

if TYPE_CHECKING:
    from snapserve.fleet.line import Line
    from snapserve.fleet.stream import Stream


class Place(Protocol):
    """Where a request can run."""

    id: str
    state: str
    running: int
    models: set[str]
    streams: "set[Stream]"

    @property
    def revision(self) -> object:
        """Equal for places that can go on with each other's streams."""

    @property
    def capacity(self) -> int: ...

    @property
    def session(self) -> aiohttp.ClientSession | None: ...

    def visit(self, purpose: str) -> contextlib.AbstractAsyncContextManager[Port]: ...

    def relabel(self, metrics: str) -> str:
        """With the name that it serves now."""


Suits = Callable[[Place], bool]


class Lender(Protocol):
    """A stream's source of places. One that it gives counts the request as running, until it is given back."""

    streams: "set[Stream]"

    async def take(self, suits: Suits) -> Place | None:
        """For a new request. None if none is to be had."""

    async def refuge(self, revision: object, suits: Suits, since: float) -> Place | None:
        """For a stream that has lost its place. None if none comes in time."""

    def give_back(self, place: Place) -> None: ...


class Service(Lender, Protocol):
    name: str
    line: "Line"
    adapter_lock: asyncio.Lock
    """Held from when a replica tries a change of adapters out until all replicas have it."""

    @property
    def options(self) -> ServerOptions: ...

    @property
    def suspects(self) -> Suspects:
        """Of its current revision, so that a rollout gives every request a new chance."""

    @property
    def models(self) -> set[str]: ...

    @property
    def api_keys(self) -> list[str]: ...

    @property
    def migrates(self) -> bool: ...

    @property
    def serving(self) -> Sequence[Place]: ...

    @property
    def max_queue(self) -> int: ...

    @property
    def should_answer(self) -> bool:
        """It is not scaled to nothing."""

    @property
    def is_ready(self) -> bool: ...

    async def change_adapters(self, changes: AdapterChanges) -> None:
        """Returns when its replicas have loaded and unloaded these. Later replicas do so before they serve."""
