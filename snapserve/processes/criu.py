"""Finding CRIU, and its command lines."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from snapserve.errors import SnapserveError
from snapserve.processes import privileges
from snapserve.processes.sandbox import ROOT

OLDEST = (4, 2)
_OPTIONS = (
    *("--no-default-config", "--manage-cgroups=ignore", "--network-lock=skip", "--file-locks", "--tcp-close", "-v1"),
    f"--libdir={ROOT}",  # It has no plugins. CRIU's CUDA plugin would checkpoint each context again.
)
_HARMLESS = ("rlimit: ", "net: Unexpected error")


class Unsupported(SnapserveError):
    """This host cannot dump or restore, or these processes cannot be dumped. Trying again would not help."""


@dataclass(frozen=True)
class Criu:
    path: str
    version: str

    def dump(self, pid: int, folder: Path, log: Path) -> list[str]:
        rights = [] if privileges.current() == privileges.ROOT else ["--unprivileged"]
        return [self.path, "dump", f"--tree={pid}", f"--images-dir={folder}", f"--log-file={log}", *_OPTIONS, *rights]

    def restore(self, folder: Path, log: Path, descriptors: Mapping[str, int]) -> list[str]:
        """`descriptors` stand in for the files of these paths."""
        return [
            *(self.path, "restore", "--restore-detached", *_OPTIONS),
            *(f"--images-dir={folder}", f"--work-dir={log.parent}", f"--log-file={log}"),
            # Also as root: only so does CRIU look for its cache of the kernel's features where it is told to.
            "--unprivileged",
            # The files' contents have been compared already.
            *("--file-validation=filesize", "--skip-file-rwx-check"),
            *(f"--inherit-fd=fd[{number}]:{path.lstrip('/')}" for path, number in descriptors.items()),
        ]


@functools.cache
def _version(path: str, changed: int) -> str:
    answer = subprocess.run([path, "--version"], capture_output=True, text=True, errors="replace", check=False)
    found = re.search(r"Version: (\d+(\.\d+)+)", answer.stdout)
    return found[1] if found else "0"


def find(search_path: str) -> Criu:
    """The one beside this Python comes first. Raises Unsupported."""
    folders = [os.path.dirname(sys.executable), search_path, "/usr/local/sbin", "/usr/sbin"]
    wanted = ".".join(map(str, OLDEST))
    if not (path := shutil.which("criu", path=os.pathsep.join(filter(None, folders)))):
        raise Unsupported(f"CRIU {wanted} or later is not installed")
    version = _version(path, os.stat(path).st_mtime_ns)
    if tuple(map(int, version.split("."))) < OLDEST:
        raise Unsupported(f"{path} is CRIU {version}, and {wanted} or later is needed")
    return Criu(path, version)


def first_error(log: Path, status: int) -> str:
    """The root cause comes first in CRIU's log, after what it reports while it probes the host."""
    with contextlib.suppress(OSError):
        for error in re.findall(r"Error \([^)]*\): (.*)", log.read_text(errors="replace")):
            if not error.startswith(_HARMLESS):
                return str(error).strip().rstrip(".")
    return f"it was killed by signal {-status}" if status < 0 else f"it exited with code {status}"
