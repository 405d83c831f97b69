"""The reconciler: whenever anything changes, it makes a plan and begins an operation for each action."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import msgspec

from snapserve import tasks
from snapserve.api.node import NodeState, RaisePriority
from snapserve.api.replicas import ReplicaState
from snapserve.controller import adapters, autoscaling, failures, pacing, plan, removals, routes, starts, stops
from snapserve.controller.desired import Deployment, DesiredState
from snapserve.controller.nodes import NodeHandle
from snapserve.controller.plan import ObservedState
from snapserve.controller.platform import Platform
from snapserve.controller.saver import Saver
from snapserve.controller.state import ControllerState, Operation
from snapserve.errors import SnapserveError

logger = logging.getLogger("snapserve")

Work = Callable[[ControllerState, Operation], Coroutine[Any, Any, None]]
_LISTING_SECONDS = 1
_RECALL_SECONDS = 20


class Reconciler:
    def __init__(self, platform: Platform, home: Path, token: bytes = b"") -> None:
        self.state = ControllerState(platform, token)
        self.saver = Saver(self.state, home)
        self._releasing: asyncio.Task[object] | None = None
        self._loops: list[asyncio.Task[None]] = []

    async def start(self, resumes: bool = False) -> None:
        """It takes the desired state from the nodes if they have one, and otherwise from the saved file."""
        state = self.state
        copies = [msgspec.msgpack.decode(each, type=DesiredState) for each in await state.nodes.recall(_RECALL_SECONDS)]
        if copies:
            state.desired = max(copies, key=lambda desired: desired.version)
        else:
            self.saver.load(resumes)
        state.reserved = await state.platform.reserved()
        for name, deployment in state.desired.deployments.items():
            state.status(name).demand.restart(time.monotonic(), deployment.replicas)
            # All its engines start anew, and on a full GPU a standby finds room only before the replicas.
            state.status(name).starts_standbys = resumes
        logger.info("Controlling %d nodes, with %s.", len(state.nodes.by_id), list(state.desired.deployments))
        state.nodes.on_join = self._prepare_new_node
        await state.nodes.refresh()
        # Routes are published only after the first plan, or a replica that was being taken away would open again.
        self._loops = [asyncio.create_task(self._reconcile_at_each_change()), asyncio.create_task(self._list_nodes())]

    def stop(self) -> None:
        for task in self._loops:
            task.cancel()
        self.state.nodes.stop_following()

    async def _reconcile_at_each_change(self) -> None:
        while True:
            try:
                self.reconcile()
            except Exception:  # What serves must outlive a step that fails.
                logger.exception("Reconciling failed.")
                await asyncio.sleep(1)
            await self.state.changed.wait()

    async def _list_nodes(self) -> None:
        state = self.state
        while state.platform.is_cluster:
            await asyncio.sleep(_LISTING_SECONDS)
            try:
                await state.nodes.refresh()
            except Exception:
                logger.exception("Listing the nodes failed.")
            state.desired.drained = {
                node: at for node, at in state.desired.drained.items() if node in state.nodes.by_id
            }

    def _prepare_new_node(self, node: NodeHandle) -> None:
        """Nodes are added because they are needed, so it gets ready for what it could run."""
        for deployment in self.state.desired.deployments.values():
            bundle = starts.bundle_of(deployment, deployment.spec)
            fits = all(node.info.resources.get(kind, 0) >= amount for kind, amount in bundle.items())
            if fits and not (deployment.node or deployment.builds_only):
                tasks.in_background(starts.prepare(self.state, deployment, deployment.spec, node))

    def reconcile(self) -> None:
        state = self.state
        observed = state.observe()
        for deployment in list(state.desired.deployments.values()):
            autoscaling.follow_load(state, deployment, observed)
            self._follow_rollout(deployment, observed)
            failures.note_stall(state, deployment, observed)
            adapters.reconcile(state, self.saver, deployment)
            if deployment.builds_only and not state.status(deployment.name).command_lock.locked():
                stops.begin(state, deployment)  # Its command asked a controller that has died.
        for action in pacing.allowed_actions(state):
            self._take(action)
        stops.finish_due(state)
        self._note_gateway_port()
        for deployment in state.desired.routed:
            self._note_progress(deployment, observed)
        self._release_unused_reservations()
        routes.publish(state)
        self.saver.save_in_background()

    # Actions.

    def _take(self, action: plan.Action) -> None:
        state = self.state
        deployment = state.desired.deployments[action.deployment]
        status = state.status(deployment.name)
        match action:
            case plan.StartReplica():
                self.begin(self.new_replica(deployment), starts.start)
            case plan.BuildRevision():
                operation = self.new_replica(deployment)
                operation.only_builds = True
                self.begin(operation, starts.start)
            case plan.StartStandby():
                operation = self.new_replica(deployment)
                operation.to_pool = True
                operation.in_background = not status.starts_standbys
                self.begin(operation, starts.start)
            case plan.WakeStandby():
                status.starts_standbys = False
                self._wake(deployment, action.replica)
            case plan.RemoveReplica():
                self._remove(deployment, action)

    def new_replica(self, deployment: Deployment) -> Operation:
        state = self.state
        operation = Operation(deployment, deployment.spec, state.new_replica_id(deployment), ReplicaState.STARTING)
        operation.only_node = deployment.node
        operation.started_with = {
            other.replica
            for other in state.operations_of(deployment)
            if other.starts_standby and not other.in_background
        }
        return operation

    def _wake(self, deployment: Deployment, replica: str) -> None:
        """One that is still on its way to standing by is woken by a later plan."""
        state = self.state
        found = next((pair for pair in state.replicas() if pair[1].status.id == replica), None)
        operation = state.operations.get(replica)
        if operation and operation.in_background:
            operation.in_background = False
            if found:
                tasks.in_background(found[0].ask(RaisePriority(replica), NodeState))
        elif not operation and found and found[1].status.state is ReplicaState.STANDBY:
            state.woken_at = time.monotonic()
            self.begin(Operation(deployment, deployment.spec, replica, ReplicaState.STARTING, found[0]), starts.wake)

    def _remove(self, deployment: Deployment, action: plan.RemoveReplica) -> None:
        state = self.state
        if operation := state.operations.get(action.replica):
            # It is still starting, or its image is still being stored. A later plan removes what is left.
            if not operation.task.cancelling():
                operation.task.cancel()
            return
        node, info = next(pair for pair in state.replicas() if pair[1].status.id == action.replica)
        if info.is_restarting and deployment.replicas:
            state.report(deployment, f"Another replica or a standby takes the place of {action.replica}.")
        spec = deployment.revisions.get(info.key, deployment.spec)
        operation = Operation(deployment, spec, action.replica, ReplicaState.DRAINING, node, action.to_pool)
        # On a draining node it serves until its replacement does.
        operation.is_closed = node in state.usable_nodes
        self.begin(operation, removals.remove)

    def begin(self, operation: Operation, work: Work) -> Operation:
        self.state.operations[operation.replica] = operation
        operation.task = asyncio.create_task(self._run(operation, work))
        operation.task.add_done_callback(functools.partial(self._on_end, operation))
        self.state.changed.notify()
        return operation

    async def _run(self, operation: Operation, work: Work) -> None:
        try:
            await work(self.state, operation)
        except BaseException:
            # Or the plan would be made from what the node had before.
            with contextlib.suppress(SnapserveError, TimeoutError):
                if operation.node:
                    await asyncio.wait_for(operation.node.refresh(), 5)
            raise

    def _on_end(self, operation: Operation, task: "asyncio.Task[None]") -> None:
        state = self.state
        if state.operations[operation.replica] is operation:  # It may have begun its own successor.
            del state.operations[operation.replica]
        state.changed.notify()
        failures.note_outcome(state, operation, task)

    # Deployments.

    def _follow_rollout(self, deployment: Deployment, observed: ObservedState) -> None:
        """Finish one that is done, and drop the revisions that are no longer in use."""
        own = [replica for replica in observed.replicas if replica.deployment == deployment.name]
        in_use = {replica.key for replica in own if replica.state is not ReplicaState.STANDBY}
        if rollout := deployment.rollout:
            serving = sum(replica.is_serving and replica.key == deployment.current for replica in own)
            rollout.is_checked = rollout.is_checked or serving > 0
            is_whole = rollout.is_undo or serving >= deployment.replicas
            if rollout.is_checked and is_whole and in_use <= {deployment.current}:
                deployment.finish_rollout()
                self.state.changed.notify()
        elif not (deployment.serve and self.state.status(deployment.name).listeners):
            in_use.add(deployment.current)
            deployment.revisions = {key: spec for key, spec in deployment.revisions.items() if key in in_use}

    def _note_progress(self, deployment: Deployment, observed: ObservedState) -> None:
        """Also for a deployment whose command has gone."""
        status = self.state.status(deployment.name)
        deployment.listen = self.state.desired.listen
        if not status.command_lock.locked():
            status.starts_standbys = False
            if any(replica.is_serving and replica.deployment == deployment.name for replica in observed.replicas):
                deployment.has_been_ready = True

    def _note_gateway_port(self) -> None:
        """The first gateway chooses one for `--port 0`."""
        desired = self.state.desired
        for node in self.state.nodes:
            if desired.listen and not desired.listen[1] and node.gateway and node.gateway.port:
                desired.listen = desired.listen[0], node.gateway.port

    # Reservations.

    def _release_unused_reservations(self) -> None:
        state = self.state

        async def release() -> None:
            async with state.placing:
                for replica in state.unused_reservations:
                    await state.platform.release(replica)
                    state.reserved.discard(replica)
            state.changed.notify()

        is_releasing = self._releasing is not None and not self._releasing.done()
        if not is_releasing and state.unused_reservations and all(node.is_known for node in state.nodes):
            self._releasing = tasks.in_background(release())
