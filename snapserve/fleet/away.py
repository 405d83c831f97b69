"""Replicas on other hosts, reached through their nodes, to which this host's gateway hands requests."""

import asyncio
import time

from snapserve.errors import SnapserveError
from snapserve.fleet.peers import Peers
from snapserve.fleet.remote_port import trust_of
from snapserve.fleet.remote_replica import RemoteReplica
from snapserve.fleet.revision import Revision
from snapserve.migration import crossing, messages
from snapserve.migration.offers import Offer, Seek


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
            with crossing.call(address, trust_of(peers), request) as wire:
                return messages.decode(crossing.hear(wire, seconds), list[Offer])

        offered, errors = list[RemoteReplica](), list[SnapserveError]()

        async def note(address: str) -> None:
            try:
                for offer in await asyncio.wait_for(asyncio.to_thread(ask, address), seconds):
                    if (key := (address, offer.replica, revision)) not in self._known:
                        self._known[key] = RemoteReplica(address, peers, offer.replica, request.facts, revision)
                        self._known[key].id = f"{address}/{offer.replica}"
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
