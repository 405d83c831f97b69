"""GPU arenas: CUDA virtual-memory allocations that cross processes as file descriptors."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from snapserve.memory.driver import call, cu
from snapserve.memory.pages import round_up

_DESCRIPTOR = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


class CudaArena:
    def __init__(
        self, ordinal: int, current: Callable[[], AbstractContextManager[None]], size: int, descriptor: int | None
    ) -> None:
        """Allocate an arena, or map the one behind `descriptor` read-only."""
        self._current = current
        properties = cu.CUmemAllocationProp()
        properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = _DESCRIPTOR
        access = cu.CUmemAccessDesc()
        for location in (properties.location, access.location):
            location.type, location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, ordinal
        with current(), ExitStack() as undo:
            minimum = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
            size = round_up(max(size, 1), call(cu.cuMemGetAllocationGranularity, properties, minimum))
            if descriptor is None:
                self._handle = call(cu.cuMemCreate, size, properties, 0)
                access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            else:
                self._handle = call(cu.cuMemImportFromShareableHandle, descriptor, _DESCRIPTOR)
                access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ
            undo.callback(call, cu.cuMemRelease, self._handle)
            self.address = int(call(cu.cuMemAddressReserve, size, 0, 0, 0))
            undo.callback(call, cu.cuMemAddressFree, self.address, size)
            call(cu.cuMemMap, self.address, size, 0, self._handle, 0)
            undo.callback(call, cu.cuMemUnmap, self.address, size)
            call(cu.cuMemSetAccess, self.address, size, [access], 1)
            self._undo = undo.pop_all()

    def share(self) -> int:
        with self._current():
            return int(call(cu.cuMemExportToShareableHandle, self._handle, _DESCRIPTOR, 0))

    def close(self) -> None:
        with self._current():
            call(cu.cuCtxSynchronize)  # Unmapping does not wait for kernels that still read the arena.
            self._undo.close()
