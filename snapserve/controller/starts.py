"""The operations that add a replica: starting an engine, and waking a standby."""

import asyncio
import time

from snapserve.api.node import NodeState, PrepareRevision, Reservation, StartEngine, WakeEngine
from snapserve.controller import plan, routes
from snapserve.controller.desired import Deployment
from snapserve.controller.nodes import NodeHandle
from snapserve.controller.platform import Bundle
from snapserve.controller.state import ControllerState, Operation
from snapserve.engine.messages import CHECKPOINTED, KEPT
from snapserve.engine.spec import RevisionSpec
from snapserve.node.ledger import NoRoom
from snapserve.rpc.messages import Event

SHARERS = 8
_SHORT_SECONDS = 1  # Resources that were just given back take a moment to be seen.
_RETRY_SECONDS = 0.2
_BACKGROUND_RETRY_SECONDS = 1


class NotStarted(Exception):
    """The replica or standby is not needed after all, or cannot be had. The next plan sees why."""


def bundle_of(deployment: Deployment, spec: RevisionSpec) -> Bundle:
    ranks = routes.parsed(spec).ranks
    if not deployment.on_gpus:
        return {"CPU": ranks}
    return {"GPU": 1 / SHARERS if spec.share_gpu else ranks}


def standby_depth(deployment: Deployment) -> str:
    # Serve gives a replica's GPU away when it stops.
    return CHECKPOINTED if deployment.serve else deployment.policy.standby_depth or KEPT


async def prepare(state: ControllerState, deployment: Deployment, spec: RevisionSpec, node: NodeHandle) -> None:
    """The node gets the images, and opens the revision. Its replicas of that revision get the adapters."""
    if state.platform.is_cluster:

        def on_event(event: Event) -> None:
            state.report(deployment, event.text)

        starting = (state.serve_starting or {}).get(deployment.serve, set()) if deployment.serve else set()
        await asyncio.gather(
            state.images.bring(spec.image, node, on_event, [other for other in state.nodes if other.id in starting]),
            state.images.bring_files(deployment.files_for(spec), node, on_event),
        )
    known = node.state.revisions.get(spec.key)
    if not (known and known.is_built and known.adapters == deployment.adapters):
        routes.publish(state)
        await node.ask(PrepareRevision(spec, deployment.adapters), NodeState)


async def start(state: ControllerState, operation: Operation, reservation: Reservation | None = None) -> None:
    """With a `reservation`, Serve has chosen the node and the GPUs."""
    node = operation.node = operation.node or await _reserve(state, operation)
    with node.in_use():
        if reservation:
            await prepare(state, operation.deployment, operation.spec, node)
        else:
            reservation = await _prepare_and_find_slots(state, operation, node)
        while True:
            try:
                await _start_there(state, operation, node, reservation)
                break
            except NoRoom as error:
                if operation.deployment.serve and not operation.to_pool:
                    raise
                _note_lack(state, operation, str(error))
                await asyncio.sleep(_BACKGROUND_RETRY_SECONDS if operation.to_pool else _RETRY_SECONDS)
        await state.images.stored(operation.spec.image, node)


async def _prepare_and_find_slots(state: ControllerState, operation: Operation, node: NodeHandle) -> Reservation:
    slots = asyncio.ensure_future(state.platform.slots(operation.replica))
    try:
        await prepare(state, operation.deployment, operation.spec, node)
        return Reservation(await slots)
    finally:
        slots.cancel()


def _note_lack(state: ControllerState, operation: Operation, reason: str) -> None:
    if operation.to_pool and not operation.in_background:
        state.report(operation.deployment, "There is no room to start a standby. It starts when there is.")
        operation.in_background = True
    operation.lacks = reason
    state.changed.notify()


async def _start_there(
    state: ControllerState, operation: Operation, node: NodeHandle, reservation: Reservation
) -> None:
    key = operation.spec.key

    def is_built() -> bool:
        return key in node.state.revisions and node.state.revisions[key].is_built

    # One engine builds the images, and other nodes are sent them.
    while not is_built() and (leader := state.leaders.get(key)):
        await asyncio.wait([leader])
        await prepare(state, operation.deployment, operation.spec, node)
    if not is_built() or operation.deployment.builds_only:
        state.leaders[key] = asyncio.create_task(_ask_node(state, operation, node, reservation, leads=True))
        state.leaders[key].add_done_callback(lambda _: state.leaders.pop(key))
        await state.leaders[key]
    if operation.only_builds:
        raise NotStarted
    if node.replica(operation.replica) is None:
        _check_needed(state, operation, node)
        await _ask_node(state, operation, node, reservation, leads=False)


async def _ask_node(
    state: ControllerState, operation: Operation, node: NodeHandle, reservation: Reservation, leads: bool
) -> None:
    deployment = operation.deployment
    neighbours = sum(replica.node == node.id for replica in state.observed(deployment))
    if not state.platform.is_cluster:
        neighbours = max(deployment.max_replicas, deployment.replicas + (deployment.policy.standby or 0))
    request = StartEngine(
        key=operation.spec.key,
        replica=operation.replica,
        reservation=reservation,
        neighbours=neighbours,
        serves=not (operation.to_pool or operation.only_builds),
        depth=standby_depth(deployment) if operation.to_pool else None,
        leads=leads,
        builds_process_image=state.platform.is_cluster or operation.only_builds,
        in_background=operation.in_background,
        strict=deployment.rollout is not None and not deployment.rollout.is_undo,
        checks_host=state.platform.is_cluster,
    )
    asking = asyncio.ensure_future(node.ask(request, NodeState))
    asking.add_done_callback(lambda _: state.changed.notify())
    try:
        await state.changed.wait_until(lambda: asking.done() or _has_engine(node, operation.replica))
        if not asking.done():
            operation.lacks = None
        await asking
        operation.lacks = None
    finally:
        asking.cancel()
        await asyncio.wait([asking])


def _has_engine(node: NodeHandle, replica: str) -> bool:
    info = node.replica(replica)
    return info is not None and bool(info.status.deployment)


def _check_needed(state: ControllerState, operation: Operation, node: NodeHandle | None) -> None:
    """Only a revision that is prepared and built shows which standbys fit it, and whether it can have any."""
    deployment = operation.deployment
    key = operation.spec.key
    observed = state.observe()
    # The plan may count on a standby for another replica, and waits until it can be woken.
    planned = plan.plan(list(state.desired.deployments.values()), observed)
    taken = {operation.replica, *(action.replica for action in planned if isinstance(action, plan.WakeStandby))}
    others = [replica for replica in observed.replicas if key in replica.fits and replica.id not in taken]
    # Standbys that were started along with this one are wanted besides it.
    standbys = [r for r in others if plan.is_wakeable(r) and r.id not in operation.started_with]
    if operation.to_pool:
        reason = node.state.revisions[key].no_standbys_reason if node and key in node.state.revisions else None
        if reason:
            state.report(deployment, f"{deployment.spec.name} has no standbys, because {reason}.")
            raise NotStarted
        if len(standbys) >= (deployment.policy.standby or 0):
            raise NotStarted
    elif standbys and key in observed.built and not (deployment.serve or state.status(deployment.name).is_paused):
        raise NotStarted


async def _reserve(state: ControllerState, operation: Operation) -> NodeHandle:
    bundle = bundle_of(operation.deployment, operation.spec)
    started = time.monotonic()
    state.reserved.add(operation.replica)
    while True:
        async with state.placing:
            if found := await state.platform.try_reserve(operation.replica, bundle, _best_nodes(state, operation)):
                operation.node = await state.nodes.get(found)
                operation.lacks = None
                return operation.node
        if time.monotonic() > started + _SHORT_SECONDS:
            operation.lacks_bundle = ", ".join(f"{amount:g} {kind}" for kind, amount in bundle.items())
            _note_lack(state, operation, f"There is no node with {operation.lacks_bundle} free.")
            if not (operation.to_pool or operation.only_node):
                return await _wait_for_autoscaler(state, operation, bundle)
        await asyncio.sleep(_BACKGROUND_RETRY_SECONDS if operation.lacks else _RETRY_SECONDS)


def _best_nodes(state: ControllerState, operation: Operation) -> list[str]:
    taken = [replica.node for replica in state.observed(operation.deployment)]

    def cost(node: NodeHandle) -> tuple[bool, bool, int, str]:
        return node.has_failed, not state.images.is_on(operation.spec.image, node), taken.count(node.id), node.name

    return [node.id for node in sorted(state.usable_nodes, key=cost) if operation.only_node in (None, node.name)]


async def _wait_for_autoscaler(state: ControllerState, operation: Operation, bundle: Bundle) -> NodeHandle:
    reserving = asyncio.ensure_future(state.platform.reserve(operation.replica, bundle, state.draining_nodes))
    try:
        while not reserving.done():
            if not operation.only_builds:
                _check_needed(state, operation, None)
            await asyncio.wait([reserving], timeout=_RETRY_SECONDS)
    finally:
        reserving.cancel()
    operation.lacks = None
    return await state.nodes.get(reserving.result())


async def wake(state: ControllerState, operation: Operation, reservation: Reservation | None = None) -> None:
    """With a `reservation`, Serve has given the standby's GPUs to a replica of its own."""
    node = operation.node
    assert node is not None
    info = node.replica(operation.replica)
    slots = info.reservation.slots if info else []
    try:
        if not reservation:
            await _reserve_again(state, operation, node, slots)
        await prepare(state, operation.deployment, operation.spec, node)
        await node.ask(WakeEngine(operation.spec.key, operation.replica, reservation or Reservation(slots)), NodeState)
    except NoRoom:
        state.stuck_at[operation.replica] = time.monotonic()
        raise


async def _reserve_again(state: ControllerState, operation: Operation, node: NodeHandle, slots: list[str]) -> None:
    async with state.placing:
        if operation.replica not in state.reserved:
            state.reserved.add(operation.replica)
            bundle = bundle_of(operation.deployment, operation.spec)
            if not await state.platform.reserve_slots(operation.replica, bundle, node.id, slots):
                raise NoRoom(f"{operation.replica} cannot wake, because what it needs on {node.name} is taken.")
