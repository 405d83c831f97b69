"""Forked engine processes, where vLLM would start new ones under `numactl`."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.vllm

PROGRAM = """
import ctypes, multiprocessing, os, sys
from pathlib import Path

def report():
    policy = ctypes.c_int()
    ctypes.CDLL("libnuma.so.1").get_mempolicy(ctypes.byref(policy), None, 0, None, 0)
    print("vllm" in sys.modules, sorted(os.sched_getaffinity(0)), policy.value)

if __name__ == "__main__":
    from vllm.utils import numa_utils
    from snapserve_vllm import preforks

    preforks.prepare([len(sys.argv) - 1])
    for options in sys.argv[1:]:
        with (
            numa_utils._set_numa_wrapper_env(options, sys.executable),
            numa_utils._mp_set_executable(str(Path(numa_utils.__file__).with_name("numa_wrapper.sh")), ""),
        ):
            process = multiprocessing.get_context("spawn").Process(target=report)
            process.start()
        process.join()
"""
PREFERRED, BOUND = 1, 2


def test_a_fork_takes_the_place_of_the_wrapper_and_binds_itself(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    cpu = max(os.sched_getaffinity(0))
    bindings = [f"--physcpubind={cpu} --membind=0", f"--physcpubind={cpu} --preferred=0"]
    environment = os.environ | {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    said = subprocess.check_output([sys.executable, program, *bindings], text=True, env=environment)
    assert said.splitlines()[-2:] == [f"True [{cpu}] {BOUND}", f"True [{cpu}] {PREFERRED}"]


def test_an_option_that_a_fork_cannot_apply_is_left_to_numactl():
    from snapserve_vllm import numa

    assert numa.can_bind("--cpunodebind=0,1 --membind=0,1")
    assert not numa.can_bind("--cpunodebind=0 --interleave=0,1")
