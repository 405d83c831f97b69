"""A vLLM plugin that stands in for a bug: a request with MARK among its `vllm_xargs` crashes the engine's core."""

import os
import shutil
from pathlib import Path
from typing import Any

MARK = "crash"


def install(folder: Path) -> None:
    """For the engines that this process starts from now on."""
    (record := folder / "crash_plugin-0.dist-info").mkdir(parents=True, exist_ok=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: crash_plugin\nVersion: 0\n")
    (record / "entry_points.txt").write_text("[vllm.general_plugins]\ncrash_plugin = crash_plugin:register\n")
    shutil.copy(__file__, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder.absolute()), os.environ.get("PYTHONPATH")]))


def register() -> None:
    from vllm.v1.core.sched.scheduler import Scheduler

    schedule = Scheduler.schedule

    def crash_or_schedule(scheduler: Any, *arguments: Any, **options: Any) -> Any:
        for request in scheduler.running:
            if MARK in (request.sampling_params.extra_args or {}) and request.num_output_tokens > 2:
                raise RuntimeError("a bug that one request sets off")
        return schedule(scheduler, *arguments, **options)

    Scheduler.schedule = crash_or_schedule
