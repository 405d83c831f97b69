"""The interface that host memory and CUDA memory share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]
Digests = NDArray[np.bytes_]
Progress = Callable[[int], object]
"""Called, from any thread, with the number of bytes just done."""

CHECKSUM = np.dtype("S16")


def no_progress(done: int) -> None:
    pass


class Readable(Protocol):
    def read(self, offset: int, address: int, size: int) -> int:
        """Read into host memory, from any thread. Returns how much was read."""


@dataclass(frozen=True)
class Extents:
    """Byte ranges of files, and where in memory each belongs. Each starts on a page of its file."""

    files: Sequence[Readable]
    file: Numbers
    offset: Numbers
    size: Numbers
    address: Numbers
    allocation: Numbers | None = None
    """Numbers the allocations, if there are several: CUDA refuses a copy that spans two, even neighbours."""


class Arena(Protocol):
    """One allocation that another process can map through a file descriptor."""

    @property
    def address(self) -> int: ...

    def share(self) -> int:
        """Return a new descriptor, which the caller closes. Nothing may write to the arena afterwards."""

    def close(self) -> None:
        """Unmap it here. The memory lives on while another process maps it."""


class MappedArena(Arena, Protocol):
    def remap(self, descriptor: int | None) -> None:
        """Put another arena of the same size at this address. With None, let go of the memory and keep the address."""


class Target(Protocol):
    """Each call is complete when it returns, and may come from any thread."""

    def fill(self, extents: Extents, progress: Progress = no_progress) -> None:
        """Copy file ranges to their addresses. Bytes that cannot be read are left for the checksum to find."""

    def checksums(self, addresses: Numbers, sizes: Numbers) -> Digests:
        """The XXH3-128 of each range, computed where it lies."""


class Device(Target, Protocol):
    def read(self, address: int, out: NDArray[np.uint8]) -> None:
        """Copy from this device's memory to the host."""

    def create_arena(self, size: int) -> Arena: ...

    def map_arena(self, descriptor: int, size: int) -> MappedArena:
        """Map another process's arena so that this process cannot change what others see."""
