"""A process's memory areas, as the kernel lists them."""

import os
from pathlib import Path
from typing import NamedTuple

_DELETED = " (deleted)"


class Area(NamedTuple):
    start: int
    end: int
    rights: str
    offset: int
    inode: int
    path: str

    @property
    def is_shared(self) -> bool:
        """And writable."""
        return self.rights == "rw-s"


def read(pid: int) -> list[Area]:
    """Empty if the process has gone."""
    try:
        lines = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
    except OSError:
        return []
    areas = []
    for span, rights, offset, _, inode, *path in (os.fsdecode(line).split(None, 5) for line in lines):
        start, end = span.split("-")
        areas.append(Area(int(start, 16), int(end, 16), rights, int(offset, 16), int(inode), "".join(path)))
    return areas


def is_segment(path: str) -> bool:
    """Is this POSIX shared memory, or a semaphore?"""
    return os.path.dirname(path) == "/dev/shm"


def is_deleted_segment(path: str) -> bool:
    return is_segment(path) and path.endswith(_DELETED)
