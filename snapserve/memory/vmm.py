"""GPU arenas: CUDA virtual-memory allocations that cross processes as file descriptors."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from snapserve.memory.driver import call, cu
from snapserve.memory.pages import round_up

_DESCRIPTOR = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


class CudaArena:
    def __init__(
        self,
        ordinal: int,
        current: Callable[[], AbstractContextManager[None]],
        size: int,
        descriptor: int | None,
        for_cards: bool = False,
    ) -> None:
        """Allocate an arena, or map the one behind `descriptor` read-only. Only one made `for_cards` has a dma-buf."""
        self._current = current
        self._properties = cu.CUmemAllocationProp()
        self._properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.requestedHandleTypes = _DESCRIPTOR
        self._properties.allocFlags.gpuDirectRDMACapable = for_cards
        self._access = cu.CUmemAccessDesc()
        for location in (self._properties.location, self._access.location):
            location.type, location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, ordinal
        self._mapped = ExitStack()
        with current(), ExitStack() as undo:
            minimum = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
            self._size = round_up(max(size, 1), call(cu.cuMemGetAllocationGranularity, self._properties, minimum))
            self.address = int(call(cu.cuMemAddressReserve, self._size, 0, 0, 0))
            undo.callback(call, cu.cuMemAddressFree, self.address, self._size)
            self._map(descriptor)
            self._reserved = undo.pop_all()

    def _map(self, descriptor: int | None) -> None:
        with ExitStack() as undo:
            if descriptor is None:
                self._handle = call(cu.cuMemCreate, self._size, self._properties, 0)
                self._access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            else:
                self._handle = call(cu.cuMemImportFromShareableHandle, descriptor, _DESCRIPTOR)
                self._access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ
            undo.callback(call, cu.cuMemRelease, self._handle)
            call(cu.cuMemMap, self.address, self._size, 0, self._handle, 0)
            undo.callback(call, cu.cuMemUnmap, self.address, self._size)
            call(cu.cuMemSetAccess, self.address, self._size, [self._access], 1)
            self._mapped = undo.pop_all()

    def share(self) -> int:
        with self._current():
            return int(call(cu.cuMemExportToShareableHandle, self._handle, _DESCRIPTOR, 0))

    def dma_buf(self) -> int:
        """A new descriptor with which an RDMA card can register the arena. The caller closes it."""
        kind = cu.CUmemRangeHandleType.CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
        with self._current():
            return int(call(cu.cuMemGetHandleForAddressRange, self.address, self._size, kind, 0))

    def remap(self, descriptor: int | None) -> None:
        with self._current():
            call(cu.cuCtxSynchronize)  # Unmapping does not wait for kernels that still read the arena.
            self._mapped.close()
            if descriptor is not None:
                self._map(descriptor)

    def close(self) -> None:
        self.remap(None)
        with self._current():
            self._reserved.close()
