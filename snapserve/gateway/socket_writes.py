"""Writing to many sockets at once, on several cores.

The kernel's work for a write is about half of what a token costs the gateway. Threads that call `send` cannot share
that work, because they hand over the GIL for every call. Linux's `io_submit` takes a whole list of writes in one call.
On a socket that does not block, each of them has finished when the call returns.
"""

import ctypes
import errno
import itertools
import os
import platform
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

_MOST_WRITES = 1024  # In one batch. They count against `fs.aio-max-nr`, which the whole host shares.
WORTH_A_THREAD = 48
_WRITE = 1
# These are `struct iocb` and `struct io_event` of linux/aio_abi.h.
_REQUEST = np.dtype(
    {
        "names": ["number", "operation", "descriptor", "address", "size"],
        "formats": ["u8", "u2", "u4", "u8", "u8"],
        "offsets": [0, 16, 20, 24, 32],
        "itemsize": 64,
    }
)
_RESULT = np.dtype({"names": ["number", "written"], "formats": ["u8", "i8"], "offsets": [0, 16], "itemsize": 32})


class _CallNumbers(NamedTuple):
    setup: int
    destroy: int
    get_events: int
    submit: int


_CALL_NUMBERS = {"x86_64": _CallNumbers(206, 207, 208, 209), "aarch64": _CallNumbers(0, 1, 4, 2)}
_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.argtypes = [ctypes.c_long] * 6
_syscall.restype = ctypes.c_long


class SocketWrites:
    """For use by one thread at a time."""

    def __init__(self, threads: int) -> None:
        """`threads` includes the caller's. Raises OSError where the kernel has no `io_submit`, or does not allow it."""
        if platform.machine() not in _CALL_NUMBERS:
            raise OSError(errno.ENOSYS, f"The system calls of {platform.machine()} are not known")
        self._calls = _CALL_NUMBERS[platform.machine()]
        context = ctypes.c_long()
        if _syscall(self._calls.setup, _MOST_WRITES, ctypes.addressof(context), 0, 0, 0) < 0:
            raise _last_error()
        self._context = context.value
        weakref.finalize(self, _syscall, self._calls.destroy, self._context, 0, 0, 0, 0).atexit = False
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, "snapserve-write")
        self._requests = np.zeros(_MOST_WRITES, _REQUEST)
        self._requests["number"] = np.arange(_MOST_WRITES)
        self._requests["operation"] = _WRITE
        self._pointers = self._requests.ctypes.data + _REQUEST.itemsize * np.arange(_MOST_WRITES, dtype=np.uint64)
        self._results = np.zeros(_MOST_WRITES, _RESULT)

    def write(self, descriptors: list[int], pieces: list[bytes]) -> list[int]:
        """Write each piece to its socket, and return how much of each was taken. A write that fails takes nothing.

        The sockets must not block, and none may be named twice.
        """
        written = []
        for start in range(0, len(pieces), _MOST_WRITES):
            batch = slice(start, start + _MOST_WRITES)
            written += self._write_batch(descriptors[batch], pieces[batch])
        return written

    def _write_batch(self, descriptors: list[int], pieces: list[bytes]) -> list[int]:
        count = len(pieces)
        data = np.frombuffer(b"".join(pieces), np.uint8)
        sizes = np.fromiter(map(len, pieces), np.int64, count)
        requests = self._requests[:count]
        requests["descriptor"] = descriptors
        requests["address"] = data.ctypes.data + np.cumsum(sizes) - sizes
        requests["size"] = sizes

        threads = min(max(count // WORTH_A_THREAD, 1), self._threads)
        own_share, *other_shares = itertools.pairwise(count * thread // threads for thread in range(threads + 1))
        others = [self._pool.submit(self._submit, *share) for share in other_shares]
        submitted = self._submit(*own_share)
        wait(others)
        submitted += sum(other.result() for other in others)

        results = self._collect(submitted)
        written = np.zeros(count, np.int64)
        written[results["number"]] = np.maximum(results["written"], 0)
        sizes_written: list[int] = written.tolist()
        return sizes_written

    def _submit(self, start: int, end: int) -> int:
        """Returns how many of these requests the kernel has taken."""
        pointers = self._pointers[start:].ctypes.data
        taken: int = _syscall(self._calls.submit, self._context, end - start, pointers, 0, 0)
        return max(taken, 0)

    def _collect(self, count: int) -> np.ndarray:
        collected = 0
        while collected < count:
            left = count - collected
            out = self._results[collected:].ctypes.data
            found = _syscall(self._calls.get_events, self._context, left, left, out, 0)
            if found >= 0:
                collected += found
            elif ctypes.get_errno() != errno.EINTR:
                raise _last_error()
        return self._results[:count]


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
