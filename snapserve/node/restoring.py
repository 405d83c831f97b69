"""Starting a replica from a process image, which is built first if need be. After any failure it is forked instead."""

import asyncio
import logging
import os
import secrets
import time

import aiohttp

from snapserve import metrics
from snapserve.engine import gpus, process_key, variables
from snapserve.engine.arguments import Arguments
from snapserve.engine.engine import Engine
from snapserve.engine.hook_messages import Resume
from snapserve.engine.placement import Placement
from snapserve.engine.process_cache import DumpedEngine, OpenProcessImage, StaleImage
from snapserve.engine.revision import Revision
from snapserve.engine.sandboxed_process import SandboxedProcess
from snapserve.errors import DamagedError, SnapserveError, explained
from snapserve.memory import numa
from snapserve.node import standby, templates
from snapserve.node.replica import Replica
from snapserve.processes import criu
from snapserve.processes.criu import Criu, Unsupported
from snapserve.snapshot import process_images

logger = logging.getLogger("snapserve")

_RESTORE_SECONDS = 120
_FAILURES = (SnapserveError, OSError, aiohttp.ClientError)


def find_criu(revision: Revision) -> Criu:
    """Find the CRIU program. Raises Unsupported if there is none, or if this revision can have no process image."""
    if reason := process_key.unsupported_reason(revision):
        raise Unsupported(reason)
    return criu.find(revision.config.spec.environment.get("PATH", ""))


def is_possible(revision: Revision) -> bool:
    """True if the revision can start from a process image, as far as is known without trying."""
    try:
        find_criu(revision)
    except Unsupported:
        return False
    return revision.has_started and not process_key.is_switched_off(revision.config.spec.environment)


async def start(replica: Replica) -> bool:
    """Restore the replica's engine, and run its canary. If this returns False, the replica has no engine."""
    revision = replica.revision
    if not revision.has_started or process_key.is_switched_off(revision.config.spec.environment):
        return False
    outlines = revision.outlines
    try:
        if await _start_with_current_layout(replica):
            return True
        # A template that cannot use the engine image writes a new one. Its layout is part of a process image's key.
        if revision.has_started and revision.outlines != outlines:
            replica.workers.forget_reports()
            await replica.hold_weights()
            return await _start_with_current_layout(replica)
    except Unsupported as error:
        revision.report_once(f"{revision.config.spec.name} starts without a process image, because {error}.")
    return False


async def _start_with_current_layout(replica: Replica) -> bool:
    revision = replica.revision
    outlines = revision.outlines
    program = find_criu(revision)
    key = process_key.key(revision, replica.placement, program)
    name = process_images.name_for(key)
    revision.process_images.add(name)
    is_new = False
    while not is_new and revision.has_started:
        async with replica.host.processes.locks[name]:
            if revision.outlines != outlines:
                break
            ready = await _open(replica, name, key, program)
            is_new = ready is None
            if is_new:
                ready = await _build(replica, name, key, program)
        if ready and await _try_restoring(replica, name, ready):
            return True
    return False


async def _open(replica: Replica, name: str, key: dict[str, str], program: Criu) -> OpenProcessImage | None:
    """Open the process image. Returns None if it has to be built, and reports the cause if one is known."""
    revision = replica.revision
    cache = replica.host.processes
    environment = revision.config.environment(replica.id, replica.placement, revision.most_replicas)
    replica.enter("read")
    try:
        if ready := await asyncio.to_thread(cache.open, name, environment, program):
            return ready
        cause = await asyncio.to_thread(process_images.explain_miss, revision.source.store, key)
    except StaleImage as error:
        cause = str(error)
    except (SnapserveError, OSError) as error:
        cause = error.cause if isinstance(error, DamagedError) else explained(error)
    cache.drop(name)
    if replica.options.only_builds:
        cache.forget_refusal(name)
    cache.check_not_refused(name)
    await cache.check_host(program)
    if cause:
        revision.report(f"{replica.id}: a new process image is built: {cause.rstrip('.')}.")
    return None


async def _build(replica: Replica, name: str, key: dict[str, str], program: Criu) -> OpenProcessImage | None:
    revision = replica.revision
    cache = replica.host.processes
    try:
        with replica.building_image("process image"):
            try:
                await templates.build(replica, key, program)
            finally:
                await replica.end_engine()
        replica.enter("read")
        environment = revision.config.environment(replica.id, replica.placement, revision.most_replicas)
        return await asyncio.to_thread(cache.open, name, environment, program)
    except Unsupported as error:
        cache.refuse(name, str(error))
        raise
    except TimeoutError:
        raise
    except _FAILURES as error:
        cause = explained(error).rstrip(".")
        cache.count_failure(name, cause)
        revision.report(f"{replica.id}: no process image was made: {cause}.")
        return None


async def _try_restoring(replica: Replica, name: str, ready: OpenProcessImage) -> bool:
    revision = replica.revision
    cache = replica.host.processes
    try:
        weights_error = await _restore(replica, ready)
    except _FAILURES as error:
        metrics.FAILURES.add(1, "restore")
        cause = explained(error).rstrip(".") or f"it took over {_RESTORE_SECONDS} s"
        revision.report(f"{replica.id}: its process image failed, and is removed: {cause}.")
        await replica.end_engine(at_once=True)
        await cache.discard(name, ready, f"its process image failed: {cause}")
        return False
    if weights_error:
        revision.require_check()  # A forked engine repairs the engine image, or says what is wrong.
        await replica.end_engine(at_once=True)
        return False
    cache.count_success(name)
    return True


async def _restore(replica: Replica, ready: OpenProcessImage) -> Exception | None:
    """Returns why the arenas could not be filled, if they could not."""
    revision = replica.revision
    dumped = ready.engine
    replica.enter("processes")
    engine = Engine(replica.id, revision)
    replica.engine = engine
    engine.first_name = dumped.served_name
    engine.clients = None
    environment = engine.environment(revision, replica.placement)
    views = templates.mounts(revision, dumped.source)
    given = variables.given(environment)

    def launch() -> SandboxedProcess:
        # CRIU saves no affinity and no memory policy, so the restored threads inherit those of this thread.
        with numa.bound_to(numa_node_for(revision.config.arguments, replica.placement)):
            return SandboxedProcess(ready.restorer.start(views, engine.log, given), engine.log)

    async with asyncio.timeout(_RESTORE_SECONDS):
        await engine.launch(launch)
        process = engine.process
        assert isinstance(process, SandboxedProcess)
        await asyncio.to_thread(ready.restorer.wait, process.sandbox)
        process.find_processes()
        if not {*dumped.hooks, *dumped.contexts} <= process.host_ids.keys():
            raise SnapserveError("one of its processes has ended")
        moved = {report.gpu: replica.placement.gpus[0] for report in dumped.workers if replica.placement and report.gpu}
        replica.workers.adopt(dumped.workers, process.host_ids, moved)
        if dumped.contexts:
            replica.enter("context")
            await _restore_contexts([process.host_ids[pid] for pid in dumped.contexts], moved)
        resume = _resume_command(revision, dumped, environment | {"TMPDIR": str(process.scratch)})
        await asyncio.to_thread(process.send_to_hooks, dumped.hooks, resume)
    _log_identity(engine, replica.id, ready.image)
    return await standby.take_weights(replica, revision)


def numa_node_for(arguments: Arguments, placement: Placement | None) -> int | None:
    """The node to bind a restored engine to.

    As in vLLM, there is none with `--no-numa-bind`, or where the operator has already limited the CPUs.
    """
    if placement is None or arguments.has("numa-bind"):
        return None
    is_limited = not all(cpus <= os.sched_getaffinity(0) for cpus in numa.nodes().values())
    return None if is_limited else gpus.numa_node(placement.gpus[0])


async def _restore_contexts(pids: list[int], moved: dict[str, str]) -> None:
    from snapserve.memory import contexts

    await asyncio.gather(*(asyncio.to_thread(contexts.restore, pid, moved) for pid in pids))


def _resume_command(revision: Revision, dumped: DumpedEngine, environment: dict[str, str]) -> Resume:
    return Resume(
        changed={name: value for name, value in environment.items() if dumped.given.get(name, value) != value},
        unset=sorted(dumped.given.keys() - environment.keys() - {"VLLM_RPC_BASE_PATH"}),
        defaults=environment,
        folder=revision.config.folder,
        # All ranks get the same one, because each of them samples.
        seed=None if revision.config.arguments.has("seed") else secrets.randbits(32),
    )


def _log_identity(engine: Engine, replica: str, image: str) -> None:
    """Write a first line to the log, because a restored engine prints nothing as it starts."""
    with engine.log.open("a") as log:
        print(
            time.strftime("%m-%d %H:%M:%S"), f"snapserve: Restored {replica} from process image {image[:12]}.", file=log
        )
