"""The rights with which this process can make a sandbox and run CRIU in it."""

import functools
import os
from pathlib import Path

ROOT, CAPABILITIES, USER_NAMESPACE = "root", "capabilities", "user namespace"
_SYS_PTRACE, _SYS_ADMIN, _SYS_TIME = 19, 21, 25
_EVERY_USER = ["0", "0", "4294967295"]


@functools.cache
def capabilities() -> str:
    """This process's, as a hexadecimal mask."""
    line = next(line for line in Path("/proc/self/status").read_bytes().splitlines() if line.startswith(b"CapEff:"))
    return line.split()[1].decode()


def _has(capability: int) -> bool:
    return bool(int(capabilities(), 16) >> capability & 1)


@functools.cache
def current() -> str:
    """Root inside a user namespace counts as having capabilities."""
    if not (_has(_SYS_ADMIN) and _has(_SYS_PTRACE)):
        return USER_NAMESPACE
    users = Path("/proc/self/uid_map")
    is_real = not users.exists() or users.read_text().split() == _EVERY_USER
    return ROOT if os.geteuid() == 0 and is_real else CAPABILITIES


def can_set_clocks() -> bool:
    """Can a sandbox have a time namespace?"""
    return os.path.exists("/proc/self/timens_offsets") and (current() == USER_NAMESPACE or _has(_SYS_TIME))


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
