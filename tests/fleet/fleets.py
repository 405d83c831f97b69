"""What the tests with real replicas have in common."""

import contextlib
import functools
import json
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.checkpoints import write_llama
from tests.command import Command, status, wait_until
from tests.conftest import HAS_GPU
from tests.plugin import engines

OPTIONS = ["--port", 0, *["--share-gpu"] * HAS_GPU]
VLLM = ["--max-model-len", "4096", "--max-num-seqs", "4"]
FORKED = {"SNAPSERVE_PROCESS_IMAGES": "0"}
"""For a test that starts an engine too seldom to gain from building a process image."""
ONE_WORKER_IN_THE_CORE = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
"""On a CPU, plain vLLM otherwise imports itself once more, in a process for its one worker."""
CPU = [] if HAS_GPU else ["--dtype", "float32", "--enforce-eager", "--block-size", "32", "--kv-cache-memory-bytes=64M"]
"""For plain vLLM, what `warm` would choose."""
if HAS_GPU:
    VLLM += ["--attention-backend", "TRITON_ATTN", "-cc", '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}']
    VLLM += ["--kv-cache-memory-bytes", "64M", "--gpu-memory-utilization", "0.03"]


def default_answer(model, home, prompt, ranks=1):
    """Plain vLLM's tokens and logprobs."""
    settings = {"tensor_parallel_size": ranks, "first": engines.fork_ranks} if ranks > 1 else {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SNAPSERVE_HOME", str(home))
        return engines.run(model, "auto", functools.partial(engines.generate, prompts=[prompt]), **settings).output[0]


def default_tokens(model, home, prompt=engines.PROMPTS[0]):
    return default_answer(model, home, prompt)["tokens"]


def build_tiny_store(folder):
    """A model, the default loader's tokens, and a store in which `snapshot --engine` has built the model's images."""
    model, snapserve, expected = folder / "tiny", Command(folder / "store"), folder / "expected.json"
    if not expected.exists():
        write_llama(model)
        with snapserve.start("snapshot", model, "--json", "--engine", "--", *VLLM) as building:
            tokens = default_tokens(model, folder)
            out, err = building.communicate()
        assert building.returncode == 0, err
        assert [len(json.loads(out)[kind]) for kind in ("engine_images", "process_images")] == [1, 1], err
        wait_until(lambda: not snapserve.processes(), 30)
        expected.write_text(json.dumps(tokens))
    return SimpleNamespace(model=model, expected=json.loads(expected.read_text()), store=snapserve.home)


def copy_store(store, home):
    return shutil.copytree(store, home, ignore=shutil.ignore_patterns("*.log"))


@contextlib.contextmanager
def command_with_copy_of(store, home):
    snapserve = Command(copy_store(store, home))
    try:
        yield snapserve
    finally:
        snapserve("stop")
        shutil.rmtree(snapserve.home / "packs")


@contextlib.contextmanager
def plain_vllm(snapserve, words):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *words, "--host=127.0.0.1", f"--port={port}"]
    is_reference = not any(str(word).startswith("--load-format") for word in words)
    environment = snapserve.environment | (ONE_WORKER_IN_THE_CORE if is_reference else {})
    with subprocess.Popen(command, env=environment, cwd=snapserve.folder) as server:

        def is_up():
            assert server.poll() is None
            with contextlib.suppress(OSError):
                return status(f"http://127.0.0.1:{port}", "/health") == 200

        try:
            yield lambda: wait_until(is_up) and f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()
