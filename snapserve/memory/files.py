"""Reading a large file into memory by the fastest route it allows."""

import contextlib
import errno
import os
from collections.abc import Iterator

from snapserve.memory.pages import HUGE_PAGE, PAGE, Mapping, is_on_tmpfs, view
from snapserve.memory.threads import core_count, share_out


class DataFile:
    """Reads cached ranges through the page cache, and the rest with O_DIRECT where the file system has it."""

    def __init__(self, descriptor: int) -> None:
        """The caller keeps `descriptor` open until `close`."""
        self._buffered = descriptor
        self._direct: int | None = None
        self._use_direct = False
        if is_on_tmpfs(descriptor):
            return
        try:
            # The mapping is only asked what is cached. It is never read, so a truncated file raises no SIGBUS.
            self._pages = Mapping(os.fstat(descriptor).st_size, descriptor, shared=True, writable=False)
            self._direct = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_DIRECT)
            self._use_direct = True
        except OSError:
            pass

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
                self._use_direct = False
        return done + _read(self._buffered, offset + done, address + done, size - done)

    def _wants_direct(self, offset: int, size: int) -> bool:
        return self._use_direct and not self._pages.is_resident(offset + size // 2)

    def close(self) -> None:
        if self._direct is not None:
            self._pages.close()
            os.close(self._direct)
            self._direct, self._use_direct = None, False


def use_huge_pages(descriptor: int) -> None:
    """On tmpfs, move a finished file to huge pages, from which it is read much faster. Elsewhere, do nothing."""
    if not is_on_tmpfs(descriptor):
        return
    size, step = os.fstat(descriptor).st_size, 32 * HUGE_PAGE
    with contextlib.closing(Mapping(size, descriptor, shared=True, writable=False)) as pages:

        def work(numbers: Iterator[int]) -> None:
            for number in numbers:
                pages.collapse(number * step, min(step, pages.size - number * step))

        share_out(-(-size // step), core_count(), work)


def _read(descriptor: int, offset: int, address: int, size: int) -> int:
    done = 0
    try:
        while done < size and (got := os.preadv(descriptor, [view(address + done, size - done)], offset + done)):
            done += got
    except OSError as error:
        if error.errno != errno.EIO:
            raise
    return done
