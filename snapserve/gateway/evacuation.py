"""Distributing the streams of replicas that leave over the replicas that stay."""

import time
from collections.abc import Callable, Sequence

from snapserve.api.commands import Migrated
from snapserve.errors import SnapserveError
from snapserve.gateway.endpoints import Endpoint
from snapserve.gateway.migration_driver import CacheCopy, MigrationDriver
from snapserve.gateway.stream import Stream
from snapserve.migration import plan
from snapserve.rpc.messages import Event

DEFAULT_SECONDS = 30
Assignment = tuple[Endpoint, Endpoint, list[Stream]]
"""A source, a destination, and the streams that move between them."""


def room(endpoint: Endpoint) -> int:
    return endpoint.capacity - endpoint.running


def assign(sources: Sequence[Endpoint], destinations: Sequence[Endpoint]) -> list[Assignment]:
    """Choose a destination for each stream that can move.

    A stream that has begun goes only where there is room, because it would stall while it waited.
    """
    if not destinations:
        return []
    movable = [(source, stream) for source in sources for stream in source.streams if stream.transcript.is_movable]
    movable.sort(key=lambda pair: -len(pair[1].transcript.journal))
    sizes = [max(len(stream.transcript.outputs), 1) for _, stream in movable]
    assigned: dict[tuple[Endpoint, Endpoint], list[Stream]] = {}
    for index, chosen in enumerate(plan.spread(sizes, list(map(room, destinations)))):
        source, stream = movable[index]
        if chosen is None:
            if stream.has_begun:
                continue
            chosen = index % len(destinations)
        assigned.setdefault((source, destinations[chosen]), []).append(stream)
    return [(source, destination, streams) for (source, destination), streams in assigned.items()]


async def run_migrations(
    moves: list[Assignment],
    caches: list[Assignment],
    deadline: float,
    may_finish: bool,
    on_event: Callable[[Event], None],
) -> list[Migrated]:
    """Migrate the streams in `moves`, and then copy the prefix caches in `caches`.

    The migrations run one after another, because they share a link. If one fails, its streams stay on their source.
    With `may_finish`, a request that will end before the deadline may stay too.
    """
    reports = []
    stays_until = deadline if may_finish else 0
    for group, cache in ((moves, CacheCopy.NONE), (caches, CacheCopy.ALL)):
        for index, (source, destination, streams) in enumerate(group):
            now = time.monotonic()
            if now >= deadline:
                continue
            until = now + (deadline - now) / (len(group) - index)
            driver = MigrationDriver(source, destination, streams, until, on_event, cache, stays_until)
            try:
                reports.append(await driver.run())
            except SnapserveError as error:
                on_event(Event(str(error)))
    return reports


async def move_all(
    source: Endpoint,
    destination: Endpoint,
    seconds: float,
    on_event: Callable[[Event], None],
    cache: CacheCopy,
) -> Migrated:
    """Migrate every stream that can move. Raises unless the destination has room for all of them."""
    streams = [stream for _, _, assigned in assign([source], [destination]) for stream in assigned]
    left_out = [stream for stream in source.streams if stream.transcript.is_movable and stream not in streams]
    if left_out:
        raise SnapserveError(
            f"{destination.id} has no room for {len(left_out)} of the requests of {source.id}. Choose another --to."
        )
    deadline = time.monotonic() + seconds
    return await MigrationDriver(source, destination, streams, deadline, on_event, cache).run()
