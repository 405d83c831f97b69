"""Real cgroups. `test_soft_roce.py` runs this, as root, in a machine of its own."""

import os
import subprocess
from pathlib import Path

from snapserve.memory import limits
from snapserve.units import MIB


def test_the_limit_of_a_group_above_counts_less_what_cannot_be_taken_back():
    top = Path("/sys/fs/cgroup")
    subprocess.run(["mount", "-t", "cgroup2", "none", top], check=True)
    (top / "cgroup.subtree_control").write_text("+memory")
    (own := top / "pod" / "container").mkdir(parents=True)
    (own.parent / "memory.max").write_text(str(300 * MIB))
    assert limits.memory_limit() is None
    (own / "cgroup.procs").write_text(str(os.getpid()))
    try:
        assert limits.memory_limit()[1:] == (300 * MIB, own.parent / "memory.max")
        with open(os.memfd_create("arena"), "wb") as arena:
            arena.write(private := b"x" * (50 * MIB))
            assert 180 * MIB < limits.available_memory() < 305 * MIB - 2 * len(private)
    finally:
        (top / "cgroup.procs").write_text(str(os.getpid()))
