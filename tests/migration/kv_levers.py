"""The levers of `levers.py`, and some on what a KV cache holds and sends. It is vLLM's `--worker-extension-cls`."""

import struct

from tests.migration import levers
from tests.migration.levers import before, folder, pulled

STALE = struct.pack("<f", 1234.5) * 4
"""Stands for the KV of other users' requests."""
_is_to_be_filled = []


def on_schedule(scheduler, *_):
    """The lever `stale` fills the whole cache before the next request. Pull it while none runs."""
    if pulled("stale") and scheduler.reset_prefix_cache() and scheduler.requests:
        _is_to_be_filled.append(True)
        (folder() / "stale").unlink()


def on_step(worker, *_):
    if _is_to_be_filled and _is_to_be_filled.pop():
        for cache in worker.model_runner.kv_caches:
            cache.data.fill_(struct.unpack("<4f", STALE)[0])


def __getattr__(name):
    if name != "Levers":
        raise AttributeError(name)
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.worker.gpu_worker import Worker

    from snapserve.migration.block_layout import StaleBytes
    from snapserve.migration.pages import KVPages
    from snapserve_vllm.rank_server import RankServer
    from snapserve_vllm.upstream_pause import Pause

    gather, handle, zero = KVPages.gather, RankServer._handle, StaleBytes.zero
    needs_step = Pause.needs_step

    def gather_and_keep(*arguments, **named):
        buffer = gather(*arguments, **named)
        if pulled("keep buffers"):
            with (folder() / "buffers").open("ab") as kept:
                kept.write(buffer.data)
        return buffer

    def zero_and_drop(stale, staged, groups, filled):
        zero(stale, staged, groups, filled)
        for row, group in zip(staged.view(len(groups), -1), groups, strict=True):
            if pulled(f"drop group {group}"):
                row.zero_()

    def handle_without_layout(rank, request, descriptors):
        found = handle(rank, request, descriptors)
        if pulled("unknown layout") and type(request).__name__ == "Examine":
            found.zeroes_unfilled = False
        if pulled("unknown layout") and type(request).__name__ == "Gather":
            assert not request.filled
        return found

    before(Scheduler, "schedule", on_schedule)
    before(Worker, "execute_model", on_step)
    KVPages.gather, RankServer._handle, StaleBytes.zero = gather_and_keep, handle_without_layout, zero_and_drop
    Pause.needs_step = lambda *arguments: not pulled("no step without drafts") and needs_step(*arguments)
    return globals().setdefault(name, levers.Levers)
