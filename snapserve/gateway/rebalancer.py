"""Moving streams to a replica that is new, or that has room while another is about to preempt."""

import asyncio
import logging
import time

from snapserve.errors import SnapserveError
from snapserve.gateway import rebalancing
from snapserve.gateway.endpoints import Endpoint, ask_engine
from snapserve.gateway.evacuation import room
from snapserve.gateway.migration_driver import CacheCopy, MigrationDriver
from snapserve.gateway.pool import EndpointPool
from snapserve.gateway.stream import Stream
from snapserve.migration.messages import EngineLoad, ReadLoad

logger = logging.getLogger("snapserve")

_CHECK_SECONDS = 0.01
_POLL_SECONDS = 1
_SETTLING_SECONDS = 0.1  # Routes often change twice, as when `migrate` opens one replica and closes another.
_READ_SECONDS = 2
_MIGRATION_SECONDS = 10
_SECONDS_AFTER_FAILURE = 30


class Rebalancer:
    """It runs one migration at a time for its deployment, and moves only this gateway's streams."""

    def __init__(self, pool: EndpointPool) -> None:
        self._pool = pool

    async def run(self) -> None:
        """Returns soon after the pool is closed."""
        pool = self._pool
        known: list[Endpoint] = []
        due_at = 0.0
        while not pool.is_closed:
            if pool.serving == known:
                await pool.routes_changed.wait(_POLL_SECONDS)
            await asyncio.sleep(_SETTLING_SECONDS)
            new = [replica for replica in pool.serving if replica not in known]
            known = pool.serving
            if pool.routes.rebalances and len(known) > 1 and (new or time.monotonic() >= due_at):
                try:
                    await self._rebalance(new)
                except SnapserveError as error:
                    logger.warning("Rebalancing %s failed: %s", pool.name, error)
                    await asyncio.sleep(_SECONDS_AFTER_FAILURE)
                due_at = time.monotonic() + _POLL_SECONDS

    async def _rebalance(self, new: list[Endpoint]) -> None:
        sources = [replica for replica in self._pool.serving if len(replica.streams) > 1]
        loads = dict(zip(sources, await asyncio.gather(*map(_read_load, sources)), strict=True))
        for source in sorted(sources, key=lambda replica: -replica.running):
            load = loads[source]
            is_crowded = load is not None and rebalancing.is_crowded(load)
            others = self._pool.serving if is_crowded else new
            alike = [each for each in others if each is not source and each.revision == source.revision]
            for destination in sorted(alike, key=lambda replica: replica.running)[: max(len(new), 1)]:
                ours = await _read_load(destination)
                if load and ours and (is_crowded or rebalancing.is_much_busier(load, ours)):
                    streams = _choose(source, load, destination, ours)
                    if streams or destination in new:
                        await self._move(source, destination, streams, warms=destination in new)
                        load = await _read_load(source)

    def _may_move(self, source: Endpoint, destination: Endpoint) -> bool:
        """A replica that is being drained or migrated must not be held up, or be given more streams."""
        return self._pool.routes.rebalances and {source, destination} <= set(self._pool.serving)

    async def _move(self, source: Endpoint, destination: Endpoint, streams: list[Stream], warms: bool) -> None:
        deadline = time.monotonic() + _MIGRATION_SECONDS
        cache = CacheCopy.SHARED if warms else CacheCopy.NONE
        moving = asyncio.create_task(MigrationDriver(source, destination, streams, deadline, None, cache).run())
        try:
            while not moving.done() and self._may_move(source, destination):
                await asyncio.wait([moving], timeout=_CHECK_SECONDS)
        finally:
            moving.cancel()
            await asyncio.wait([moving])
        if not moving.cancelled():
            logger.info("Rebalancing: %s", moving.result().summary)


def _choose(source: Endpoint, theirs: EngineLoad, destination: Endpoint, ours: EngineLoad) -> list[Stream]:
    # A suspect could crash the destination too.
    movable = [stream for stream in source.streams if stream.transcript.is_movable and not stream.is_suspect]
    streams = {stream.owner.name: stream for stream in movable if stream.owner}
    candidates = {
        name: rebalancing.Candidate(stream.has_begun, stream.ends_in, time.monotonic() - stream.moved_at)
        for name, stream in streams.items()
    }
    return [streams[name] for name in rebalancing.choose(theirs, ours, candidates, room(destination))]


async def _read_load(replica: Endpoint) -> EngineLoad | None:
    load: EngineLoad | None = await ask_engine(replica, ReadLoad(), EngineLoad, _READ_SECONDS)
    return load
