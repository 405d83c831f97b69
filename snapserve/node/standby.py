"""Putting a replica to sleep as a standby, and waking it."""

import asyncio
import logging

import aiohttp
import msgspec

from snapserve import metrics
from snapserve.api.replicas import ReplicaState
from snapserve.engine.canary import Prober
from snapserve.engine.engine import Engine
from snapserve.engine.messages import CHECKPOINTED, KEPT, Sleep, Wake
from snapserve.engine.revision import Revision
from snapserve.errors import DamagedError, SnapserveError
from snapserve.node import admission
from snapserve.node.replica import Replica

logger = logging.getLogger("snapserve")


def fits(replica: Replica, revision: Revision) -> bool:
    """True if the replica's engine could serve the revision. One that is still starting fits only its own revision."""
    engine = replica.engine
    outlines = replica.workers.outlines
    spec = revision.config.spec
    if not replica.settled.is_set():
        return replica.revision is revision
    return (
        engine is not None
        and not revision.config.no_sleep_reason
        and engine.family == revision.config.family
        and outlines == revision.outlines
        and (replica.placement is None or set(replica.placement.gpus) <= set(spec.gpus))
    )


async def put_to_sleep(replica: Replica, depth: str) -> bool:
    """Make an idle replica a standby. False if the engine must be stopped instead."""
    async with replica.changing:
        if not replica.engine or not replica.workers.outlines or replica.revision.config.no_sleep_reason:
            return False
        try:
            await _free_memory(replica, replica.engine)
            if depth == CHECKPOINTED:
                await _checkpoint(replica)
        except SnapserveError as error:
            replica.revision.report(f"{replica.id} cannot stand by: {error}.")
            return False
        replica.become(ReplicaState.STANDBY)
        return True


async def _free_memory(replica: Replica, engine: Engine) -> None:
    await engine.send(Sleep())
    await replica.workers.drop(*replica.workers.held)
    replica.depth = KEPT
    replica.host.ledger.mark_standby(replica.id, KEPT)


async def vacate(replica: Replica) -> None:
    """Free what a standby holds of its GPUs, by ending it if there is no other way."""
    async with replica.changing:
        try:
            await _checkpoint(replica)
        except SnapserveError as error:
            logger.warning("Checkpointing %s failed: %s", replica.id, error)
    if replica.depth != CHECKPOINTED:
        replica.revision.report(f"{replica.id}: this standby is stopped, because its GPU is needed")
        await replica.stop()


async def _checkpoint(replica: Replica) -> None:
    """Move the CUDA context off the GPU. If that is not supported, report it and keep the context."""
    if replica.placement is None or replica.depth == CHECKPOINTED:
        return
    from snapserve.memory import contexts

    first, *others = replica.workers.targets
    try:
        if others:
            raise contexts.CheckpointUnsupported("its ranks share GPU memory, which the driver cannot checkpoint")
        await asyncio.to_thread(contexts.checkpoint, first.pid)
    except contexts.CheckpointUnsupported as error:
        replica.revision.report(f"{replica.id}: its CUDA context cannot leave the GPU: {error}")
    else:
        replica.depth = CHECKPOINTED
        replica.host.ledger.mark_standby(replica.id, CHECKPOINTED)


async def wake(replica: Replica, revision: Revision) -> None:
    """Wake a standby to serve the revision. The ledger must already have made room for it.

    If the weights cannot be loaded, it stands by again. After any other failure it is stopped.
    """
    async with replica.changing:
        replica.revision = revision
        replica.phases = {}
        try:
            weights_error = await _wake(replica, revision)
        except (SnapserveError, aiohttp.ClientError) as error:
            metrics.FAILURES.add(1, "wake")
            await replica.stop()
            kind = DamagedError if isinstance(error, DamagedError) else SnapserveError
            raise kind(
                f"Standby {replica.id} did not wake: {str(error).rstrip('.')}. It is being replaced; try again."
            ) from None
        replica.in_pool = bool(weights_error)
        replica.become(ReplicaState.STANDBY if weights_error else ReplicaState.SERVING)
    if weights_error:
        metrics.FAILURES.add(1, "wake")
    else:
        replica.count_phases("wake")
    if isinstance(weights_error, DamagedError):
        revision.require_check()
        raise DamagedError(f"Standby {replica.id} did not wake. {weights_error.cause} Try again, which repairs it.")
    if weights_error:
        raise SnapserveError(f"Standby {replica.id} did not wake, and still stands by. {weights_error}")


async def _wake(replica: Replica, revision: Revision) -> Exception | None:
    """Returns why the arenas could not be filled, if they could not."""
    # The agent fills the arenas while the engine takes back its context and its KV memory.
    await replica.hold_weights()
    if replica.depth == CHECKPOINTED:
        from snapserve.memory import contexts

        replica.enter("context")
        await asyncio.to_thread(contexts.restore, replica.workers.targets[0].pid)
    replica.depth = None
    weights_error = await take_weights(replica, revision)
    if weights_error:
        assert replica.engine is not None
        await _free_memory(replica, replica.engine)
    else:
        await replica.load_adapters()
    return weights_error


async def take_weights(replica: Replica, revision: Revision) -> Exception | None:
    """Wake a sleeping engine that has its context, and check it. Returns why the arenas could not be filled."""
    engine, workers = replica.engine, replica.workers
    canary = revision.canary
    if engine is None or engine.session is None or canary is None:
        raise SnapserveError("its process has ended")
    arenas = await replica.hold_weights()
    replica.enter("weights")
    await engine.send(Wake())
    try:
        await workers.filled()
    except (SnapserveError, OSError) as error:
        return error
    await engine.attach({role: key.image for (role, _), key in arenas.items()}, revision)
    for slot, key in arenas.items():
        workers.loaded[slot] = msgspec.structs.replace(workers.loaded[slot], restored=key.image)
    replica.enter("canary")
    if failure := await admission.canary_failure(canary, replica.id, Prober(engine.session, engine.address.secret)):
        # The engine may be at fault as well as the image. A new engine tells which.
        revision.require_check()
        raise DamagedError(f"it {failure}")
    return None
