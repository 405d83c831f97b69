"""Host memory."""

import ctypes
import fcntl
import itertools
import os
from collections.abc import Iterator

import numpy as np
import xxhash
from numpy.typing import NDArray

from snapserve.memory import windows
from snapserve.memory.device import CHECKSUM, Digests, Extents, Numbers, Progress, no_progress
from snapserve.memory.files import collapse_holes
from snapserve.memory.pages import HUGE_PAGE, Mapping, round_up, view
from snapserve.memory.threads import core_count, share_out
from snapserve.units import MIB

_WINDOW = 4 * MIB
_COLLAPSED_AT_ONCE = 32 * MIB
_FEWEST_READERS = 8  # A disk needs several requests in flight, however few cores there are.
_SEALS = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL


class HostArena:
    """A memfd, which has no name to leave behind and does not count against /dev/shm."""

    def __init__(self, size: int, label: str = "snapserve-arena") -> None:
        self._descriptor = os.memfd_create(label, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        self._size = round_up(max(size, 1))
        os.ftruncate(self._descriptor, self._size)
        self.mapping = Mapping(self._size, self._descriptor, shared=True)
        self._sealed = False

    @property
    def address(self) -> int:
        return self.mapping.address

    def take_huge_pages(self, starts: Numbers, sizes: Numbers) -> None:
        """Call it before these ranges are filled. Threads that take small pages of one file wait for each other."""
        ends = (starts + sizes).tolist()
        firsts = (starts - starts % HUGE_PAGE).tolist()
        touched = sorted({at for first, end in zip(firsts, ends, strict=True) for at in range(first, end, HUGE_PAGE)})
        batches = [list(batch) for _, batch in itertools.groupby(touched, lambda at: at // _COLLAPSED_AT_ONCE)]

        def work(numbers: Iterator[int]) -> None:
            for number in numbers:
                collapse_holes(self._descriptor, self.mapping, batches[number], is_memfd=True)

        share_out(len(batches), core_count(), work)

    def share(self) -> int:
        if not self._sealed:
            # The kernel seals a file only once no mapping can write to it.
            self.mapping.close()
            fcntl.fcntl(self._descriptor, fcntl.F_ADD_SEALS, _SEALS)
            self.mapping = Mapping(self._size, self._descriptor, writable=False)
            self._sealed = True
        return os.dup(self._descriptor)

    def open_for_reading(self) -> int:
        """Return a new descriptor, which the caller closes. Unlike `share`, this leaves the mapping as it is."""
        return os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDONLY)

    def close(self) -> None:
        self.mapping.close()
        os.close(self._descriptor)


class MappedHostArena:
    """A copy-on-write view: a stray write changes this process's copy alone."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._mapping = Mapping(size, descriptor)
        self.address = self._mapping.address

    def share(self) -> int:
        raise TypeError("only the process that created an arena shares it")

    def remap(self, descriptor: int | None) -> None:
        self._mapping.replace(descriptor)

    def close(self) -> None:
        self._mapping.close()


class HostDevice:
    create_arena = HostArena
    map_arena = MappedHostArena

    def fill(self, extents: Extents, progress: Progress = no_progress) -> None:
        plan = windows.unstaged(extents, _WINDOW)

        def work(numbers: Iterator[int]) -> None:
            for number in numbers:
                for _, size, file, offset, address in plan[number]:
                    extents.files[file].read(offset, address, size)
                    progress(size)

        share_out(len(plan), max(core_count(), _FEWEST_READERS), work)

    def checksums(self, addresses: Numbers, sizes: Numbers) -> Digests:
        starts, lengths = addresses.tolist(), sizes.tolist()
        digests = [b""] * len(starts)

        def work(numbers: Iterator[int]) -> None:
            for number in numbers:
                digests[number] = xxhash.xxh3_128_digest(view(starts[number], lengths[number]))

        share_out(len(starts), min(core_count(), 1 + sum(lengths) // _WINDOW), work)
        return np.frombuffer(b"".join(digests), CHECKSUM)

    def read(self, address: int, out: NDArray[np.uint8]) -> None:
        ctypes.memmove(out.ctypes.data, address, out.nbytes)


HOST = HostDevice()
