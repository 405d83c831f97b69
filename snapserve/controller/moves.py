"""`migrate` and `drain`, and what a single host offers to others that send it their requests."""

import asyncio
import contextlib
import time

from snapserve.api.commands import Drain, Drained, Migrate, Migrated
from snapserve.api.gateway import MigrateRequests
from snapserve.api.node import Offers, ReplicaInfo
from snapserve.api.replicas import ReplicaState
from snapserve.controller import adapters, commands, extra_replicas, naming, removals, routes, waiting
from snapserve.controller.desired import Deployment
from snapserve.controller.nodes import NodeHandle
from snapserve.controller.reconciler import Reconciler
from snapserve.controller.state import ControllerState, Operation
from snapserve.errors import InputError, SnapserveError
from snapserve.migration.adapters import applied
from snapserve.migration.kv_transfer import check_same
from snapserve.migration.messages import Fingerprint
from snapserve.migration.offers import FindReplicas, ReplicaOffer
from snapserve.rpc.messages import Event, OnEvent
from snapserve.snapshot.store import Store

_START_SECONDS = 1800  # For an engine to start. The steps of a migration have deadlines of their own.


def locate(state: ControllerState, replica: str) -> tuple[Deployment, NodeHandle, ReplicaInfo]:
    found = {
        info.status.id: (deployment, node, info)
        for deployment in state.desired.deployments.values()
        for node, info in state.replicas(deployment)
    }
    if replica not in found:
        raise naming.no_replica(replica, found)
    return found[replica]


def _fingerprint(node: NodeHandle, info: ReplicaInfo) -> Fingerprint:
    return node.state.revisions[info.key].fingerprint


async def migrate(controller: Reconciler, request: Migrate, on_event: OnEvent) -> Migrated:
    state = controller.state
    deployment = commands.check_ours(_check_source(state, request.replica))
    if request.peers and state.platform.is_cluster:
        raise InputError("On a cluster, --to names a replica, as `snapserve ps` shows it.")
    async with waiting.changing(state, deployment, request.seconds + _START_SECONDS, on_event):
        try:
            with waiting.paused(state, deployment):
                report, leaving = await _migrate(controller, deployment, request)
        except BaseException:
            await waiting.wait_until_undone(state, deployment)
            raise
        if not report.left:
            await asyncio.wait([leaving.task])
        await waiting.wait_for_gateways(state, deployment)
    return report


def _check_source(state: ControllerState, replica: str) -> Deployment:
    deployment, _, info = locate(state, replica)
    if info.status.state is ReplicaState.STANDBY:
        raise InputError(f"{replica} is a standby, and has no requests and no KV cache.")
    reason = routes.parsed(deployment.revisions[info.key]).no_migration_reason
    if reason or info.status.state is not ReplicaState.SERVING or replica in state.operations:
        raise InputError(f"{replica} cannot be migrated, because {reason or 'it is not serving'}.")
    return deployment


def _check_source_again(state: ControllerState, replica: str, deployment: Deployment) -> None:
    """While the command waited, its source may have become a standby, and have woken for another deployment."""
    if _check_source(state, replica) is not deployment:
        raise InputError(f"{replica} cannot be migrated, because it no longer serves {deployment.name}.")


async def _migrate(controller: Reconciler, deployment: Deployment, request: Migrate) -> tuple[Migrated, Operation]:
    """Returns the report, and the operation by which the source comes to stand by."""
    state = controller.state
    to, is_added = (request.to, False) if request.peers else await _destination(controller, deployment, request)
    # If the rest fails, the plan takes one replica away again, and that one stands by.
    deployment.keeps_spare = deployment.keeps_spare or is_added
    _check_source_again(state, request.replica, deployment)
    _, node, info = locate(state, request.replica)
    spec = deployment.revisions[info.key]
    moving = Operation(deployment, spec, request.replica, ReplicaState.DRAINING, node, is_closed=True)
    total = Migrated(request.replica, to or "")
    leaving = Operation(deployment, spec, request.replica, ReplicaState.DRAINING, node, to_pool=True, is_closed=True)

    async def move(state: ControllerState, _: Operation) -> None:
        await _ask_gateways(state, request, to, total)
        deployment.replicas = deployment.requested_replicas = max(deployment.replicas - 1 + is_added, 0)
        deployment.keeps_spare = True
        deployment.forwards_to = request.peers or deployment.forwards_to
        state.status(deployment.name).demand.restart(time.monotonic(), deployment.replicas)
        controller.begin(leaving, removals.retire)  # At once, so that the source is never opened again.

    await controller.begin(moving, move).task
    return total, leaving


async def _ask_gateways(state: ControllerState, request: Migrate, to: str | None, total: Migrated) -> None:
    """One after another, so that a failure stops the rest. Each gets its share of the time that is left."""
    routes.publish(state)
    gateways = [node for node in state.nodes if node.gateway]
    deadline = time.monotonic() + request.seconds
    for number, gateway in enumerate(gateways):
        order = MigrateRequests(
            replica=request.replica,
            to=to,
            peers=request.peers,
            seconds=max(deadline - time.monotonic(), 0) / (len(gateways) - number),
            moves_cache=gateway is gateways[-1],
        )
        report = await gateway.ask(order, Migrated)
        total.add(report)
        total.destination = report.destination
        total.recomputed_because = total.recomputed_because or report.recomputed_because
        total.left += report.left
        total.rounds = max(total.rounds, report.rounds)
        total.seconds = round(total.seconds + report.seconds, 3)


async def _destination(controller: Reconciler, deployment: Deployment, request: Migrate) -> tuple[str, bool]:
    """Returns a replica that serves, and whether it was added for this."""
    state = controller.state
    _check_source_again(state, request.replica, deployment)
    _, source_node, source = locate(state, request.replica)
    observed = [r for r in state.observe().replicas if r.id != request.replica and r.node not in state.draining_nodes]
    if request.to:
        if request.to == request.replica:
            raise InputError(f"{request.replica} cannot be migrated to itself. Choose another --to.")
        _, node, info = locate(state, request.to)
        observed = [replica for replica in observed if replica.id == request.to]
    standbys = [r for r in observed if r.state is ReplicaState.STANDBY and source.key in r.fits and not r.is_stuck]
    alike = [replica for replica in observed if replica.is_serving and replica.key == source.key]
    room = {replica.id: locate(state, replica.id)[2].capacity - replica.running for replica in alike}
    if room and not standbys and (request.to or max(room.values()) >= state.running_on(request.replica)):
        return max(room, key=room.__getitem__), False
    if request.to and not standbys:
        try:
            check_same(_fingerprint(source_node, source), _fingerprint(node, info))
        except InputError as error:
            raise InputError(f"{request.replica} cannot be migrated to {request.to}: {error}.") from None
        raise InputError(f"{request.to} neither serves {deployment.name} nor stands by for it. Choose another --to.")
    return await extra_replicas.add(controller, deployment, standbys[0] if standbys else None), True


async def drain(controller: Reconciler, request: Drain, caller: NodeHandle, on_event: OnEvent) -> Drained:
    """It goes on if the command is interrupted, because half a drain helps nobody."""
    state = controller.state
    node = state.nodes.named(request.node) if request.node else caller
    started = time.monotonic()
    deadline = state.desired.drained[node.id] = time.time() + request.seconds
    deployments = list(state.desired.deployments.values())
    if not state.platform.is_cluster:
        for deployment in deployments:
            if not routes.parsed(deployment.spec).no_migration_reason:
                deployment.forwards_to = request.peers or deployment.drains_to or deployment.forwards_to

    def replicas_there() -> list[str]:
        """Without Serve's own."""
        there = [(each, replica) for each in deployments for replica in state.observed(each) if replica.node == node.id]
        return [replica.id for each, replica in there if not (each.serve and replica.is_active)]

    standbys = {replica.id for replica in state.observe().replicas if replica.in_pool}
    report = Drained([replica for replica in replicas_there() if replica not in standbys])
    operations: set[Operation] = set()
    with contextlib.ExitStack() as listening:
        for deployment in deployments:
            listening.enter_context(state.status(deployment.name).listening(on_event))
            if deployment.serve and any(r.node == node.id and r.is_active for r in state.observed(deployment)):
                on_event(
                    Event(
                        f"Warning: the replicas of {deployment.name} are Serve's. They move when Ray drains the node."
                    )
                )
        controller.reconcile()
        # A gateway there is given until the deadline too.
        while (left := replicas_there()) or (
            node.gateway and node not in state.gateway_nodes and time.time() < deadline
        ):
            operations.update(state.operations[replica] for replica in left if replica in state.operations)
            await state.changed.wait()
    routes.publish(state)
    await asyncio.gather(*(gateway.sync() for gateway in state.gateway_nodes), return_exceptions=True)
    for operation in operations:
        report.add(operation.report)
    report.seconds = round(time.monotonic() - started, 3)
    return report


async def offer(controller: Reconciler, request: FindReplicas, store: Store) -> Offers:
    """A standby is woken if no replica has room, and adapters that are in the store are loaded."""
    state = controller.state
    deployment = commands.find(state, request.deployment)
    current = routes.parsed(deployment.spec)
    try:
        for info in state.revision_infos(deployment.current):
            check_same(request.fingerprint, info.fingerprint)
    except InputError as error:
        raise InputError(f"{deployment.name} there cannot take this host's requests: {error}.") from None
    if reason := current.no_migration_reason:
        raise InputError(f"{deployment.name} there takes no requests from other hosts, because {reason}.")

    def open_replicas() -> list[ReplicaInfo]:
        serving = {replica.id for replica in state.observed(deployment) if replica.is_serving}
        return [i for _, i in state.replicas(deployment) if i.status.id in serving and i.key == deployment.current]

    await asyncio.gather(*(node.refresh() for node in state.nodes))
    if all(info.status.running >= info.capacity for info in open_replicas()):
        await extra_replicas.wake_one(controller, deployment)
    ours = applied(current.static_adapters, deployment.adapters)
    missing = {name: adapter for name, adapter in request.adapters.items() if name not in ours}
    lacking = sorted({adapter.image for adapter in missing.values()}.difference(store.image_ids() if missing else ()))
    if missing and not lacking:
        await adapters.change(state, controller.saver, deployment, dict(missing))
    if not open_replicas():
        raise SnapserveError(f"No replica of {deployment.name} is serving there.")
    differing = {name for name, adapter in ours.items() if request.adapters.get(name) != adapter}
    return Offers(
        [
            ReplicaOffer(
                info.status.id,
                max(info.capacity - info.status.running, 0),
                sorted(set(info.models) - differing),
                lacking,
            )
            for info in open_replicas()
        ]
    )
