"""What the controller does for Serve's replicas, which Serve places, counts and routes to."""

import asyncio
import functools
import logging

import msgspec
from blake3 import blake3

from snapserve import tasks
from snapserve.api.cluster import AcquiredEngine, AcquireEngine, FetchModel, Resolved, ResolveModel
from snapserve.api.node import NodeState, ReleaseEngine
from snapserve.api.replicas import ReplicaState
from snapserve.controller import routes, starts, stops
from snapserve.controller.desired import Deployment
from snapserve.controller.nodes import NodeHandle
from snapserve.controller.reconciler import Reconciler
from snapserve.controller.state import ControllerState, Operation
from snapserve.engine.spec import RevisionSpec
from snapserve.errors import SnapserveError
from snapserve.rpc.messages import OnEvent

logger = logging.getLogger("snapserve")

_LISTING_SECONDS = 1


async def acquire(
    controller: Reconciler, request: AcquireEngine, node: NodeHandle, on_event: OnEvent
) -> AcquiredEngine:
    """It can be repeated, as when the controller has died meanwhile."""
    state = controller.state
    with state.status("/".join(request.serve)).listening(on_event):
        deployment, spec = await _register(state, request, node, on_event)
        routes.publish(state)
        await node.refresh()
        held = [
            i for i in node.state.replicas if i.reservation.holder == request.reservation.holder and not i.is_abandoned
        ]
        replica = held[0].status.id if held else await _start(controller, deployment, spec, request, node)
        while info := node.replica(replica):
            if info.status.state is ReplicaState.SERVING:
                return AcquiredEngine(routes.route_to(state, deployment, node, info, None), state.desired.token)
            await state.changed.wait()
        raise SnapserveError(f"Replica {replica} did not start. See `snapserve logs {replica}`.")


async def _register(
    state: ControllerState, request: AcquireEngine, node: NodeHandle, on_event: OnEvent
) -> tuple[Deployment, RevisionSpec]:
    """The model is looked up once for each revision, so a later replica asks no hub."""
    spec = request.warm.spec
    name = spec.deployment_id = "/".join(request.serve)
    settings = [name, spec.name, spec.model, spec.arguments, spec.share_gpu, spec.environment]
    spec.key = blake3(msgspec.json.encode(settings, order="sorted")).hexdigest(12)
    deployments = state.desired.deployments
    async with state.status(name).command_lock:
        known = deployments[name].revisions.get(spec.key) if name in deployments else None
        if known is None or not state.images.is_in_cluster(known.image):
            resolve = ResolveModel(spec.model or "", spec.environment, spec.folder, answers_early=True)
            spec.image = await state.images.resolve(resolve, node, on_event)
            spec.files = known.files if known else await state.images.store_files(spec, node)
            known = spec
        if name not in deployments:
            state.desired.stopping = [each for each in state.desired.stopping if each.deployment.name != name]
            deployments[name] = Deployment(name=name, current=spec.key, revisions={}, on_gpus=request.on_gpus)
        deployment = deployments[name]
        deployment.serve = request.serve
        deployment.revisions[spec.key] = known
        deployment.current = spec.key
        deployment.policy = request.warm.policy
        state.serve_starting = await state.platform.starting_replicas()
    return deployment, known


async def _start(
    controller: Reconciler, deployment: Deployment, spec: RevisionSpec, request: AcquireEngine, node: NodeHandle
) -> str:
    state = controller.state

    def is_gpu_free() -> bool:
        """Serve may have given it the GPU of a replica that has just gone."""
        of_serve = {each.name for each in state.desired.deployments.values() if each.serve}
        there = [r for r in state.observe().replicas if r.node == node.id and r.deployment in of_serve]
        return not any(r.state is ReplicaState.DRAINING or (r.is_abandoned and r.is_active) for r in there)

    await state.changed.wait_until(is_gpu_free)
    standbys = [
        info.status.id
        for info in node.state.replicas
        if info.status.state is ReplicaState.STANDBY
        and info.status.id not in state.operations
        and spec.key in info.fits
        and info.reservation.slots == request.reservation.slots
    ]
    replica = standbys[0] if standbys else state.new_replica_id(deployment)
    work = functools.partial(starts.wake if standbys else starts.start, reservation=request.reservation)
    task = controller.begin(Operation(deployment, spec, replica, ReplicaState.STARTING, node), work).task
    await state.changed.wait_until(lambda: task.done() or _serves(node, replica))
    if task.done() and not task.cancelled():
        task.result()
    return replica


def _serves(node: NodeHandle, replica: str) -> bool:
    info = node.replica(replica)
    return info is not None and info.status.state is ReplicaState.SERVING


async def release(state: ControllerState, request: ReleaseEngine, node: NodeHandle) -> None:
    """Returns once its GPUs are free."""
    if node.replica(request.replica):
        await node.ask(request, NodeState)
    await state.changed.wait_until(
        lambda: not _serves(node, request.replica) and request.replica not in state.operations
    )


async def fetch(state: ControllerState, request: FetchModel, node: NodeHandle, on_event: OnEvent) -> Resolved:
    image = await state.images.resolve(request.resolve, node, on_event)
    starting = (await state.platform.starting_replicas() or {}).get(request.serve, set()) if request.serve else set()
    await state.images.bring(image, node, on_event, [other for other in state.nodes if other.id in starting])
    return Resolved(image)


async def follow_serve(controller: Reconciler) -> None:
    """Prepare the nodes on which Serve is starting replicas, and drop the deployments that it has deleted."""
    prepared: set[tuple[str, str]] = set()
    while True:
        await asyncio.sleep(_LISTING_SECONDS)
        try:
            prepared = await _follow_once(controller, prepared)
        except Exception:
            logger.exception("Asking Serve failed.")


async def _follow_once(controller: Reconciler, prepared: set[tuple[str, str]]) -> set[tuple[str, str]]:
    """Returns the revisions and nodes on which replicas are starting now."""
    state = controller.state
    if not any(deployment.serve for deployment in state.desired.deployments.values()):
        return set()
    starting = state.serve_starting = await state.platform.starting_replicas()
    wanted = set()
    for deployment in list(state.desired.deployments.values()):
        if starting is None or not deployment.serve:
            continue
        # A Serve replica takes seconds to import vLLM before it asks.
        for node in (node for node in state.nodes if node.id in starting.get(deployment.serve, ())):
            wanted.add((deployment.current, node.id))
            if (deployment.current, node.id) not in prepared:
                tasks.in_background(starts.prepare(state, deployment, deployment.spec, node))
        is_held = any(replica.is_active and not replica.is_abandoned for replica in state.observed(deployment))
        if deployment.serve not in starting and not is_held and not state.status(deployment.name).listeners:
            stops.begin(state, deployment)
    return wanted
