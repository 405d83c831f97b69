"""Copying one rank's KV blocks out of its cache and into it, in bulk, verified where they land."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
import xxhash

from snapserve.errors import DamagedError
from snapserve.memory import torch_memory
from snapserve.memory.device import Device, Numbers
from snapserve.memory.host import HOST
from snapserve.migration.messages import Contents
from snapserve.migration.parcel import Parcel


class Pages:
    """A KV cache as bytes: for each layer, a row for each block. In a parcel, each block's rows lie together."""

    def __init__(self, layers: list[torch.Tensor]) -> None:
        self._layers, self._device = [layer.view(torch.int64) for layer in layers], layers[0].device
        self._sizes = [layer.shape[1] for layer in layers]
        self.block_size = sum(self._sizes)
        self._memory = torch_memory.settled(self._device)
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None

    def gather(self, blocks: list[int], on_host: bool) -> Parcel:
        contents = Contents(len(blocks) * self.block_size, [], on_host or not self._stream)
        if not contents.on_host:
            arena = self._memory.create_arena(contents.size)
            staged = self._as_bytes(torch_memory.adopt(arena, contents.size, self._device))
            contents.checksums = self._gather_into(staged, blocks)
            return Parcel(contents, arena.share())
        parcel = Parcel.blank(contents)
        with parcel.opened() as data, self._beside_decoding():
            out = torch.from_numpy(data)
            staged = torch.empty_like(out, device=self._device) if self._stream else out
            contents.checksums = self._gather_into(staged, blocks)
            if self._stream:
                out.copy_(staged)
        return parcel

    def _gather_into(self, staged: torch.Tensor, blocks: list[int]) -> list[bytes]:
        columns = self._columns(staged)
        with self._beside_decoding():
            index = torch.tensor(blocks, device=self._device)
            for layer, column in zip(self._layers, columns, strict=True):
                column.copy_(layer.index_select(0, index))
        # Of the copy, because a sequence's last block is still being written.
        return self._checksums(columns, np.arange(len(blocks)))

    def scatter(self, parcel: Parcel, blocks: list[int]) -> None:
        size = len(blocks) * self.block_size
        if parcel.contents.size != size:
            raise DamagedError(f"{parcel.contents.size} bytes arrived for KV blocks of {size}.")
        memory: Device = HOST if parcel.contents.on_host else self._memory
        home = torch.device("cpu") if parcel.contents.on_host else self._device
        staged = self._as_bytes(torch_memory.adopt(memory.map_arena(parcel.descriptor, size), size, home))
        if self._stream:  # A step that is under way may still write to a block that was freed.
            torch.cuda.synchronize(self._device)
        with self._beside_decoding():
            index = torch.tensor(blocks, device=self._device)
            for layer, column in zip(self._layers, self._columns(staged.to(self._device)), strict=True):
                layer.index_copy_(0, index, column)
        landed = self._checksums(self._layers, np.array(blocks))
        if wrong := sum(found != sent for found, sent in zip(landed, parcel.contents.checksums, strict=True)):
            raise DamagedError(f"{wrong} of {len(blocks)} KV blocks did not arrive as they were sent.")

    @staticmethod
    def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    def _columns(self, staged: torch.Tensor) -> list[torch.Tensor]:
        rows = staged.view(-1, self.block_size).view(torch.int64)
        return list(rows.split([layer.shape[1] for layer in self._layers], dim=1))

    def _checksums(self, layers: list[torch.Tensor], rows: Numbers) -> list[bytes]:
        starts, strides = np.array([(layer.data_ptr(), layer.stride(0) * layer.element_size()) for layer in layers]).T
        found = self._memory.checksums((starts + rows[:, None] * strides).ravel(), np.tile(self._sizes, len(rows)))
        return [xxhash.xxh3_128_digest(block.tobytes()) for block in found.reshape(len(rows), -1)]

    @contextlib.contextmanager
    def _beside_decoding(self) -> Iterator[None]:
        with torch.inference_mode(), torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            yield
        if self._stream:
            self._stream.synchronize()
