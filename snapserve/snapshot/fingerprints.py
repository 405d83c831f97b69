"""Telling whether files have changed, without reading all of them."""

import contextlib
import fcntl
import os
import signal
import time
from pathlib import Path

import psutil
from blake3 import blake3

_SAMPLES, _SAMPLE_SIZE = 16, 512
_FINE_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.02, 2.0
_NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "cifs", "smb3")


def take(paths: list[Path]) -> str:
    """A hash that differs once any of the files has been written, replaced or moved.

    ctime is the one time that no program can set back. The samples cover file systems that make theirs up.
    """
    digest = blake3()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            stat = os.fstat(file.fileno())
            digest.update(repr((str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
            for sample in range(_SAMPLES):
                digest.update(os.pread(file.fileno(), _SAMPLE_SIZE, stat.st_size * sample // _SAMPLES))
    return digest.hexdigest()


def wait_for_next_tick(paths: list[Path]) -> None:
    """Wait until a write would change the files' times. One in the same clock tick as the last would not."""
    waits = [0.0]
    for path in paths:
        ctime = path.stat().st_ctime_ns
        tick = _FINE_TICK_SECONDS if ctime % 10**9 else _COARSE_TICK_SECONDS
        age = max(time.time() - ctime / 1e9, 0)
        waits.append(tick - age)
    time.sleep(max(waits))


def is_open_for_writing(path: Path) -> bool:
    """Is a process known to hold the file open or mapped for writing? It could change bytes and leave the times."""
    with path.open("rb", buffering=0) as file:
        try:
            # A writer that arrives during the lease causes a signal. The default one would end this process.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            # The kernel grants a read lease only on a file that has no writer.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            if isinstance(error, BlockingIOError) and not _is_on_network(path):
                return True
            # Another user's file, or a file system without leases. After a flush, a write to a map sets the times.
            with contextlib.suppress(OSError):
                os.fdatasync(file)
        else:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


def _is_on_network(path: Path) -> bool:
    """NFS and SMB also refuse a lease on a file that has no writer."""
    target = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if target.is_relative_to(mount.mountpoint)]
    mounts.sort(key=lambda mount: len(Path(mount.mountpoint).parts))
    return bool(mounts) and mounts[-1].fstype in _NETWORK_FILE_SYSTEMS
