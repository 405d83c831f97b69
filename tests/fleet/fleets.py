"""What the tests with real replicas have in common."""

import contextlib
import functools
import shutil

import pytest

from tests.command import Command
from tests.conftest import HAS_GPU
from tests.plugin import engines

OPTIONS = ["--port", 0, *["--share-gpu"] * HAS_GPU]
VLLM = ["--max-model-len", "4096", "--max-num-seqs", "4"]
if HAS_GPU:
    VLLM += ["--attention-backend", "TRITON_ATTN", "-cc", '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}']
    VLLM += ["--kv-cache-memory-bytes", "64M", "--gpu-memory-utilization", "0.03"]


def default_tokens(model, home, prompt=engines.PROMPTS[0]):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SNAPSERVE_HOME", str(home))
        return engines.run(model, "auto", functools.partial(engines.generate, prompts=[prompt])).output[0]["tokens"]


@contextlib.contextmanager
def command_with_copy_of(store, home):
    snapserve = Command(shutil.copytree(store, home))
    try:
        yield snapserve
    finally:
        snapserve("stop")
        shutil.rmtree(snapserve.home / "packs")
