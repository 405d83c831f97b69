"""The memory that a rank's KV buffers pass through. Allocating it stalls decoding, so a migration keeps it."""

import contextlib
import functools
import mmap
import secrets

import torch

from snapserve.errors import SnapserveError
from snapserve.memory import torch_memory
from snapserve.memory.device import Arena
from snapserve.memory.pages import Mapping
from snapserve.migration.kv_buffer import MOST_STAGED, KVBuffer, OutOfReach
from snapserve.migration.rank_messages import BufferContents
from snapserve.snapshot.manifest import CHUNK
from snapserve.units import MIB

_SLAB = 16 * MIB  # Pinning more at once takes longer than a step can wait.


class Staging:
    """One rank's staging memory, on its GPU and on the host."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.is_on_gpu = device.type == "cuda"
        if self.is_on_gpu:
            from snapserve.memory.cuda import cuda_device

            self.gpu = cuda_device(device.index)
        self._outgoing: KVBuffer | None = None
        self._scratch = torch.empty(0, dtype=torch.uint8, device=device)
        self.rdma_target = torch.empty(0, dtype=torch.uint8, device=device)
        """GPU memory that an RDMA card writes to."""
        self._shared: tuple[tuple[str, int], Arena, torch.Tensor] | None = None
        self._mapped: dict[tuple[str, int], torch.Tensor] = {}
        self._pinned: dict[Mapping, int] = {}
        """The bytes of each mapping that are pinned."""
        self._pins = contextlib.ExitStack()

    def close(self) -> None:
        self._pins.close()

    @functools.cached_property
    def room(self) -> int:
        """The most bytes that can be staged at once while the engine keeps its own headroom."""
        return min(MOST_STAGED, torch.cuda.mem_get_info(self._device)[0] // 4) if self.is_on_gpu else MOST_STAGED

    def scratch(self, size: int) -> torch.Tensor:
        if len(self._scratch) < size:
            self._scratch = torch.empty(max(size, self.room), dtype=torch.uint8, device=self._device)
        return self._scratch[:size]

    def gpu_buffer(self, contents: BufferContents) -> tuple[KVBuffer, torch.Tensor]:
        """A buffer in GPU memory that another process can map. It reuses the memory of the one before it."""
        if self._shared is None or len(self._shared[2]) < contents.size:
            size = max(contents.size, self.room)
            arena: Arena = self.gpu.create_arena(size)
            self._shared = (secrets.token_hex(8), size), arena, self._as_tensor(arena, size)
        contents.arena, arena, whole = self._shared
        return KVBuffer(contents, arena.share()), whole[: contents.size]

    def host_buffer(self, contents: BufferContents) -> tuple[KVBuffer, torch.Tensor]:
        """A buffer in shared host memory. It reuses the memory of the one before it."""
        self._outgoing = KVBuffer.blank(contents, self._outgoing)
        return self._outgoing, self._on_host(self._outgoing)

    def open_rdma_target(self, min_size: int) -> KVBuffer:
        """Allocate GPU memory for an RDMA card to write to. The returned buffer's descriptor is its dma-buf.

        The memory is new each time, so that no card of an earlier migration can write to it.
        """
        if not self.is_on_gpu:
            raise SnapserveError("the engine is not on a GPU")
        size = max(min_size, self.room)
        arena = self.gpu.create_arena(size, for_cards=True)
        self.rdma_target = self._as_tensor(arena, size)
        return KVBuffer(BufferContents(size, [], False, pci_address=self.gpu.gpu.pci_address), arena.dma_buf())

    def arrived(self, buffer: KVBuffer) -> torch.Tensor:
        """A tensor with the bytes of a received buffer. Synchronize the device before reading it."""
        if buffer.contents.in_rdma_target:
            return self._complete_rdma_target(buffer)
        name = buffer.contents.arena
        if name is None:
            return self._on_host(buffer)
        if name not in self._mapped:
            try:
                _, size = name
                self._mapped = {name: self._as_tensor(self.gpu.map_arena(buffer.descriptor, size), size)}
            except (SnapserveError, RuntimeError) as error:
                raise OutOfReach(str(error)) from None
        return self._mapped[name][: buffer.contents.size]

    def _complete_rdma_target(self, buffer: KVBuffer) -> torch.Tensor:
        """Copy in the chunks that came through host memory, which each connection can fall back to by itself."""
        whole = self.rdma_target[: buffer.contents.size]
        chunks = whole.split(CHUNK)
        rest = set(range(len(chunks))).difference(buffer.contents.in_rdma_target)
        if rest:
            on_host = self._on_host(buffer).split(CHUNK)
            torch._foreach_copy_([chunks[n] for n in rest], [on_host[n] for n in rest], non_blocking=True)
        return whole

    @staticmethod
    def copy(out: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        """Copy on the current stream, slab by slab, because no single copy may span two slabs."""
        torch._foreach_copy_(out.split(_SLAB), source.split(_SLAB), non_blocking=True)
        return out

    def _on_host(self, buffer: KVBuffer) -> torch.Tensor:
        mapping = buffer.mapping
        pinned = self._pinned.setdefault(mapping, 0)  # The entry keeps it mapped for the next buffer.
        if self.is_on_gpu:
            from snapserve.memory.cuda import try_to_pin

            for start in range(pinned, buffer.contents.size, _SLAB):
                mapping.advise(mmap.MADV_DONTFORK)
                mapping.populate(start, _SLAB)
                try_to_pin(self._pins, self.gpu.registered(mapping.address + start, _SLAB))
                self._pinned[mapping] = start + _SLAB
        return torch.from_numpy(buffer.data)

    def _as_tensor(self, arena: Arena, size: int) -> torch.Tensor:
        return torch_memory.as_bytes(torch_memory.adopt(arena, size, self._device))
