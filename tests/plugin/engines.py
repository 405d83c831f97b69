"""Real `LLM(...)` engines, each in a process of its own, forked from one that has imported vLLM."""

import ctypes
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.command import write_release
from tests.conftest import HAS_GPU

PROMPTS = [[5, 80, 131, 17, 402, 9, 33], list(range(100, 140))]
SETTINGS = {"max_model_len": 256, "max_num_seqs": 4, "kv_cache_memory_bytes": 1 << 26}
if HAS_GPU:
    SETTINGS |= {"gpu_memory_utilization": 0.03, "attention_backend": "TRITON_ATTN"}
    SETTINGS |= {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
else:
    SETTINGS |= {"gpu_memory_utilization": 0.1, "dtype": "float32", "enforce_eager": True, "block_size": 32}

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["tests.plugin.preload"])


@dataclass
class Run:
    output: object
    log: str

    @property
    def said(self):
        return "\n".join(line.partition("snapserve: ")[2] for line in self.log.splitlines() if "snapserve: " in line)

    @property
    def restored(self):
        return self.said.count("Restored and verified")


def generate(llm, prompts=PROMPTS, **options):
    """Greedy tokens, and the top logprobs at each step."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=12, logprobs=3, ignore_eos=True)
    # One at a time, because on a GPU the output depends on the batch.
    results = [
        llm.generate({"prompt_token_ids": p}, sampling, use_tqdm=False, **options)[0].outputs[0] for p in prompts
    ]
    return [
        {"tokens": list(r.token_ids), "logprobs": [{t: v.logprob for t, v in step.items()} for step in r.logprobs]}
        for r in results
    ]


def mount_read_only(folder):
    """For this process alone."""
    assert ctypes.CDLL(None).unshare(0x20000) == 0
    for words in (["--make-rprivate", "/"], ["--bind", "-o", "ro", folder, folder]):
        subprocess.run(["mount", *words], check=True)


def pretend_release(folder, version):
    sys.path.insert(0, str(write_release(folder, version)))


def with_a_second_loader(llm):
    """As a GPU worker makes one."""
    from vllm.model_executor.model_loader import get_model_loader

    get_model_loader(llm.llm_engine.vllm_config.load_config)
    return generate(llm)


def fork_ranks():
    """On a CPU vLLM spawns them, and each would import it again."""
    from vllm.distributed.device_communicators import shm_broadcast
    from vllm.v1.executor import multiproc_executor

    multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")
    # Three processes that spin as they wait would take both cores from the other tests.
    shm_broadcast.sched_yield = lambda: time.sleep(0.001)


def _child(folder, environment, settings, use, first):
    first()
    os.environ.update(environment)
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    from vllm import LLM

    from snapserve_vllm import upstream

    upstream.inspect_models_in_a_fork()
    llm = LLM(**settings)
    (folder / "output").write_text(json.dumps(use(llm)))
    if environment["VLLM_ENABLE_V1_MULTIPROCESSING"] == "0":
        from snapserve_vllm import saving

        saving.wait()
    llm.llm_engine.engine_core.shutdown()


def run(model, load_format="snapserve", use=generate, environment=None, fails=False, first=int, **settings):
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "SNAPSERVE_HOME": os.environ["SNAPSERVE_HOME"]}
    settings = {"model": str(model), "load_format": load_format} | SETTINGS | settings
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        process = _forks.Process(target=_child, args=(folder, variables | (environment or {}), settings, use, first))
        process.start()
        try:
            process.join()
        finally:
            process.kill()
        log, output = (folder / "log").read_text(errors="replace"), folder / "output"
        assert output.exists() != fails, log[-6000:]
        return Run(None if fails else json.loads(output.read_text()), log)


def miss_then_hit(model, restores=1, **settings):
    """Both must give exactly the default loader's tokens and logprobs. Returns those."""
    expected = run(model, "auto", **settings).output
    miss = run(model, **settings)
    assert miss.restored == 0 and miss.said.count("Wrote rank") == restores, miss.said
    hit = run(model, **settings)
    assert hit.restored == restores and "Loading from" not in hit.said, hit.said
    assert miss.output == expected
    assert hit.output == expected
    return expected
