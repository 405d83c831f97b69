"""Choosing the endpoints that streams move to, for `MigrateRequests` and `Evacuate`."""

import asyncio
import time
from collections.abc import Sequence

from snapserve.api.commands import Drained, Migrated
from snapserve.api.gateway import Evacuate, MigrateRequests
from snapserve.errors import NotFoundError, SnapserveError
from snapserve.gateway import evacuation
from snapserve.gateway.endpoints import Endpoint, RevisionId
from snapserve.gateway.evacuation import Assignment, room
from snapserve.gateway.migration_driver import CacheCopy
from snapserve.gateway.pool import EndpointPool
from snapserve.rpc.messages import Event, OnEvent

_Sources = dict[tuple[EndpointPool, RevisionId], list[Endpoint]]


async def migrate(pools: Sequence[EndpointPool], request: MigrateRequests, on_event: OnEvent) -> Migrated:
    for pool in pools:
        if source := pool.find(request.replica):
            destination = await _destination(pool, source, request)
            cache = CacheCopy.ALL if request.moves_cache else CacheCopy.NONE
            return await evacuation.move_all(source, destination, request.seconds, on_event, cache)
    raise SnapserveError(f"{request.replica} has stopped serving.")


async def _destination(pool: EndpointPool, source: Endpoint, request: MigrateRequests) -> Endpoint:
    if request.peers is None:
        if destination := pool.find(request.to or ""):
            return destination
        raise SnapserveError(f"{request.to} has stopped serving.")
    adapters = pool.routes.revisions[source.revision.key].adapters
    for error in await pool.peer_endpoints.seek(request.peers, source.revision, adapters, request.seconds):
        raise error
    offered = [each for each in pool.peer_endpoints.reachable if request.to in (None, each.id.rpartition("/")[2])]
    if not offered:
        raise NotFoundError(f"That host has no replica {request.to} that serves.")
    return max(offered, key=room)


async def evacuate(pools: Sequence[EndpointPool], request: Evacuate, on_event: OnEvent) -> Drained:
    """A final one goes on until its deadline, because other replicas may come."""
    deadline = time.monotonic() + request.seconds
    sources: _Sources = {}
    for pool in pools:
        for source in filter(None, map(pool.find, request.replicas)):
            sources.setdefault((pool, source.revision), []).append(source)
    leaving = [source for alike in sources.values() for source in alike]
    if request.is_final:
        await asyncio.gather(*(_seek_peers(*group, request.seconds / 3, on_event) for group in sources))
    streams = {stream for source in leaving for stream in source.streams}
    report = Drained([])
    tried: dict[tuple[EndpointPool, RevisionId], list[Endpoint]] = {}
    while True:
        assignments: list[Assignment] = []
        caches: list[Assignment] = []
        for group, alike in sources.items():
            destinations = _destinations(*group, request.is_final)
            if not destinations or destinations == tried.get(group):
                continue
            assignments += evacuation.assign(alike, destinations)
            if request.moves_cache and group not in tried:
                roomiest = sorted(destinations, key=room, reverse=True)
                caches += [(source, roomiest[n % len(roomiest)], []) for n, source in enumerate(alike)]
            tried[group] = destinations
        for moved in await evacuation.run_migrations(assignments, caches, deadline, request.is_final, on_event):
            report.add(moved)
            if moved.requests and not request.is_final:
                on_event(Event(moved.summary))
        if not (request.is_final and any(source.running for source in leaving) and time.monotonic() < deadline):
            break
        await asyncio.sleep(0.02)
    report.finished = sum(stream.has_ended and not stream.moves for stream in streams)
    report.held = sum(stream.transcript.is_movable for source in leaving for stream in source.streams)
    report.ended = sum(source.running for source in leaving) - report.held
    return report


async def _seek_peers(pool: EndpointPool, revision: RevisionId, seconds: float, on_event: OnEvent) -> None:
    if peers := pool.routes.forwards_to:
        adapters = pool.routes.revisions[revision.key].adapters
        for error in await pool.peer_endpoints.seek(peers, revision, adapters, seconds):
            on_event(Event(str(error)))


def _destinations(pool: EndpointPool, revision: RevisionId, with_peers: bool) -> list[Endpoint]:
    if not pool.migrates:
        return []
    candidates = [*pool.serving, *pool.peer_endpoints.reachable] if with_peers else pool.serving
    return [endpoint for endpoint in candidates if endpoint.revision == revision]
