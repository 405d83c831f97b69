"""What the kernel allows this process: memory, by its cgroups, and open files."""

import contextlib
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_ROOT = Path("/")
_NO_LIMIT = 1 << 60
_MOST_FILES = 1 << 16
# A group's limits, and what it uses that the kernel cannot take back.
_V2 = ("memory.max", "memory.high"), ("anon", "shmem")
_V1 = ("memory.limit_in_bytes",), ("total_rss", "total_shmem")


class MemoryLimit(NamedTuple):
    left: int
    limit: int
    file: Path


def memory_limit() -> MemoryLimit | None:
    """That with the least left, of this process's cgroup and those above it."""
    found = []
    for folder, (names, uses) in _groups():
        for name in names:
            with contextlib.suppress(OSError, ValueError):
                if (limit := int((folder / name).read_text())) < _NO_LIMIT:
                    usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    used = sum(int(usage.get(use, 0)) for use in uses)
                    found.append(MemoryLimit(max(limit - used, 0), limit, folder / name))
    return min(found, default=None)


def available_memory() -> int:
    """What this process can still take, by the host's and by its container's count."""
    import psutil  # Every command imports this file, and few need that.

    group = memory_limit()
    return min(psutil.virtual_memory().available, group.left if group else _NO_LIMIT)


def _groups() -> Iterator[tuple[Path, tuple[tuple[str, ...], tuple[str, ...]]]]:
    """Without a cgroup namespace, a container has its own group mounted at the top, and none of the folders below."""
    with contextlib.suppress(OSError):
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                top = _ROOT / "sys/fs/cgroup" / ("memory" if controllers else "")
                for group in (Path(path), *Path(path).parents):
                    yield top / group.relative_to("/"), _V1 if controllers else _V2


def open_files() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def allow_more_open_files() -> None:
    """Raise the soft limit, which is often 1,024, as far as the hard one allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_FILES)), hard))
