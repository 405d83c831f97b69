"""Reading a large file into memory by the fastest route it allows."""

import contextlib
import errno
import functools
import logging
import os
import threading

from snapserve.memory.pages import HUGE_PAGE, PAGE, Mapping, is_on_tmpfs, view


class DataFile:
    """Reads cached ranges through the page cache, and the rest with O_DIRECT where the file system has it."""

    def __init__(self, descriptor: int, warns: bool = True) -> None:
        """The caller keeps `descriptor` open until `close`."""
        self._buffered, self._warns = descriptor, warns
        self._direct: int | None = None
        self._use_direct = False
        if is_on_tmpfs(descriptor):
            return
        try:
            # The mapping is only asked what is cached. It is never read, so a truncated file raises no SIGBUS.
            self._pages = Mapping(os.fstat(descriptor).st_size, descriptor, shared=True, writable=False)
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


class HugePages:
    """On tmpfs, puts a new file on huge pages, which are much faster to write and to read. Elsewhere, does nothing."""

    def __init__(self, descriptor: int, largest: int) -> None:
        self._descriptor = descriptor
        self._pages = Mapping(largest, descriptor, shared=True, writable=False) if is_on_tmpfs(descriptor) else None
        self._lock, self._size = threading.Lock(), os.fstat(descriptor).st_size
        self._turns: dict[int, threading.Lock] = {}
        self._ready: set[int] = set()

    def prepare(self, offset: int, size: int) -> None:
        """Call this before every write, from any thread. It may lengthen the file."""
        for start in range(offset - offset % HUGE_PAGE, offset + size, HUGE_PAGE) if self._pages else ():
            with self._lock:
                turn = self._turns.setdefault(start, threading.Lock())
                if start >= self._size:
                    self._size = start + HUGE_PAGE
                    os.ftruncate(self._descriptor, self._size)
            with turn:
                if start not in self._ready and self._pages:
                    self._ready.add(start)
                    os.pwrite(self._descriptor, b"\0", start)  # The kernel does not collapse a hole.
                    self._pages.collapse(start, HUGE_PAGE)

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
