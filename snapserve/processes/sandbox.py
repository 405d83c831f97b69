"""A tree of processes in PID and mount namespaces of its own, so that copies of it can have the same ids and paths.

It shares the host's network, and sees all of the host's files.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from snapserve.errors import SnapserveError
from snapserve.processes import privileges

ROOT = Path("/proc/fs/snapserve")
"""Exists only inside. It lies in the sandbox's own /proc, so no folder has to be made on the host."""
SCRATCH = ROOT / "run"
_LONGEST_FOLDER = 64  # vLLM adds a 37-byte name, and a socket's path has 107 bytes.


def make_scratch() -> Path:
    """A private folder whose path is short enough for sockets."""
    short = len(tempfile.gettempdir()) < _LONGEST_FOLDER - 20
    return Path(tempfile.mkdtemp(prefix="snapserve-", dir=None if short else "/tmp"))


class Sandbox:
    """All of its processes end, and its scratch folder goes, when it is closed or its owner dies."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        scratch: Path,
        mounts: Mapping[str, str],
        log: Path,
        *,
        folder: str = "/",
        restores: int | None = None,
        descriptors: Sequence[int] = (),
        clocks: Mapping[str, int] | None = None,
    ) -> None:
        """`mounts` gives a folder of the host for each path under ROOT.

        With `restores`, the command brings back the main process under that id, and exits.
        """
        self.scratch = scratch
        self.status: int | None = None
        """The main process's exit code, or minus its signal."""
        self.main = 0
        """The main process's id inside."""
        self._failure: str | None = None
        self._is_gone = False
        self._received, self._receiving = b"", threading.Lock()
        plan = {
            "command": list(command),
            "root": str(ROOT),
            "folder": folder,
            "log": str(log),
            "scratch": str(scratch),
            "mounts": {str(SCRATCH): str(scratch), **mounts},
            "user_namespace": privileges.current() == privileges.USER_NAMESPACE,
            "restores": restores,
            "descriptors": list(descriptors),
            "clocks": clocks if privileges.can_set_clocks() else None,
        }
        self._socket, theirs = socket.socketpair()
        with theirs, log.open("ab") as output:
            self._launcher = subprocess.Popen(
                [sys.executable, "-I", "-S", str(Path(__file__).with_name("init.py")), json.dumps(plan)],
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                env=environment,
                pass_fds=descriptors,
                start_new_session=True,
            )

    def wait_for_start(self) -> bool:
        """Blocks. False if the command failed."""
        while not self.main and self.status is None:
            self._receive(0)
        if self._failure:
            raise SnapserveError(self._failure)
        return bool(self.main)

    def poll(self) -> int | None:
        with contextlib.suppress(BlockingIOError):
            while not self._is_gone:
                self._receive(socket.MSG_DONTWAIT)
        return self.status

    @property
    def is_gone(self) -> bool:
        """True once no process is left in it."""
        self.poll()
        return self._is_gone

    def run_last(self, command: Sequence[str]) -> int:
        """Blocks. Run a command inside, and then end the sandbox. Returns the command's exit code."""
        with contextlib.suppress(ConnectionError):
            self._socket.sendall(json.dumps(list(command)).encode() + b"\n")
        while not self._is_gone:
            self._receive(0)
        assert self.status is not None
        return self.status

    @property
    def process_1(self) -> int | None:
        """Its id on the host."""
        return next(iter(_children(self._launcher.pid)), None)

    def host_ids(self) -> dict[int, int]:
        """For each process but the first, its id on the host by its id inside."""
        found, first = {}, self.process_1
        waiting = _children(first) if first else []
        while waiting:
            pid = waiting.pop()
            with contextlib.suppress(OSError):
                lines = Path(f"/proc/{pid}/status").read_bytes().splitlines()
                found[int(next(line for line in lines if line.startswith(b"NSpid:")).split()[-1])] = pid
            waiting += _children(pid)
        return found

    def kill(self) -> None:
        """The launcher stays, to say when all is gone."""
        if first := self.process_1:
            with contextlib.suppress(ProcessLookupError):
                os.kill(first, signal.SIGKILL)

    def close(self, seconds: float = 60) -> None:
        """Blocks. It gives up waiting for a process that is stuck in a driver."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        self.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._launcher.wait(seconds)
        self.poll()
        self._is_gone = True
        self._socket.close()

    def _receive(self, flags: int) -> None:
        if not self._receiving.acquire(blocking=not flags):
            raise BlockingIOError
        try:
            if self._is_gone:
                return
            try:
                data = self._socket.recv(1 << 16, flags)
            except ConnectionError:
                data = b""
            *lines, self._received = (self._received + data).split(b"\n")
            for message in map(json.loads, lines) if data else [["gone"]]:
                self._note(*message)
        finally:
            self._receiving.release()

    def _note(self, event: str, value: Any = None) -> None:
        if event == "started":
            self.main = value
        elif event == "exited":
            self.status = value
        else:
            self._failure = self._failure or value
            self._is_gone = True
            self.status = -signal.SIGKILL if self.status is None else self.status


def _children(pid: int) -> list[int]:
    found: list[int] = []
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb") as children:
                found += map(int, children.read().split())
    return found
