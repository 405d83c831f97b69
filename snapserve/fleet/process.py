"""An engine's processes, and making sure that nothing of them outlives their replica or their agent."""

import asyncio
import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import psutil

from snapserve.fleet.messages import Fork
from snapserve.fleet.parents import Parent
from snapserve.memory.limits import memory_limit
from snapserve.units import format_size

_GRACE_SECONDS = 10
_NICEST = 19
_ERROR = re.compile(r"[Ee]rror: |(Value error|Assertion failed), | \[type=\w+, input_value=")
_LONGEST_FOLDER = 64  # vLLM adds a 37-byte name, and a socket's path has 107 bytes.
# Runs in the engine's process group, so that id is never reused under us. Its input ends when the agent dies.
_TETHER = 'trap "" TERM; read -r _; kill -TERM 0; sleep 5; rm -rf -- "$1"; kill -KILL 0'


class EngineProcess:
    def __init__(self, parent: Parent, request: Callable[[Path], Fork]) -> None:
        """Blocks. `request` is given the socket on which the engine must serve."""
        short = len(tempfile.gettempdir()) < _LONGEST_FOLDER - 20
        self._scratch = Path(tempfile.mkdtemp(prefix="snapserve-", dir=None if short else "/tmp"))
        self.socket = self._scratch / "http"
        self._segments: set[str] = set()
        self._older_segments = {str(path) for path in Path("/dev/shm").glob("*")}
        self._status: int | None = None
        try:
            fork = request(self.socket)
            # The engine's sockets and temporary files go with it.
            fork.environment |= {"TMPDIR": str(self._scratch), "VLLM_RPC_BASE_PATH": str(self._scratch)}
            self._log = Path(fork.log)
            self._log_start = self._log.stat().st_size
            self.pid = parent.fork(fork)
        except BaseException:
            self._scratch.rmdir()
            raise
        self._tether = subprocess.Popen(
            ["/bin/sh", "-c", _TETHER, "snapserve-tether", self._scratch], stdin=subprocess.PIPE, process_group=self.pid
        )

    def exit_reason(self) -> str | None:
        """None while it runs."""
        if self._status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        if (code := self._status) is None:
            return None
        if code == -signal.SIGKILL and (group := memory_limit()):
            return f"was killed by SIGKILL, perhaps at the memory limit of {format_size(group.limit)} in {group.file}"
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"

    def yield_cpu(self, yields: bool) -> None:
        """Let other engines go first, but only where this process may undo that."""
        usual = os.getpriority(os.PRIO_PROCESS, 0)
        with contextlib.suppress(OSError):
            if yields:
                for niceness in (usual + 1, usual):
                    os.setpriority(os.PRIO_PROCESS, self._tether.pid, niceness)
            os.setpriority(os.PRIO_PGRP, self.pid, _NICEST if yields else usual)

    def last_errors(self) -> str:
        """The end of this run's log, from its root cause if that can be told."""
        with self._log.open("rb") as log:
            size = self._log.stat().st_size  # It may have been rotated.
            log.seek(max(self._log_start if self._log_start <= size else 0, size - (1 << 18)))
            lines = [line for line in log.read().decode(errors="replace").splitlines() if line.strip()]
        # A validation error has its cause on a line of its own.
        errors = [line for line in lines if _ERROR.search(line) and "WARNING" not in line]
        return "\n".join(f"  {line}" for line in (errors[-6:] or lines[-10:]))

    def note_shared_memory(self) -> None:
        """Blocks. Remember the engine's named segments, which it cannot remove itself if it is killed."""
        for process in self._members():
            self._segments |= _mapped_segments(process.pid) - self._older_segments

    def behind_api_server(self) -> list[psutil.Process]:
        """Blocks. The engine's core, its workers, and whatever they have started."""
        return [process for process in self._members() if process.pid not in (self.pid, self._tether.pid)]

    async def stop(self) -> None:
        await asyncio.to_thread(self.note_shared_memory)
        if self.exit_reason() is None:
            os.kill(self.pid, signal.SIGTERM)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GRACE_SECONDS):
                while self.exit_reason() is None:
                    await asyncio.sleep(0.05)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        # GPU memory is free only once every process is gone. One stuck in the driver must not hang the agent.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(6 * _GRACE_SECONDS):
                while self.exit_reason() is None or self._tether.poll() is None or self._has_orphans():
                    await asyncio.sleep(0.02)
        if self._tether.stdin:
            self._tether.stdin.close()
        await asyncio.to_thread(self._remove_leftovers)

    def _remove_leftovers(self) -> None:
        if left := {segment for segment in self._segments if os.path.exists(segment)}:
            for segment in left.difference(*map(_mapped_segments, psutil.pids())):
                Path(segment).unlink(missing_ok=True)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _has_orphans(self) -> bool:
        """The engine's other processes fall to this one, which reaps them here."""
        try:
            while os.waitpid(-self.pid, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return False
        return True

    def _members(self) -> list[psutil.Process]:
        members = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getpgid(process.pid) == self.pid and process.status() != psutil.STATUS_ZOMBIE:
                    members.append(process)
        return members


def _mapped_segments(pid: int) -> set[str]:
    """Shared-memory segments that a process has mapped for writing. A model kept in /dev/shm is not one."""
    try:
        rows = [line.split(None, 5) for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines()]
    except OSError:
        return set()
    return {row[5] for row in rows if row[1] == "rw-s" and len(row) == 6 and os.path.dirname(row[5]) == "/dev/shm"}
