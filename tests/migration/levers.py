"""Levers in real engines and a real agent, pulled by putting a file into the store's `levers` folder.

As vLLM's `--worker-extension-cls` it hooks into an engine. Run as a module, it is a node agent whose gateway can be
stopped before each step of a migration.
"""

import asyncio
import os
import sys
import time
from pathlib import Path

from snapserve.errors import SnapserveError

_taken = []
CRASHING_LENGTH = 77
"""A request with this `max_tokens` crashes its engine in mid-answer."""


def folder():
    """Not a constant, because a restored engine may have been dumped under another store."""
    return Path(os.environ["SNAPSERVE_HOME"], "levers")


def pulled(lever):
    return (folder() / lever).exists() or (folder() / f"{lever} {os.environ['SNAPSERVE_REPLICA']}").exists()


def before(owner, name, hook):
    real = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **named: (hook(*arguments), real(*arguments, **named))[1])


def is_ending(request):
    """The tests' grammars end their answers after about 150 tokens."""
    length = min(request.max_tokens, 150) if request.use_structured_output else request.max_tokens
    return length > 100 and length - request.num_output_tokens < 60


def on_schedule(scheduler, *_):
    for request in scheduler.running:
        if request.max_tokens == CRASHING_LENGTH and request.num_output_tokens > 20:
            raise RuntimeError("a bug that one request sets off")
    while scheduler.running and pulled("deadlock"):
        time.sleep(0.5)
    while scheduler.running and pulled("long step"):
        pass
    if pulled("slow"):
        # Slower still near a long answer's end, so that on a busy machine it does not end before its test acts.
        time.sleep(0.3 if any(map(is_ending, scheduler.running)) else 0.04)
    if pulled("preempt"):
        while scheduler.running:
            scheduler._preempt_request(scheduler.running.pop(), time.monotonic())
        (folder() / "preempt").unlink()
    pool = scheduler.kv_cache_manager.block_pool
    if pulled("full"):
        _taken.extend(pool.get_new_blocks(pool.get_num_free_blocks()))
    elif pulled("nearly full"):
        _taken.extend(pool.get_new_blocks(max(pool.get_num_free_blocks() - pool.num_gpu_blocks // 25, 0)))
    elif _taken:
        pool.free_blocks(_taken)
        _taken.clear()


def on_step(worker, scheduled, *_):
    with (folder() / f"scheduled {os.environ['SNAPSERVE_REPLICA']}").open("a") as log:
        print(*scheduled.num_scheduled_tokens.values(), file=log)
    if pulled("change weights"):
        last_norms = ("model.norm.weight", "decoder.layer_norm.weight")
        next(p for name, p in worker.get_model().named_parameters() if name.endswith(last_norms)).data[::2] = -1


def on_command(blocks, command):
    has_prefix_cache = blocks._scheduler._config.cache_config.enable_prefix_caching
    blocks._scheduler._pool.enable_caching = has_prefix_cache and not pulled("no prefix cache")
    manager = blocks._scheduler.groups[0]._manager
    if pulled("unknown kind of cache") != (type(manager).__name__ == "Novel"):
        kind = type(manager)
        manager.__class__ = kind.__base__ if kind.__name__ == "Novel" else type("Novel", (kind,), {})
    if type(command).__name__ == "Reserve" and pulled("full"):
        on_schedule(blocks._scheduler._scheduler)


def on_scatter(pages, buffer, blocks):
    if pulled("drop a block"):
        os.pwrite(buffer.descriptor, bytes(pages.block_size), 0)
    if pulled("out of reach") and buffer.contents.arena:
        buffer.descriptor = sys.stdout.fileno()
    if pulled("check nothing"):
        pages._checksums = lambda *_: pages.__dict__.pop("_checksums") and buffer.contents.checksums


def __getattr__(name):
    if name != "Levers":
        raise AttributeError(name)
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.worker.gpu_worker import Worker

    from snapserve.migration.pages import KVPages
    from snapserve_vllm.blocks import Blocks

    before(Scheduler, "schedule", on_schedule)
    before(Worker, "execute_model", on_step)
    before(Blocks, "handle", on_command)
    before(KVPages, "scatter", on_scatter)
    return globals().setdefault(name, type(name, (), {}))


def gated(step, real):
    async def wait_then_do(migration):
        if (gate := folder() / f"before {step.name}").exists():
            (folder() / "waiting").touch()
            while gate.exists():
                await asyncio.sleep(0.01)
        result = await real(migration)
        if (folder() / f"lose the answer to {step.name}").exists():
            raise TimeoutError
        return result

    return wait_then_do


def on_start(replica):
    if (folder() / "no start").exists():
        raise SnapserveError(f"{replica.id} cannot start.")


def run_agent(home):
    from snapserve.api import daemons
    from snapserve.controller import daemon
    from snapserve.engine import hangs
    from snapserve.node import lifecycle

    if os.environ.get("IMPATIENT_AGENT"):
        hangs.IDLE_SECONDS, lifecycle._QUICK_RESTARTS, lifecycle._LONGEST_DELAY = 4, 1, 1
    before(lifecycle, "_start_engine", on_start)
    os.environ["LEVERS_IN_GATEWAY"] = "1"
    daemons.MODULES["gateway"] = "tests.migration.levers"
    daemon.main(home)


def run_gateway(home):
    from snapserve.gateway import daemon, migration_driver

    migration_driver.STEPS.update({step: gated(step, real) for step, real in migration_driver.STEPS.items()})
    daemon.main(home, [])


if __name__ == "__main__":
    (run_gateway if "LEVERS_IN_GATEWAY" in os.environ else run_agent)(Path(sys.argv[1]))
