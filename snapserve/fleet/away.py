"""Replicas on other hosts, reached through their nodes, to which this host's gateway hands requests."""

import asyncio
import contextlib
import logging
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import aiohttp
import msgspec

from snapserve.errors import SnapserveError
from snapserve.fleet.engine import session_to
from snapserve.fleet.messages import Peers
from snapserve.fleet.port import InTurn, Port
from snapserve.fleet.replica import Replica
from snapserve.fleet.revision import Revision
from snapserve.migration import crossing, messages
from snapserve.migration.messages import HTTP, Decoded, Description, Fill, Lane, Offer, Seek, Visit
from snapserve.migration.parcel import Parcel
from snapserve.multicast import trust
from snapserve.multicast.transport import TCP
from snapserve.multicast.wire import PeerError, Wire

if TYPE_CHECKING:
    from snapserve.fleet.stream import Stream

logger = logging.getLogger("snapserve")

_ANSWER_SECONDS = 60
_LANES = 8


def _open(address: str, peers: Peers, first: Seek | Visit | Lane) -> Wire:
    with contextlib.ExitStack() as undo:
        wire = undo.enter_context(trust.connect(address, trust.Trust(peers.token, needs_tls=peers.needs_tls)))
        crossing.say(wire, first)
        undo.pop_all()
    return wire


class _RemotePort:
    is_remote = True

    def __init__(self, address: str, peers: Peers, visit: Visit) -> None:
        self._address, self._peers, self._transport = address, peers, peers.transport
        self._visit = msgspec.structs.replace(visit, ticket=secrets.token_hex(16))
        self._wires: list[Wire] = []
        """For orders, for journals, and then the lanes."""
        self._in_turn, self._follows, self._is_closed = InTurn(), InTurn(), False
        self._senders = ThreadPoolExecutor(_LANES, "snapserve-lane")

    def close(self) -> None:
        def close_wires() -> None:
            self._senders.shutdown()
            for wire in self._wires:
                wire.__exit__()

        self._is_closed = True
        for wire in list(self._wires):
            wire.interrupt()
        # The wires are closed once both threads are done with them.
        self._follows.close(lambda: self._in_turn.close(close_wires))

    def _add_wire(self, first: Visit | Lane) -> None:
        self._wires.append(_open(self._address, self._peers, first))
        if self._is_closed:
            raise PeerError("The visit is over.")

    def _exchange(self, message: object, wire: int = 0) -> bytes:
        if not self._wires:
            self._add_wire(self._visit)
        crossing.say(self._wires[wire], message)
        return crossing.hear(self._wires[wire], _ANSWER_SECONDS)

    def _deliver(self, parcels: list[Parcel], blocks: list[int]) -> None:
        def send(wire: Wire, fills: list[Fill]) -> None:
            for fill in fills:
                if crossing.give(wire, parcels, fill) == TCP:
                    self._transport = TCP

        list(self._senders.map(send, self._wires[2:], crossing.shares(parcels, _LANES, self._transport)))
        self._exchange(messages.Deliver([parcel.contents for parcel in parcels], blocks))

    async def ask(self, order: messages.Order, kind: type[Decoded] | Any) -> Decoded:
        if isinstance(order, messages.Follow) and len(self._wires) > 1:  # Journals must not wait behind blocks.
            return messages.decode(await self._follows(self._exchange, order, 1), kind)
        return messages.decode(await self._in_turn(self._exchange, order), kind)

    async def describe(self) -> Description:
        description: Description = await self.ask(messages.Describe(), Description)
        # Only now has the node a parcel for them to fill.
        while len(self._wires) < 2 + _LANES:
            await self._in_turn(self._add_wire, Lane(self._visit.ticket, for_journals=len(self._wires) == 1))
        return description

    async def scatter(self, parcels: list[Parcel], blocks: list[int]) -> None:
        await self._in_turn(self._deliver, parcels, blocks)

    async def release(self, cold: bool) -> None:
        await self.ask(messages.Release(cold), None)


class RemoteReplica:
    def __init__(self, address: str, peers: Peers, name: str, revision: Revision) -> None:
        self.id, self.revision, self.state = f"{address}/{name}", revision, "serving"
        self.running = self.capacity = 0
        self.models: set[str] = set()
        self.streams: set[Stream] = set()
        self._address, self.peers, self._name = address, peers, name
        # aiohttp speaks to this socket, and a thread carries each connection to the node.
        self._folder = tempfile.TemporaryDirectory(prefix="snapserve-", dir="/tmp")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path := Path(self._folder.name, "http")))
        self._listener.listen(1024)
        self._listener.setblocking(False)
        self.session: aiohttp.ClientSession = session_to(path, reuses=False)
        asyncio.get_running_loop().add_reader(self._listener, self._accept)

    def _visit(self, purpose: str) -> Visit:
        return Visit(self._name, self.revision.recipe.facts, purpose)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            threading.Thread(target=self._tunnel, args=self._listener.accept()[:1], daemon=True).start()

    def _tunnel(self, local: socket.socket) -> None:
        with local:
            try:
                with _open(self._address, self.peers, self._visit(HTTP)) as wire:
                    crossing.pump(wire, local)
            except SnapserveError as error:
                logger.warning("A request on %s broke off: %s", self.id, error)

    @contextlib.asynccontextmanager
    async def visit(self, purpose: str) -> AsyncIterator[Port]:
        with contextlib.closing(_RemotePort(self._address, self.peers, self._visit(purpose))) as port:
            yield port

    async def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._listener)
        for stream in list(self.streams):
            stream.lose_owner()
        await self.session.close()
        self._listener.close()
        self._folder.cleanup()


Place = Replica | RemoteReplica
"""Where a request can run."""


class Away:
    """One deployment's."""

    def __init__(self) -> None:
        self.peers: Peers | None = None
        """Set while new requests go there too, if no replica on this host serves."""
        self.offered: list[RemoteReplica] = []
        self.sought_at = 0.0
        self._known: dict[tuple[str, str, Revision], RemoteReplica] = {}

    async def seek(self, peers: Peers, revision: Revision, models: set[str], seconds: float) -> list[SnapserveError]:
        """Ask the peers what they offer now, with the adapters among `models`. Returns why some offer nothing."""
        self.sought_at = time.monotonic()
        request = Seek(revision.recipe.request.name, revision.recipe.facts, revision.loads_of(models))

        def ask(address: str) -> list[Offer]:
            with _open(address, peers, request) as wire:
                return messages.decode(crossing.hear(wire, seconds), list[Offer])

        offered, errors = list[RemoteReplica](), list[SnapserveError]()

        async def note(address: str) -> None:
            try:
                for offer in await asyncio.wait_for(asyncio.to_thread(ask, address), seconds):
                    if (key := (address, offer.replica, revision)) not in self._known:
                        self._known[key] = RemoteReplica(address, peers, offer.replica, revision)
                    offered.append(replica := self._known[key])
                    replica.peers = peers
                    replica.capacity, replica.models = replica.running + offer.room, set(offer.models)
            except TimeoutError:
                errors.append(SnapserveError(f"{address} did not answer in time."))
            except SnapserveError as error:
                errors.append(error)

        await asyncio.gather(*map(note, peers.addresses))
        self.offered = [replica for replica in self.offered if replica.revision is not revision] + offered
        return errors

    async def close(self) -> None:
        known, self._known, self.offered, self.peers = self._known, {}, [], None
        await asyncio.gather(*(replica.close() for replica in known.values()))
