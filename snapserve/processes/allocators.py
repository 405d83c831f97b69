"""Which parts of a process's anonymous memory may become a private mapping of a file.

After MADV_DONTNEED such a mapping reads the file again, where anonymous memory reads zeros. So only the memory of
allocators that never count on those zeros is mapped: glibc's heaps and large blocks, and Python's pools. No I/O.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from snapserve.memory.device import Numbers
from snapserve.memory.pages import PAGE
from snapserve.units import KIB, MIB

Range = tuple[int, int]
_THREAD_HEAP = 64 * MIB  # glibc aligns each thread's heap to this, and starts it with a `heap_info`.
_IS_MMAPPED = 2  # The flag in the size of a block that glibc has given a mapping of its own.
_POOL = 16 * KIB  # Python aligns each pool to this, and starts it with a `pool_header`.
_SIZE_CLASSES, _SIZE_STEP = 32, 16


@dataclass(frozen=True)
class Pages:
    """The dumped pages of one process."""

    addresses: Numbers
    """In rising order."""
    data: NDArray[np.uint8]
    """One row for each page."""

    def span(self, start: int, end: int) -> slice:
        return slice(*np.searchsorted(self.addresses, [start, end]).tolist())

    def headers(self, start: int, end: int, alignment: int) -> tuple[Numbers, NDArray[np.uint8]]:
        """The addresses of the aligned pages in a range, and the first 64 bytes of each."""
        span = self.span(start, end)
        rows = span.start + np.flatnonzero(self.addresses[span] % alignment == 0)
        return self.addresses[rows], np.ascontiguousarray(self.data[rows, :64])


def thread_heaps(pages: Pages, start: int, end: int) -> list[Range]:
    addresses, headers = pages.headers(start, end, _THREAD_HEAP)
    found = []
    for address, (arena, _, used, writable, *_) in zip(addresses.tolist(), headers.view("<u8").tolist(), strict=True):
        follows_a_header = 0 < arena % _THREAD_HEAP <= 64
        if follows_a_header and 0 < used <= writable <= _THREAD_HEAP and not (used | writable) % PAGE:
            found.append((address, min(address + writable, end)))
    return found


def large_blocks(pages: Pages, start: int, end: int) -> list[Range]:
    """Those that `malloc` has mapped one by one. Each starts with a zero and its size."""
    span = pages.span(start, end)
    zeros, sizes = np.ascontiguousarray(pages.data[span, :16]).view("<i8").T
    is_header = (zeros == 0) & (sizes > PAGE) & (sizes % PAGE == _IS_MMAPPED)
    found: list[Range] = []
    for address, size in zip(pages.addresses[span][is_header].tolist(), sizes[is_header].tolist(), strict=True):
        is_inside_the_last = bool(found) and address < found[-1][1]
        if not is_inside_the_last and address + size - _IS_MMAPPED <= end:
            found.append((address, address + size - _IS_MMAPPED))
    return found


def python_pools(pages: Pages, start: int, end: int) -> list[Range]:
    addresses, headers = pages.headers(start, end - _POOL + 1, _POOL)
    size_class, next_block, last_block = headers.view("<u4")[:, 9:12].astype(np.int64).T
    block = (size_class + 1) * _SIZE_STEP
    pools = addresses[(size_class < _SIZE_CLASSES) & (last_block == _POOL - block) & (next_block <= _POOL + block)]
    return [(first, last + _POOL) for first, last in runs(pools, _POOL)]


def runs(addresses: Numbers, longest_step: int) -> list[Range]:
    """The first and the last address of each stretch in which no step is longer."""
    if not len(addresses):
        return []
    breaks = np.flatnonzero(np.diff(addresses) > longest_step)
    return list(zip(addresses[np.r_[0, breaks + 1]].tolist(), addresses[np.r_[breaks, -1]].tolist(), strict=True))


def merged(ranges: list[Range]) -> list[Range]:
    result: list[Range] = []
    for start, end in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(end, result[-1][1])
        else:
            result.append((start, end))
    return result


def without(ranges: list[Range], others: list[Range]) -> list[Range]:
    """The parts of `ranges` that no other range covers."""
    result, others = [], merged(others)
    for start, end in merged(ranges):
        for other_start, other_end in others:
            if other_start < end and start < other_end:
                if start < other_start:
                    result.append((start, other_start))
                start = other_end
        if start < end:
            result.append((start, end))
    return result
