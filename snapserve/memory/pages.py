"""Pages of host memory, and the libc calls on them that Python does not offer."""

import ctypes
import mmap
import os
import weakref

PAGE = 4096
HUGE_PAGE = 2 << 20
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_MADV_POPULATE_WRITE, _MADV_COLLAPSE = 23, 25
_M_ARENA_MAX = -8
_SYNC_FILE_RANGE_WRITE = 2
_TMPFS_MAGIC = 0x01021994

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]
# mincore returns at once, so giving up the GIL for it would cost more than the call.
_mincore = ctypes.PyDLL(None).mincore
_mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
_pwrite = ctypes.PyDLL(None).pwrite
_pwrite.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_long]
_view = ctypes.PyDLL(None).PyMemoryView_FromMemory
_view.restype = ctypes.py_object
_view.argtypes = [ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int]
_WRITABLE = 0x200


def round_up(size: int, unit: int = PAGE) -> int:
    return -(-size // unit) * unit


def view(address: int, size: int) -> memoryview:
    """Raw memory as a buffer. The caller keeps that memory alive."""
    memory: memoryview = _view(address, size, _WRITABLE) if size else memoryview(bytearray())
    return memory


def discard(address: int, size: int) -> None:
    """Give the whole pages inside a private range back to the kernel. They read as zeros afterwards."""
    start = round_up(address, mmap.PAGESIZE)
    _libc.madvise(start, max(address + size - start, 0) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_DONTNEED)


def use_one_heap() -> None:
    """glibc gives threads heaps of their own, whose ends `trim_heap` cannot give back. Call it before any starts."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    """Give what has been freed back to the kernel."""
    getattr(_libc, "malloc_trim", int)(0)


def start_writeback(descriptor: int, offset: int, size: int) -> None:
    """Have the disk begin to write a range of a file, so that a later `fsync` has little left to wait for."""
    _libc.sync_file_range(descriptor, offset, size, _SYNC_FILE_RANGE_WRITE)


def write_zero_quickly(descriptor: int, offset: int) -> None:
    """Write one byte, keeping the GIL. Only for a memfd, to which no thread makes a long write. It may fail."""
    _pwrite(descriptor, b"\0", 1, offset)


def is_on_tmpfs(descriptor: int) -> bool:
    statfs = (ctypes.c_long * 32)()
    return not _libc.fstatfs(descriptor, statfs) and bool(statfs[0] == _TMPFS_MAGIC)


def _map(address: int, size: int, protection: int, flags: int, descriptor: int, offset: int = 0) -> int:
    mapped: int = _libc.mmap(address, size, protection, flags, descriptor, offset)
    if mapped == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapped


def share_at(address: int, size: int, descriptor: int, offset: int) -> None:
    """Put a shared, writable mapping of a file in place of what is at this address."""
    _map(address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, descriptor, offset)


class Mapping:
    """A file, or fresh memory, mapped on a huge-page boundary so that the kernel can use huge pages."""

    def __init__(self, size: int, descriptor: int = -1, *, shared: bool = False, writable: bool = True) -> None:
        self.size = round_up(max(size, 1), mmap.PAGESIZE)
        private = mmap.MAP_PRIVATE | _MAP_NORESERVE
        reserved = _map(0, self.size + HUGE_PAGE, 0, private | mmap.MAP_ANONYMOUS, -1)
        self._unmap = weakref.finalize(self, _libc.munmap, reserved, self.size + HUGE_PAGE)
        self._unmap.atexit = False  # Other threads may still read it while the interpreter exits.
        self.address = round_up(reserved, HUGE_PAGE)
        flags = (mmap.MAP_SHARED if shared else private) | (mmap.MAP_ANONYMOUS if descriptor < 0 else 0)
        _map(self.address, self.size, mmap.PROT_READ | (mmap.PROT_WRITE * writable), flags | _MAP_FIXED, descriptor)
        if descriptor < 0:
            self.advise(mmap.MADV_HUGEPAGE)

    def replace(self, descriptor: int | None) -> None:
        """Map another file here, copy-on-write. With None, keep the addresses and let nothing read them."""
        flags = mmap.MAP_PRIVATE | _MAP_NORESERVE | _MAP_FIXED
        if descriptor is None:
            _map(self.address, self.size, 0, flags | mmap.MAP_ANONYMOUS, -1)
        else:
            _map(self.address, self.size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor)

    def advise(self, advice: int, offset: int = 0, size: int | None = None) -> bool:
        return not _libc.madvise(self.address + offset, self.size - offset if size is None else size, advice)

    def populate(self, offset: int, size: int) -> bool:
        return self.advise(_MADV_POPULATE_WRITE, offset, min(size, self.size - offset))

    def collapse(self, offset: int, size: int) -> bool:
        """Move a range to huge pages, where the kernel can."""
        return offset + size <= self.size and self.advise(_MADV_COLLAPSE, offset, size)

    def is_resident(self, offset: int) -> bool:
        state = ctypes.c_ubyte()
        failed = _mincore(self.address + offset - offset % mmap.PAGESIZE, 1, ctypes.byref(state))
        return not failed and bool(state.value & 1)

    def close(self) -> None:
        self._unmap()
