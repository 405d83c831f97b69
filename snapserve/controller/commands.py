"""`warm`, `scale`, `rollback` and `stop`. Each changes the desired state, and waits until it is so."""

import asyncio
import contextlib
import secrets

import msgspec

from snapserve.api.cluster import ResolveModel
from snapserve.api.commands import Policy, Rollback, Scale, Stop, Warm
from snapserve.api.keys import ApiKeys
from snapserve.controller import conflicts, naming, recovery, routes, stops, waiting
from snapserve.controller.desired import Deployment
from snapserve.controller.nodes import NodeHandle
from snapserve.controller.state import ControllerState
from snapserve.engine.spec import RevisionSpec
from snapserve.errors import InputError, SnapserveError, error_for
from snapserve.node import cluster_environment
from snapserve.rpc.messages import Event, OnEvent


def find(state: ControllerState, name: str | None) -> Deployment:
    """One that commands may change."""
    desired = state.desired
    running = [each.name for each in desired.deployments.values() if not each.builds_only]
    if name in desired.down or (desired.down and not running):
        raise InputError(f"The deployment {name or min(desired.down)} is down. Run `snapserve up` first.")
    return check_ours(desired.deployments[naming.deployment_named(running, name)])


def check_ours(deployment: Deployment) -> Deployment:
    if deployment.serve:
        raise InputError(f"{deployment.name} belongs to the Serve application {deployment.serve[0]}. Change it there.")
    return deployment


async def resolve(
    state: ControllerState, spec: RevisionSpec, caller: NodeHandle, on_event: OnEvent, starts_replica: bool = False
) -> None:
    """On a cluster, find the model and store the files that its arguments name. On one host the command has.

    If the caller `starts_replica` from the image next, this may return while the image still arrives.
    """
    if not state.platform.is_cluster:
        return
    if spec.share_gpu and routes.parsed(spec).ranks > 1:
        raise InputError("On a cluster, only replicas of one rank can share GPUs. Leave out --share-gpu.")
    if spec.image:
        await caller.refresh()
    else:
        request = ResolveModel(spec.model or "", spec.environment, spec.folder, answers_early=starts_replica)
        spec.image = await state.images.resolve(request, caller, on_event)
        spec.files = await state.images.store_files(spec, caller)
    spec.environment = cluster_environment.for_engines(spec.environment)
    state.note_command_node(caller)


async def warm(state: ControllerState, request: Warm, caller: NodeHandle, on_event: OnEvent) -> Deployment:
    desired = state.desired
    if request.replace and request.spec.name not in desired.down:
        request.spec.name = find(state, request.spec.name).name
    conflicts.check_address(state.desired, request.host, request.port)
    is_new = request.spec.name not in (*desired.deployments, *desired.down)
    await resolve(state, request.spec, caller, on_event, starts_replica=is_new and request.replicas != 0)
    deployment = _existing(state, request)
    if deployment is None:
        try:
            deployment = await create(state, request, on_event)
        except SnapserveError:
            await state.images.raise_if_not_fetched(request.spec.image)
            raise
    elif request.replace:
        keys = request.api_keys or None
        policy = deployment.policy.updated(request.policy)
        await update(state, deployment, _replacing(request, deployment), policy, keys, request, on_event)
    else:
        _check_same(request, deployment, deployment.name in desired.down)
        if request.replicas is None and not deployment.policy.follows_load:
            request.replicas = deployment.replicas or 1
        await update(state, deployment, None, deployment.policy.updated(request.policy), None, request, on_event)
        deployment.is_foreground = deployment.is_foreground or request.is_foreground
    is_loopback = desired.listen is not None and desired.listen[0] == "127.0.0.1"
    if is_loopback and caller not in state.gateway_nodes:
        on_event(
            Event("Warning: the gateway is on another node's loopback. To reach it from here, pass --host 0.0.0.0.")
        )
    return deployment


def _existing(state: ControllerState, request: Warm) -> Deployment | None:
    """The deployment that a `warm` means.

    One that is down is started afresh, unless that could undo a rollout or a change of its keys.
    """
    desired = state.desired
    known = [*desired.deployments.values(), *desired.down.values()]
    same = [each for each in known if each.name == request.spec.name]
    same += [each for each in desired.routed if request.unnamed and each.spec.image == request.spec.image]
    if not same:
        return None
    deployment = check_ours(same[0])
    is_rolled_out = deployment.previous is not None or deployment.rollout is not None
    has_other_keys = bool(deployment.api_keys.hashes) and not deployment.api_keys.are(request.api_keys or ())
    if deployment.name in desired.down and not (is_rolled_out or has_other_keys or request.replace):
        return None
    return deployment


def differences(request: Warm, deployment: Deployment) -> list[str]:
    spec = request.spec
    if request.migration is None:
        spec = msgspec.structs.replace(spec, migrates=deployment.spec.migrates)
    changed = spec.differences(deployment.spec)
    return changed if deployment.api_keys.are(request.api_keys or ()) else [*changed, "API keys"]


def _check_same(request: Warm, deployment: Deployment, is_down: bool) -> None:
    """Repeating a `warm` changes nothing but the counts, and never passes other weights off as served."""
    if changed := differences(request, deployment):
        is_what = "is down, and was saved" if is_down else "is running"
        advice = " `snapserve up` brings it back as it was, and `snapserve stop` forgets it." if is_down else ""
        raise InputError(
            f"The deployment {deployment.name} {is_what} with other {' and '.join(changed)}. Roll this one out with "
            f"--replace {deployment.name}, or give it another --name.{advice}"
        )


def _replacing(request: Warm, deployment: Deployment) -> RevisionSpec:
    """What a `warm --replace` leaves out stays as it was."""
    spec, old = request.spec, deployment.spec
    if not spec.arguments:
        spec.arguments = old.arguments
        spec.files = old.files
        spec.folder = old.folder
    spec.share_gpu = spec.share_gpu or old.share_gpu
    if request.migration is None:
        spec.migrates = old.migrates
    return spec


def new_deployment(state: ControllerState, spec: RevisionSpec, name: str) -> Deployment:
    spec.key = secrets.token_hex(12)
    spec.deployment_id = secrets.token_hex(12)
    on_gpus = bool(spec.gpus) or any(node.info.resources.get("GPU") for node in state.nodes)
    return Deployment(name=name, current=spec.key, revisions={spec.key: spec}, on_gpus=on_gpus)


async def create(state: ControllerState, request: Warm, on_event: OnEvent) -> Deployment:
    """A new deployment that fails to start is taken away again."""
    spec = request.spec
    if spec.name in state.desired.deployments:
        raise InputError(f"Another command has just started {spec.name}. Try again.")
    conflicts.check_names(state.desired, spec)
    conflicts.choose_address(state.desired, request.host, request.port)
    if not state.platform.is_cluster:
        spec.expected_engines = request.policy.most_engines(request.replicas)
    deployment = new_deployment(state, spec, spec.name)
    deployment.policy = request.policy
    deployment.api_keys = ApiKeys.of(request.api_keys or ())
    deployment.drains_to = request.peers
    deployment.is_foreground = request.is_foreground
    if spec.migrates and (reason := routes.parsed(spec).no_migration_reason):
        on_event(Event(f"Warning: migration is off for {spec.name}, because {reason}."))
    was_down = state.desired.down.pop(spec.name, None)
    if was_down:
        deployment.has_been_ready = True  # It is not forgotten if the host goes down again now.
        if not spec.differences(was_down.spec):
            deployment.adapters = was_down.adapters
    state.desired.deployments[spec.name] = deployment
    try:
        async with waiting.changing(state, deployment, spec.timeout, on_event):
            state.status(spec.name).starts_standbys = True
            await waiting.set_replicas(state, deployment, 1 if request.replicas is None else request.replicas)
    except BaseException:
        if was_down and state.is_desired(deployment):
            state.desired.down[spec.name] = was_down
        await remove(state, [deployment])
        raise
    return deployment


async def update(
    state: ControllerState,
    deployment: Deployment,
    spec: RevisionSpec | None,
    policy: Policy,
    api_keys: list[str] | None,
    request: Warm,
    on_event: OnEvent,
) -> None:
    """Bring it up if it is down, roll `spec` out if that differs, and set its count. None keeps what it has."""
    conflicts.check_names(state.desired, spec or deployment.spec)
    if deployment.name in state.desired.down:
        recovery.bring_up(state, deployment, request.spec.gpus, request.host, request.port)
    # At once, so that a key that has leaked stops working even if the rest fails.
    if api_keys is not None and not deployment.api_keys.are(api_keys):
        deployment.api_keys = ApiKeys.of(api_keys)
        state.changed.notify()
        on_event(Event(f"The API keys of {deployment.name} are changed."))
    async with waiting.changing(state, deployment, request.spec.timeout, on_event):
        if deployment.rollout:  # One that its command did not see to the end.
            await waiting.wait_until_settled(state, deployment)
        before = deployment.policy
        deployment.policy = policy
        if spec and spec.differences(deployment.spec):
            spec.key = secrets.token_hex(12)
            spec.deployment_id = deployment.id
            spec.environment = deployment.api_keys.without_keys(spec.environment)
            if not state.platform.is_cluster:
                replicas = deployment.replicas if request.replicas is None else request.replicas
                spec.expected_engines = policy.most_engines(replicas)
            await _roll_out(state, deployment, spec, request.replicas, before)
        else:
            state.status(deployment.name).starts_standbys = True
            await _scale(state, deployment, request.replicas)


async def _roll_out(
    state: ControllerState, deployment: Deployment, spec: RevisionSpec, replicas: int | None, old_policy: Policy
) -> None:
    """If anything fails, or this is cancelled, the deployment goes back to what it served."""
    old_counts = deployment.replicas, deployment.requested_replicas
    deployment.begin_rollout(spec)
    try:
        await waiting.set_replicas(state, deployment, replicas)
    except BaseException as error:
        if not (deployment.rollout and state.is_desired(deployment)):
            raise
        state.report(deployment, f"Rolling {deployment.name} back.")
        deployment.undo_rollout()
        deployment.policy = old_policy
        deployment.replicas, deployment.requested_replicas = old_counts
        state.status(deployment.name).try_again_now()
        outcome = f"The rollout is undone, and {deployment.name} serves what it did before."
        try:
            async with asyncio.timeout(deployment.spec.timeout):
                await waiting.wait_until_settled(state, deployment)
                await waiting.wait_for_gateways(state, deployment)
        except (SnapserveError, TimeoutError):
            outcome = f"{deployment.name} is going back to what it served. See `snapserve ps`."
        if isinstance(error, SnapserveError):
            raise error_for(error.exit_code, f"{error}\n{outcome}") from None
        raise


async def _scale(state: ControllerState, deployment: Deployment, replicas: int | None) -> None:
    try:
        await waiting.set_replicas(state, deployment, replicas)
    except BaseException:
        await waiting.wait_until_undone(state, deployment)
        raise


async def scale(state: ControllerState, request: Scale, on_event: OnEvent) -> Deployment:
    deployment = find(state, request.name)
    async with waiting.changing(state, deployment, request.timeout, on_event):
        await _scale(state, deployment, request.replicas)
    return deployment


async def rollback(state: ControllerState, request: Rollback, on_event: OnEvent) -> Deployment:
    deployment = find(state, request.name)
    async with waiting.changing(state, deployment, request.timeout, on_event):
        if deployment.rollout:
            await waiting.wait_until_settled(state, deployment)
        if deployment.previous is None:
            raise InputError(f"{deployment.name} has no previous revision, because nothing was rolled out to it.")
        conflicts.check_names(state.desired, deployment.previous)
        spec = msgspec.structs.replace(deployment.previous, key=secrets.token_hex(12))
        await _roll_out(state, deployment, spec, None, deployment.policy)
    return deployment


async def stop(state: ControllerState, request: Stop) -> list[str]:
    desired = state.desired
    known = {each.name: each for each in (*desired.deployments.values(), *desired.down.values())}
    if request.name:
        names = [name for name, each in known.items() if not each.builds_only]
        chosen = [check_ours(known[naming.deployment_named(names, request.name)])]
    else:
        chosen = [each for each in known.values() if not each.serve]
    for deployment in chosen:
        desired.down.pop(deployment.name, None)
    await remove(state, chosen, request.grace_period)
    return [deployment.name for deployment in chosen if not deployment.builds_only]


async def remove(
    state: ControllerState, deployments: list[Deployment], grace_period: float | None = None, reason: str | None = None
) -> None:
    """Returns when their replicas have ended, and the gateways too if no deployment is left."""
    for deployment in deployments:
        stops.begin(state, deployment, grace_period, reason)
    state.changed.notify()
    await state.changed.wait_until(lambda: all(each.deployment not in deployments for each in state.desired.stopping))
    routes.publish(state)
    for node in state.nodes:
        if node.is_up:
            with contextlib.suppress(SnapserveError):
                await node.sync()
