"""The node agent: it does on its host what the controller asks, and reports what is there."""

import asyncio
import collections
import contextlib
import functools
import logging
import math
import socket
import time
from collections.abc import AsyncIterator

import psutil

from snapserve import metrics
from snapserve.api import node
from snapserve.api.commands import Checkpointed, Drained, Migrated, Report, WriteCheckpoint
from snapserve.api.gateway import Evacuate, ListPrefixes, MigrateRequests, Prefixes
from snapserve.api.node import NodeState, ReplicaInfo, Reservation
from snapserve.api.replicas import ReplicaState, ReplicaStatus
from snapserve.engine.process_cache import ProcessCache
from snapserve.errors import InputError, SnapserveError, error_for
from snapserve.migration.kv_transfer import check_same
from snapserve.migration.messages import EngineAddress
from snapserve.migration.session_messages import BLOCKS, HTTP, Session
from snapserve.node import checkpoints, standby
from snapserve.node.arenas import Arenas
from snapserve.node.engine_starts import EngineStarts
from snapserve.node.gateway_process import GatewayProcess
from snapserve.node.ledger import NoRoom
from snapserve.node.pinned import pinned_budget
from snapserve.node.replica import HostResources, Replica
from snapserve.node.replica_pool import ReplicaPool
from snapserve.node.revisions import Revisions
from snapserve.notifier import Notifier
from snapserve.rpc import channel, client
from snapserve.rpc.messages import Done, Event
from snapserve.snapshot.store import Store

logger = logging.getLogger("snapserve")

_WATCH_SECONDS = 1
_MOST_EVENTS = 1000


class Agent:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.changed = Notifier()
        self.arenas = Arenas(store, pinned_budget())
        self.pool = ReplicaPool(HostResources(self.arenas, ProcessCache(store), self.changed))
        self.revisions = Revisions(store, self.pool, self._record)
        self.gateway = GatewayProcess(store.root, self._on_load)
        self._starts = EngineStarts(self.pool)
        self.version = -1
        self._events: collections.deque[tuple[str, Event]] = collections.deque(maxlen=_MOST_EVENTS)
        self._reservations: dict[str, Reservation] = {}
        self._holders: dict[str, psutil.Process | None] = {}
        """By replica, the Serve replica that it works for. None once that has released it."""

    async def answer(self, request: node.AgentRequest | WriteCheckpoint) -> object:
        try:
            answer = await self._handle(request)
        except NoRoom as error:
            return node.NoRoomAnswer(str(error))
        return self._state() if answer is None else answer

    async def _handle(self, request: node.AgentRequest | WriteCheckpoint) -> object:
        """None if the answer is the node's state."""
        match request:
            case node.Sync():
                await self._sync(request)
            case node.GetState():
                await self._wait_for_state(request)
            case node.PrepareRevision():
                await self.revisions.prepare(request)
            case node.CheckRoom():
                revision = self.revisions.get(request.key)
                revision.most_replicas = max(revision.most_replicas, request.replicas)
                self.pool.check_room(revision, request.replicas)
            case node.StartEngine():
                self._reserve(request.replica, request.reservation)
                await self._starts.run(request, self.revisions.get(request.key))
            case node.WakeEngine():
                self._reserve(request.replica, request.reservation)
                await self.pool.wake(self.pool.get(request.replica), self.revisions.get(request.key))
            case node.RaisePriority():
                self._starts.raise_priority(request.replica)
            case node.RetireEngine():
                await self._retire(request)
            case node.ReleaseEngine():
                self._holders[request.replica] = None
            case node.LoadCheckpoint():
                return await checkpoints.fill(self.pool.get(request.replica), request.image)
            case WriteCheckpoint():
                return await self._write_checkpoint(request)
            case MigrateRequests():
                return await self._ask_gateway(request, request.replica, Migrated)
            case ListPrefixes():
                return await self._ask_gateway(request, request.replica, Prefixes)
            case Prefixes():
                return await self._ask_gateway(request, request.replica, Done)
            case Evacuate():
                return await self._evacuate(request)
        return None

    async def _sync(self, request: node.Sync) -> None:
        if request.version < self.version:
            return
        table = request.routing_table
        # The gateway first, so that the counts of running requests can only fall once engines are told to stop.
        await self.gateway.update(table, request.runs_gateway)
        self.version = request.version
        if table and table.is_single_host:
            closed = {route.replica for each in table.deployments for route in each.routes if not route.is_open}
            for replica in self.pool.replicas:
                replica.is_closed = replica.id in closed
        self.revisions.keep_only(request.revisions, request.stop_deadlines)

    async def _wait_for_state(self, request: node.GetState) -> None:
        if request.is_fresh:
            await self.gateway.refresh()
        if request.changed_after is not None and self.changed.notified_at < request.changed_after:
            await self.changed.wait(_WATCH_SECONDS)

    def _reserve(self, replica: str, reservation: Reservation) -> None:
        self._reservations[replica] = reservation
        self._holders.pop(replica, None)
        if reservation.holder:
            self._holders[replica] = psutil.Process(reservation.holder)

    async def _retire(self, request: node.RetireEngine) -> None:
        replica = self.pool.find(request.replica)
        if replica is None:
            # It may be about to get an engine. The controller asks again.
            await self.changed.wait()
        elif request.seconds is None and replica.state is ReplicaState.SERVING:
            await self.pool.retire(replica, request.depth)
        else:
            await replica.stop(math.inf if request.seconds is None else request.seconds)

    async def _write_checkpoint(self, request: WriteCheckpoint) -> Checkpointed:
        replica = self.pool.get(request.replica)
        reason = replica.revision.config.no_migration_reason
        if reason or not replica.is_open:
            raise InputError(f"{replica.id} cannot be checkpointed, because {reason or 'it is not serving'}.")
        try:
            return await checkpoints.write(replica, request)
        except (SnapserveError, OSError) as error:
            metrics.FAILURES.add(1, "checkpoint")
            text = f"{replica.id} was not checkpointed: {str(error).rstrip('.')}."
            raise error_for(getattr(error, "exit_code", 1), text) from None

    async def _ask_gateway(self, request: object, replica: str, kind: type[client.Reply]) -> client.Reply:
        on_event = functools.partial(self._record, replica)
        return await client.ask(self.store.root, channel.GATEWAY, request, kind, on_event)

    async def _evacuate(self, request: Evacuate) -> Drained:
        started = time.monotonic()
        report = await self._ask_gateway(request, request.replicas[0], Drained)
        if request.is_final and self.gateway.load and self.gateway.load.is_single_host:
            # Other hosts' gateways resume the requests that they have here.
            replicas = [replica for replica in self.pool.replicas if replica.id in request.replicas]
            left = request.seconds - (time.monotonic() - started)
            await asyncio.gather(*(replica.drain(left) for replica in replicas))
            report.held += sum(replica.sessions for replica in replicas)
        return report

    # For other processes of this host.

    @contextlib.asynccontextmanager
    async def lock_engine(self, name: str) -> AsyncIterator[EngineAddress]:
        replica = self.pool.get(name)
        async with replica.engine_client(BLOCKS):
            if replica.engine is None or replica.state is not ReplicaState.SERVING:
                raise SnapserveError(f"{replica.id} has stopped serving")
            try:
                yield replica.engine.address
            finally:
                await self.gateway.refresh()  # It must not be taken for idle if requests have moved to it.

    @contextlib.asynccontextmanager
    async def open_session(self, request: Session) -> AsyncIterator[EngineAddress]:
        """For another host's gateway."""
        replica = self.pool.get(request.replica)

        def check() -> None:
            config = replica.revision.config
            check_same(request.fingerprint, config.fingerprint)
            if not replica.is_open or (request.purpose != HTTP and config.no_migration_reason):
                raise SnapserveError(f"{replica.id} takes no requests.")

        # Before waiting for it too, or two replicas that are sent to each other would wait for ever.
        check()
        async with replica.engine_client(request.purpose):
            check()
            assert replica.engine is not None
            with replica.counting_session():
                yield replica.engine.address

    def report(self) -> Report:
        """This host's own replicas, on a cluster."""
        names = sorted({revision.config.spec.name for revision in self.revisions.usable})
        return Report(None, None, [replica.status() for replica in self.pool.replicas], deployments=names)

    # What it reports.

    def _record(self, subject: str, event: Event) -> None:
        logger.info("%s%s", f"{event.replica}: " if event.replica else "", event.text)
        self._events.append((subject, event))
        self.changed.notify()

    def _on_load(self) -> None:
        load = self.gateway.load
        running = load.running if load and load.is_single_host else {}
        for replica in self.pool.replicas:
            replica.direct_requests = running.get(replica.id, 0)
        self.changed.notify()

    def _state(self) -> NodeState:
        replicas = {replica.id: self._describe(replica) for replica in self.pool.replicas}
        for name, request in self._starts.pending.items():
            if name not in replicas:
                replicas[name] = ReplicaInfo(status=ReplicaStatus(name, node=socket.gethostname()), key=request.key)
            if replicas[name].status.state is ReplicaState.STARTING and not replicas[name].is_restarting:
                replicas[name].in_pool = request.depth is not None
        self._reservations = {name: each for name, each in self._reservations.items() if name in replicas}
        self._holders = {name: holder for name, holder in self._holders.items() if name in replicas}
        for name, reservation in self._reservations.items():
            replicas[name].reservation = reservation
        for name, holder in self._holders.items():
            replicas[name].is_abandoned = holder is None or not holder.is_running()
        events = list(self._events)
        self._events.clear()
        return NodeState(
            taken_at=time.monotonic_ns(),
            version=self.version,
            replicas=list(replicas.values()),
            revisions=self.revisions.describe(),
            gateway=self.gateway.load,
            events=events,
        )

    def _describe(self, replica: Replica) -> ReplicaInfo:
        info = ReplicaInfo(
            status=replica.status(),
            key=replica.revision.key,
            in_pool=replica.in_pool and not replica.is_stopping,
            is_restarting=replica.is_restarting,
            fits=[revision.key for revision in self.revisions.usable if standby.fits(replica, revision)],
            capacity=replica.capacity,
            models=sorted(replica.models),
        )
        if engine := replica.engine:
            info.engine = engine.address if engine.process else None
            info.metrics_name = engine.first_name
            info.adapters = engine.adapters
        return info
