"""The operation that takes a replica away. Its streams go to the replicas that stay, as far as they have room."""

import asyncio
import logging
import math
import time

from snapserve.api.commands import Drained
from snapserve.api.gateway import Evacuate
from snapserve.api.node import NodeState, RetireEngine
from snapserve.api.replicas import ReplicaState
from snapserve.controller import routes, starts
from snapserve.controller.nodes import NodeHandle
from snapserve.controller.state import ControllerState, Operation
from snapserve.errors import SnapserveError
from snapserve.gateway.evacuation import DEFAULT_SECONDS

logger = logging.getLogger("snapserve")

_ABANDONED_SECONDS = 5  # Serve has had its own grace period.
_WAITING_SHARE = 2 / 3  # Of a drain's time, for a replacement to start.


async def remove(state: ControllerState, operation: Operation) -> None:
    node = operation.node
    assert node is not None
    info = node.replica(operation.replica)
    if info and info.status.state is ReplicaState.SERVING and operation.deployment.is_routed:
        await _evacuate(state, operation, node)
    await retire(state, operation)


async def _evacuate(state: ControllerState, operation: Operation, node: NodeHandle) -> None:
    deadline = state.drain_deadline(node)
    if deadline < math.inf:
        await _wait_for_room(state, operation, time.time() + (deadline - time.time()) * _WAITING_SHARE)
    operation.is_closed = True
    if state.has_usable_node:
        operation.report = await _ask_gateways(state, [operation.replica], deadline)
        if operation.report.requests and deadline < math.inf:
            state.report(operation.deployment, f"Requests of {operation.replica}: {operation.report.outcome}.")
    elif state.host_evacuation and not state.host_evacuation.done():
        await asyncio.wait([state.host_evacuation])
    else:
        state.host_evacuation = asyncio.create_task(_evacuate_host(state, deadline))
        operation.report = await asyncio.shield(state.host_evacuation)


async def _evacuate_host(state: ControllerState, deadline: float) -> Drained:
    """All replicas together, because they share the link and the room on other hosts."""
    return await _ask_gateways(state, [name for name in state.operations if state.is_closed(name)], deadline)


async def _wait_for_room(state: ControllerState, operation: Operation, until: float) -> None:
    """The replica goes on serving meanwhile."""
    deployment = operation.deployment
    while time.time() < until and state.target_replicas(deployment):
        capacities = {info.status.id: info.capacity for _, info in state.replicas(deployment)}
        alike = [replica for replica in state.observed(deployment) if replica.key == operation.spec.key]
        staying = [replica for replica in alike if replica.is_serving and replica.node not in state.draining_nodes]
        leaving = sum(replica.running for replica in alike if replica.node in state.draining_nodes)
        if staying and sum(capacities[replica.id] - replica.running for replica in staying) >= leaving:
            return
        await state.changed.wait()


async def _ask_gateways(state: ControllerState, replicas: list[str], deadline: float) -> Drained:
    """Each gateway moves its own streams. One that has died has none."""
    routes.publish(state)
    gateways = [node for node in state.nodes if node.gateway]
    total = Drained([])

    async def ask(gateway: NodeHandle) -> None:
        request = Evacuate(
            replicas=replicas,
            seconds=max(deadline - time.time(), 0) if deadline < math.inf else DEFAULT_SECONDS,
            is_final=deadline < math.inf,
            moves_cache=gateway is gateways[-1],
        )
        try:
            total.add(await gateway.ask(request, Drained))
        except SnapserveError as error:
            logger.warning("%s", error)

    await asyncio.gather(*map(ask, gateways))
    return total


async def retire(state: ControllerState, operation: Operation) -> None:
    """Stop a replica, or make it a standby, once the requests that are left on it have ended."""
    node = operation.node
    assert node is not None
    operation.is_closed = True
    routes.publish(state)
    depth = starts.standby_depth(operation.deployment) if operation.to_pool else None
    retiring = asyncio.ensure_future(node.ask(RetireEngine(operation.replica, depth), NodeState))
    until = time.time() + _ABANDONED_SECONDS if operation.deployment.serve else math.inf
    try:
        while not retiring.done():
            # The node may begin to drain while a request is left to finish.
            until = min(until, state.drain_deadline(node))
            info = node.replica(operation.replica)
            if time.time() >= until and info and info.status.running:
                await node.ask(RetireEngine(operation.replica, seconds=0), NodeState)
                return
            await asyncio.wait([retiring], timeout=0.05)
        await retiring
    finally:
        retiring.cancel()
