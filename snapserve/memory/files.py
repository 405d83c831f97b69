"""Reading a large file into memory by the fastest route it allows."""

import contextlib
import errno
import functools
import logging
import os
import threading
from collections.abc import Sequence

from snapserve.memory.pages import HUGE_PAGE, PAGE, Mapping, is_on_tmpfs, view, write_zero_quickly


class DataFile:
    """Reads cached ranges through the page cache, and the rest with O_DIRECT where the file system has it."""

    def __init__(self, descriptor: int, warns: bool = True) -> None:
        """The caller keeps `descriptor` open until `close`."""
        self._buffered, self._warns = descriptor, warns
        self._direct: int | None = None
        self._use_direct = False
        self._size = os.fstat(descriptor).st_size
        self._is_on_tmpfs = is_on_tmpfs(descriptor)
        if self._is_on_tmpfs:
            return
        try:
            # The mapping is only asked what is cached. It is never read, so a truncated file raises no SIGBUS.
            self._pages = Mapping(self._size, descriptor, shared=True, writable=False)
            self._direct = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_DIRECT)
            self._use_direct = True
        except OSError as error:
            if error.errno == errno.EINVAL:
                self._go_without()

    def _go_without(self) -> None:
        self._use_direct = False
        if self._warns:
            _warn_once()

    def read(self, offset: int, address: int, size: int) -> int:
        """Read into host memory. Returns how much was read, which is short at the file's end or a bad sector."""
        done, whole = 0, size - size % PAGE
        if whole and not (address % PAGE or offset % PAGE) and self._wants_direct(offset, whole):
            assert self._direct is not None
            try:
                done = _read(self._direct, offset, address, whole)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                self._go_without()
        return done + _read(self._buffered, offset + done, address + done, size - done)

    def is_in_memory(self, offset: int, size: int) -> bool:
        """Whether a range is known to be there, and readable without the disk."""
        if offset + size > self._size:
            return False
        return self._is_on_tmpfs or (self._use_direct and not self._wants_direct(offset, size))

    def _wants_direct(self, offset: int, size: int) -> bool:
        return self._use_direct and not self._pages.is_resident(offset + size // 2)

    def close(self) -> None:
        if self._direct is not None:
            self._pages.close()
            os.close(self._direct)
            self._direct, self._use_direct = None, False


@functools.cache
def _warn_once() -> None:
    logging.getLogger("snapserve").warning("The store is read through the page cache, because it has no O_DIRECT.")


def reads_directly(descriptor: int) -> bool:
    """Whether its file system has O_DIRECT."""
    with contextlib.suppress(OSError), contextlib.closing(Mapping(PAGE)) as page:
        direct = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_DIRECT)
        try:
            _read(direct, 0, page.address, PAGE)
            return True
        finally:
            os.close(direct)
    return False


def collapse_holes(descriptor: int, pages: Mapping, starts: Sequence[int], is_memfd: bool) -> None:
    """Give a file in memory a huge page at each of these ascending offsets, where nothing is written yet."""
    # The kernel does not collapse a hole.
    for start in starts:
        if is_memfd:
            write_zero_quickly(descriptor, start)
        else:
            os.pwrite(descriptor, b"\0", start)
    # In one call, because each call interrupts every core.
    pages.collapse(starts[0], starts[-1] + HUGE_PAGE - starts[0])


class HugePages:
    """On tmpfs, puts a new file on huge pages, which are much faster to write and to read. Elsewhere, does nothing."""

    def __init__(self, descriptor: int, largest: int, is_memfd: bool = False) -> None:
        self._descriptor = descriptor
        self._is_memfd = is_memfd
        self._pages = Mapping(largest, descriptor, shared=True, writable=False) if is_on_tmpfs(descriptor) else None
        self._lock = threading.Lock()
        self._size = os.fstat(descriptor).st_size
        self._prepared: dict[int, threading.Event] = {}

    def prepare(self, offset: int, size: int) -> None:
        """Call this before every write, from any thread. It may lengthen the file."""
        if not (pages := self._pages):
            return
        starts = range(offset - offset % HUGE_PAGE, offset + size, HUGE_PAGE)
        done = threading.Event()
        try:
            with self._lock:
                new = [start for start in starts if start not in self._prepared]
                self._prepared.update(dict.fromkeys(new, done))
                if new and new[-1] >= self._size:
                    self._size = new[-1] + HUGE_PAGE
                    os.ftruncate(self._descriptor, self._size)
            if new:
                collapse_holes(self._descriptor, pages, new, self._is_memfd)
        finally:
            done.set()
        for start in starts:
            self._prepared[start].wait()

    def close(self) -> None:
        if self._pages:
            self._pages.close()
        self._pages = None


def _read(descriptor: int, offset: int, address: int, size: int) -> int:
    done = 0
    try:
        while done < size and (got := os.preadv(descriptor, [view(address + done, size - done)], offset + done)):
            done += got
    except OSError as error:
        if error.errno != errno.EIO:
            raise
    return done
