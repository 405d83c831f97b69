"""Emptying a replica, or a host: choosing where its requests go, and what becomes of it."""

import asyncio
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from snapserve.errors import InputError, NotFoundError, SnapserveError
from snapserve.fleet import standby
from snapserve.fleet.away import Place
from snapserve.fleet.courier import check_same
from snapserve.fleet.messages import Drained, Migrate, Migrated, Peers
from snapserve.fleet.migration import Migration
from snapserve.fleet.replica import Replica
from snapserve.fleet.stream import Stream
from snapserve.migration import plan

if TYPE_CHECKING:
    from snapserve.fleet.deployment import Deployment

USUAL_SECONDS = 30
Share = tuple[Replica, Place, list[Stream]]


def _room(place: Place) -> int:
    return place.capacity - place.running


def _share_out(sources: Sequence[Replica], places: Sequence[Place]) -> list[Share]:
    """A request that has begun would stand still while it waited for a place, so it goes only where there is one."""
    streams = [(source, stream) for source in sources for stream in source.streams if stream.transcript.is_movable]
    streams.sort(key=lambda pair: -len(pair[1].transcript.journal))
    sizes = [max(len(stream.transcript.outputs), 1) for _, stream in streams]
    shares: dict[tuple[Replica, Place], list[Stream]] = {}
    for turn, number in enumerate(plan.spread(sizes, list(map(_room, places))) if places else []):
        source, stream = streams[turn]
        if number is not None or not stream.has_begun:
            shares.setdefault((source, places[turn % len(places) if number is None else number]), []).append(stream)
    return [(source, place, streams) for (source, place), streams in shares.items()]


async def _carry_out(shares: list[Share], caches: list[Share], deadline: float, may_finish: bool) -> list[Migrated]:
    """One after another, because they share a link. What fails is left where it is."""
    reports = []
    for group, warms in ((shares, False), (caches, True)):
        for number, (source, place, streams) in enumerate(group):
            if (left := deadline - (now := time.monotonic())) > 0:
                until = now + left / (len(group) - number)
                try:
                    reports.append(await Migration(source, place, streams, until, warms, deadline * may_finish).run())
                except SnapserveError as error:
                    source.revision.say(str(error))
    return reports


async def hand_over(deployment: "Deployment", source: Replica) -> None:
    """To the replicas that stay."""
    places = [replica for replica in deployment.serving if replica.revision is source.revision]
    if places and not source.revision.recipe.migration_obstacle:
        cache: Share = (source, max(places, key=_room), [])
        reports = await _carry_out(_share_out([source], places), [cache], time.monotonic() + USUAL_SECONDS, False)
        for report in (report for report in reports if report.requests):
            source.revision.say(report.summary)


async def migrate(deployment: "Deployment", source: Replica, to: Replica | None, request: Migrate) -> Migrated:
    check_movable(source, "migrated")
    async with deployment.turn():
        check_movable(source, "migrated")
        before = deployment.serving
        try:
            place = await _destination(deployment, source, to, request)
            source.is_leaving = True
            streams = [stream for _, _, share in _share_out([source], [place]) for stream in share]
            if full := [s for s in source.streams if s.transcript.is_movable and s not in streams]:
                raise SnapserveError(
                    f"{place.id} has no room for {len(full)} of the requests of {source.id}. Choose another --to."
                )
            report = await Migration(source, place, streams, time.monotonic() + request.seconds).run()
        except BaseException:
            await _put_back(deployment, source, [replica for replica in deployment.serving if replica not in before])
            raise
        finally:
            source.is_leaving, deployment.wanted = False, len(deployment.active)
        deployment.away.peers, deployment.keeps_spare = request.peers or deployment.away.peers, True
        leaving = deployment.retire(source, keeps=True)
        deployment.settle_count()
        if not report.left:
            await leaving
        return report


async def _put_back(deployment: "Deployment", source: Replica, woken: list[Replica]) -> None:
    """After a failure there are as many replicas as before. If the source has died, the woken one takes its place."""
    is_alive = source.state == "serving" and source.engine and await source.engine.health(1) == 200
    deployment.keeps_spare |= bool(woken)
    for replica in woken:
        deployment.retire(replica if is_alive else source, keeps=True, hands_over=True)


def check_movable(replica: Replica, what: str) -> None:
    obstacle = replica.revision.recipe.migration_obstacle
    if obstacle or not replica.is_open:
        raise InputError(f"{replica.id} cannot be {what}, because {obstacle or 'it is not serving'}.")


async def _destination(deployment: "Deployment", source: Replica, to: Replica | None, request: Migrate) -> Place:
    revision = source.revision
    if request.peers:
        errors = await deployment.away.seek(request.peers, revision, source.models, request.seconds)
        offered = [r for r in deployment.away.offered if request.to in (None, r.id.rpartition("/")[2])]
        if errors or not offered:
            raise errors[0] if errors else NotFoundError(f"That host has no replica {request.to} that serves.")
        return max(offered, key=_room)
    if to is source:
        raise InputError(f"{source.id} cannot be migrated to itself. Choose another --to.")
    if to and not (to.state == "standby" and standby.fits(to, revision)):
        try:
            check_same(revision.recipe.facts, to.revision.recipe.facts)
        except InputError as error:
            raise InputError(f"{source.id} cannot be migrated to {to.id}: {error}.") from None
        if to not in deployment.serving or to.revision is not revision:
            raise InputError(f"{to.id} neither serves {deployment.name} nor stands by for it. Choose another --to.")
        return to
    others = [replica for replica in deployment.serving if replica is not source and replica.revision is revision]
    if not to and not deployment.has_standby and others and _room(best := max(others, key=_room)) >= source.running:
        return best
    return await deployment.add_one(to)


async def drain(deployments: list["Deployment"], seconds: float, peers: Peers | None) -> Drained:
    """Afterwards no engine of theirs runs. A stream that found no place is resumed, or held, as after a death."""
    started = time.monotonic()
    deadline, shares, caches = started + seconds, list[Share](), list[Share]()
    await asyncio.gather(*(_seek(deployment, peers, seconds / 3) for deployment in deployments))
    replicas = [replica for deployment in deployments for replica in deployment.replicas]
    for deployment in deployments:
        sources = deployment.serving
        deployment.begin_draining()
        for revision in {source.revision for source in sources}:
            alike = [source for source in sources if source.revision is revision]
            places = [place for place in deployment.away.offered if place.revision is revision]
            shares += _share_out(alike, places)
            caches += [(source, places[n % len(places)], []) for n, source in enumerate(alike) if places]
    streams = {stream for replica in replicas for stream in replica.streams}
    reports = await _carry_out(shares, caches, deadline, may_finish=True)
    await asyncio.gather(*(replica.drain(deadline - time.monotonic()) for replica in replicas))
    held = sum(stream.transcript.is_movable for replica in replicas for stream in replica.streams)
    held += sum(replica.guests for replica in replicas)
    ended = sum(replica.running for replica in replicas) - held
    await asyncio.gather(*(replica.stop(0) for replica in replicas))

    def total(name: str) -> int:
        return sum(getattr(report, name) for report in reports)

    return Drained(
        replicas=[replica.id for replica in replicas],
        **{
            name: total(name)
            for name in ("requests", "recomputed_requests", "recomputed_tokens", "bytes", "cache_bytes")
        },
        pause_ms=max((report.pause_ms for report in reports), default=0),
        finished=sum(stream.has_ended and stream.moves == 0 for stream in streams),
        held=held,
        ended=ended,
        seconds=round(time.monotonic() - started, 3),
    )


async def _seek(deployment: "Deployment", given: Peers | None, seconds: float) -> None:
    peers = given or deployment.request.peers or deployment.away.peers
    revisions = {replica.revision for replica in deployment.serving} | {deployment.revision}
    for revision in revisions:
        if peers and not revision.recipe.migration_obstacle:
            deployment.away.peers = peers
            for error in await deployment.away.seek(peers, revision, deployment.models, seconds / len(revisions)):
                revision.say(str(error))
