"""The vLLM plugin behind `--load-format snapserve`. vLLM finds it through an entry point; nothing in it is public."""

import sys

_registered = False


def register() -> None:
    """vLLM calls this in each of its processes, and may call it twice."""
    global _registered
    if not _registered:
        from snapserve_vllm import command_line, loader, upstream

        upstream.register(loader.SnapserveLoader, "snapserve_vllm.worker", "SleepBackend")
        command_line.redirect(sys.argv)
        _registered = True
