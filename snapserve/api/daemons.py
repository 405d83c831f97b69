"""A store's two long-running processes, the node agent and the gateway: starting one, and finding its version."""

import contextlib
import fcntl
import functools
import hashlib
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from snapserve import settings
from snapserve.memory.limits import allow_more_open_files
from snapserve.rpc import channel

MODULES = {channel.AGENT: "snapserve.controller.daemon", channel.GATEWAY: "snapserve.gateway.daemon"}
HANDOVER = "handover"
"""The socket on which a gateway gives its listening sockets away. Every release must speak this in the same way:
the gateway sends one byte with the descriptors, and the receiver answers with one byte."""
_hashing = threading.Lock()


def own_version() -> str:
    """A hash of the source, because installs from different commits have the same version number."""
    with _hashing:  # `warm` asks from two threads at once.
        return _hash_source()


@functools.cache
def _hash_source() -> str:
    digest = hashlib.sha256()
    root = Path(__file__).parents[2]
    # The plugin lies beside this package once installed, and under `integrations` in a checkout.
    for folder in ("snapserve", "snapserve_vllm", "integrations/snapserve_vllm"):
        for path in sorted((root / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _lock_file(home: Path, role: str) -> Path:
    return settings.run_folder(home) / f"{role}.lock"


def running_version(home: Path, role: str) -> str:
    """Of the process that listens on that role's socket. Empty for a release that wrote none."""
    with contextlib.suppress(FileNotFoundError):
        return _lock_file(home, role).read_text()
    return ""


def start(home: Path, role: str, detaches: bool = True, descriptors: Sequence[int] = ()) -> subprocess.Popen[bytes]:
    channel.make_run_folder(home)
    # Each deployment names the GPUs that it may use, so the agent must see them all.
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment["OPENBLAS_NUM_THREADS"] = "1"  # Otherwise importing numpy keeps every core busy for a moment.
    with channel.log_file(home, role).open("ab") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", MODULES[role], str(home), *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            pass_fds=descriptors,
            start_new_session=detaches,
        )


@contextlib.contextmanager
def running_as(home: Path, role: str) -> Iterator[None]:
    """Set this process up as the store's only one of that role. It exits with 0 if there is another."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    os.chdir("/")
    os.environ["SNAPSERVE_HOME"] = str(home)
    allow_more_open_files()
    channel.make_run_folder(home)
    with _lock_file(home, role).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit(0)
        lock.truncate(0)
        print(own_version(), end="", file=lock, flush=True)
        yield
