"""CUDA memory."""

import contextlib
import ctypes
import functools
import logging
import mmap
import threading
from collections import defaultdict, deque
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from snapserve.errors import InputError
from snapserve.memory import kernel, numa, windows
from snapserve.memory.device import CHECKSUM, Digests, Extents, Numbers, Progress, no_progress
from snapserve.memory.driver import CudaError, Gpu, QuickCalls, call, cu, visible_gpus
from snapserve.memory.pages import HUGE_PAGE, Mapping, round_up
from snapserve.memory.threads import core_count, share_out
from snapserve.memory.vmm import CudaArena
from snapserve.units import MIB

WINDOW = 4 * MIB  # Smaller ones spend their time on handing over the GIL, and larger ones fall out of the CPU's cache.
SPARE_SLOTS = 4
FEWEST_READERS, MOST_READERS = 8, 10
_WARPS_PER_BLOCK = 4
_WORTH_A_THREAD = 14 * MIB


class CudaDevice:
    """One GPU, through its primary context, which is also torch's. Work runs on streams of its own."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self._hashing, self._table = gpu, threading.Lock(), (0, 0)
        self._context = call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, gpu.ordinal))
        with self.current():
            self._stream = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
            # The bytes are kept because a lazily loaded module may still refer to them.
            self._code = np.frombuffer(kernel.machine_code(gpu.capability), np.uint8)
            module = call(cu.cuModuleLoadData, self._code.ctypes.data)
            self._kernel = call(cu.cuModuleGetFunction, module, b"xxh3_128")

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        call(cu.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    @contextlib.contextmanager
    def pinned(self, memory: Mapping) -> Iterator[None]:
        """Page-lock host memory for every GPU."""
        memory.advise(mmap.MADV_DONTFORK)
        # Pinning would fault the pages in on one thread.
        starts = range(0, memory.size, step := max(round_up(memory.size // 64, HUGE_PAGE), _WORTH_A_THREAD))
        share_out(len(starts), core_count(), lambda numbers: [memory.populate(starts[n], step) for n in numbers])
        with self.registered(memory.address, memory.size):
            yield

    @contextlib.contextmanager
    def registered(self, address: int, size: int) -> Iterator[None]:
        """The same for a range that is in memory. The process's other CUDA calls wait meanwhile."""
        with self.current():
            call(cu.cuMemHostRegister, address, size, cu.CU_MEMHOSTREGISTER_PORTABLE)
        try:
            yield
        finally:
            with self.current():
                call(cu.cuMemHostUnregister, address)

    def fill(self, extents: Extents, progress: Progress = no_progress) -> None:
        """Readers fill the slots of a pinned ring, each taking the one that the GPU was given longest ago."""
        reads, writes = windows.staged(extents, WINDOW)
        readers = min(_readers(), len(reads))
        quick = QuickCalls(self._stream)

        def work(numbers: Iterator[int]) -> None:
            with self.current():
                for number in numbers:
                    slot, drained = ring.popleft()
                    try:
                        quick.wait(drained)
                        for at, size, file, offset in reads[number]:
                            extents.files[file].read(offset, slot + at, size)
                        for at, size, address in writes[number]:
                            quick.copy_to_gpu(address, slot + at, size)
                            progress(size)
                        quick.record(drained)
                    finally:
                        ring.append((slot, drained))

        if readers:
            with numa.bound_to(self.gpu.numa_node), self._ring(min(readers + SPARE_SLOTS, len(reads))) as ring:
                share_out(len(reads), readers, work)

    def fill_through(self, shift: int, extents: Extents, progress: Progress = no_progress) -> None:
        """As `fill`, by way of pinned memory that lies `shift` bytes from each address, and keeps what it is given."""
        plan, quick = windows.unstaged(extents, WINDOW), QuickCalls(self._stream)

        def work(numbers: Iterator[int]) -> None:
            with self.current():
                try:
                    for _, size, file, offset, address in (run for number in numbers for run in plan[number]):
                        extents.files[file].read(offset, address + shift, size)
                        quick.copy_to_gpu(address, address + shift, size)
                        progress(size)
                finally:
                    call(cu.cuStreamSynchronize, self._stream)

        with numa.bound_to(self.gpu.numa_node):
            share_out(len(plan), _readers(), work)

    @contextlib.contextmanager
    def _ring(self, slots: int) -> Iterator[deque[tuple[int, int]]]:
        """Each slot's address, and the event that says when the GPU has drained it."""
        with self.current(), contextlib.ExitStack() as undo:
            memory = undo.enter_context(contextlib.closing(Mapping(slots * WINDOW)))
            try_to_pin(undo, self.pinned(memory))
            ring = deque((memory.address + slot * WINDOW, self._event(undo)) for slot in range(slots))
            undo.callback(call, cu.cuStreamSynchronize, self._stream)
            yield ring

    def _event(self, undo: contextlib.ExitStack) -> int:
        event = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        undo.callback(call, cu.cuEventDestroy, event)
        return int(event)

    def write(self, address: int, host_address: int, size: int) -> None:
        """Copy from the host. From pinned memory this runs at the speed of the link."""
        with self.current():
            call(cu.cuMemcpyHtoDAsync, address, host_address, size, self._stream)
            call(cu.cuStreamSynchronize, self._stream)

    def read(self, address: int, out: NDArray[np.uint8]) -> None:
        with self.current():
            call(cu.cuMemcpyDtoHAsync, out.ctypes.data, address, out.nbytes, self._stream)
            call(cu.cuStreamSynchronize, self._stream)

    def checksums(self, addresses: Numbers, sizes: Numbers) -> Digests:
        table = np.stack([addresses, sizes], axis=1).astype(np.int64).view(np.uint8).reshape(-1)
        if count := len(addresses):
            with self._hashing, self.current():
                on_gpu = self._table_for(table.nbytes)
                self.write(on_gpu, table.ctypes.data, table.nbytes)
                self.start_checksums(on_gpu, count, int(self._stream))
                self.read(on_gpu, table)
        return table.view(CHECKSUM)

    def _table_for(self, size: int) -> int:
        """It is kept, because freeing it would make an engine's other threads wait for the GPU."""
        address, room = self._table
        if room < size:
            self._table = int(call(cu.cuMemAlloc, room := round_up(size, 2 * MIB))), room
            if address:
                cu.cuMemFree(address)
        return self._table[0]

    def start_checksums(self, table: int, count: int, stream: int) -> None:
        """Queue work that turns each address and size of a table on the GPU into its checksum."""
        grid, block = (-(-count // _WARPS_PER_BLOCK), 1, 1), (32 * _WARPS_PER_BLOCK, 1, 1)
        with self.current():
            arguments = ((table, count), (ctypes.c_void_p, ctypes.c_uint64))
            call(cu.cuLaunchKernel, self._kernel, *grid, *block, 0, stream, arguments, 0)

    def create_arena(self, size: int, for_cards: bool = False) -> CudaArena:
        return CudaArena(self.gpu.ordinal, self.current, size, None, for_cards)

    def map_arena(self, descriptor: int, size: int) -> CudaArena:
        return CudaArena(self.gpu.ordinal, self.current, size, descriptor)


def try_to_pin(held: contextlib.ExitStack, pinning: contextlib.AbstractContextManager[None]) -> None:
    """Memory that is not pinned is still copied, through the driver's own buffer."""
    try:
        held.enter_context(pinning)
    except CudaError as error:
        _warn_once(str(error))


@functools.cache
def _warn_once(cause: str) -> None:
    logging.getLogger("snapserve").warning("Copies are slower, from memory that is not pinned. %s", cause)


def _readers() -> int:
    return min(max(core_count(), FEWEST_READERS), MOST_READERS)


_opening: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)
"""One for each GPU, so that a fill does not wait while another GPU's context is made."""
_open = functools.cache(CudaDevice)


def cuda_device(which: int | str) -> CudaDevice:
    """The GPU with this ordinal or UUID."""
    for gpu in visible_gpus():
        if which in (gpu.ordinal, gpu.uuid):
            with _opening[gpu.ordinal]:
                return _open(gpu)
    raise InputError(f"This process sees no GPU {which}. Check the driver and CUDA_VISIBLE_DEVICES.")
