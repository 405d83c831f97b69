"""Copying one rank's KV blocks out of its cache and into it, in bulk, verified where they land."""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np
import torch
import xxhash

from snapserve.errors import DamagedError
from snapserve.memory import torch_memory
from snapserve.memory.device import Numbers
from snapserve.memory.pages import Mapping
from snapserve.migration.messages import Contents
from snapserve.migration.parcel import Parcel


class Pages:
    """A KV cache as bytes: for each layer, a row for each block. In a parcel, each block's rows lie together."""

    def __init__(self, layers: list[torch.Tensor]) -> None:
        self._groups, self._device = _stacked([layer.view(torch.int64) for layer in layers]), layers[0].device
        self._page = layers[0].shape[1]
        self.block_size = len(layers) * self._page
        self._memory = torch_memory.settled(self._device)
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._outgoing: Parcel | None = None
        self._kept: dict[Mapping, contextlib.ExitStack] = {}

    def gather(self, blocks: list[int], on_host: bool) -> Parcel:
        """On the host, it overwrites the parcel before it."""
        contents = Contents(len(blocks) * self.block_size, [], on_host or not self._stream)
        if not contents.on_host:
            arena = self._memory.create_arena(contents.size)
            staged = torch_memory.as_bytes(torch_memory.adopt(arena, contents.size, self._device))
            contents.checksums = self._gather_into(staged, blocks)
            return Parcel(contents, arena.share())
        self._outgoing = parcel = Parcel.blank(contents, self._outgoing)
        out = self._on_host(parcel)
        with self._beside_decoding():
            staged = torch.empty_like(out, device=self._device) if self._stream else out
            contents.checksums = self._gather_into(staged, blocks)
            if self._stream:
                out.copy_(staged, non_blocking=True)
        return parcel

    def _gather_into(self, staged: torch.Tensor, blocks: list[int]) -> list[bytes]:
        places = self._places(staged)
        with self._beside_decoding():
            index = torch.tensor(blocks, device=self._device)
            for group, place in zip(self._groups, places, strict=True):
                torch.index_select(group, 0, index, out=place)
        # Of the copy, because a sequence's last block is still being written.
        return self._checksums(places, np.arange(len(blocks)))

    def scatter(self, parcel: Parcel, blocks: list[int]) -> None:
        size = len(blocks) * self.block_size
        if parcel.contents.size != size:
            raise DamagedError(f"{parcel.contents.size} bytes arrived for KV blocks of {size}.")
        if parcel.contents.on_host:
            staged = self._on_host(parcel)
        else:
            staged = torch_memory.as_bytes(
                torch_memory.adopt(self._memory.map_arena(parcel.descriptor, size), size, self._device)
            )
        if self._stream:  # A step that is under way may still write to a block that was freed.
            torch.cuda.synchronize(self._device)
        with self._beside_decoding():
            index = torch.tensor(blocks, device=self._device)
            for group, place in zip(
                self._groups, self._places(staged.to(self._device, non_blocking=True)), strict=True
            ):
                group.index_copy_(0, index, place)
        landed = self._checksums(self._groups, np.array(blocks))
        if wrong := sum(found != sent for found, sent in zip(landed, parcel.contents.checksums, strict=True)):
            raise DamagedError(f"{wrong} of {len(blocks)} KV blocks did not arrive as they were sent.")

    def rest(self) -> None:
        """Give back the host memory that parcels have used."""
        self._outgoing = None
        while self._kept:
            self._kept.popitem()[1].close()

    def _on_host(self, parcel: Parcel) -> torch.Tensor:
        """Its memory stays mapped, and pinned, for the next one."""
        if parcel.mapping not in self._kept:
            self._kept[parcel.mapping] = pinning = contextlib.ExitStack()
            if self._stream:
                from snapserve.memory.cuda import cuda_device

                pinning.enter_context(cuda_device(self._device.index).pinned(parcel.mapping))
        return torch.from_numpy(parcel.data)

    def _places(self, staged: torch.Tensor) -> list[torch.Tensor]:
        rows = staged.view(-1, self.block_size // self._page, self._page).view(torch.int64)
        return list(rows.split([group.shape[1] for group in self._groups], dim=1))

    def _checksums(self, groups: list[torch.Tensor], rows: Numbers) -> list[bytes]:
        starts = [
            group.data_ptr()
            + group.element_size() * (rows[:, None] * group.stride(0) + np.arange(group.shape[1]) * group.stride(1))
            for group in groups
        ]
        addresses = np.concatenate(starts, axis=1).ravel()
        found = self._memory.checksums(addresses, np.full(len(addresses), self._page))
        return [xxhash.xxh3_128_digest(block.tobytes()) for block in found.reshape(len(rows), -1)]

    @contextlib.contextmanager
    def _beside_decoding(self) -> Iterator[None]:
        with torch.inference_mode(), torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            yield
        if self._stream:
            self._stream.synchronize()


def _stacked(layers: list[torch.Tensor]) -> list[torch.Tensor]:
    """As blocks by layers by words: all in one where they lie evenly in one allocation.

    Each call into torch hands the GIL to the engine's thread, and waits to get it back.
    """
    first, steps = layers[0], {b.storage_offset() - a.storage_offset() for a, b in itertools.pairwise(layers)}
    homes = {(layer.untyped_storage().data_ptr(), layer.shape, layer.stride()) for layer in layers}
    if len(homes) == len(steps) == 1 and (step := int(min(steps))) > 0:
        return [first.as_strided((len(first), len(layers), first.shape[1]), (first.stride(0), step, 1))]
    return [layer[:, None] for layer in layers]
