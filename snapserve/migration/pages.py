"""Copying one rank's KV blocks out of its cache and into it, in bulk, verified where they land."""

import contextlib
import itertools
import math
import secrets
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import xxhash

from snapserve.errors import DamagedError, SnapserveError
from snapserve.memory import torch_memory
from snapserve.memory.device import Arena, Digests, Numbers
from snapserve.memory.host import HOST
from snapserve.memory.pages import Mapping, round_up
from snapserve.migration.messages import Contents
from snapserve.migration.parcel import BATCH, OutOfReach, Parcel

_PIECE = 512  # A token's keys and values in one head, at the usual sizes.


class Pages:
    """A KV cache as bytes: for each layer, a row for each block. In a parcel, each block's rows lie together."""

    def __init__(self, layers: list[torch.Tensor]) -> None:
        self._groups, self._device = _stacked([layer.view(torch.int64) for layer in layers]), layers[0].device
        self._page = layers[0].shape[1]
        self.block_size, self._piece = len(layers) * self._page, math.gcd(self._page, _PIECE)
        self._stream = None
        if self._device.type == "cuda":
            from snapserve.memory.cuda import cuda_device

            # Ahead of decoding, because streams stand still for the last copy.
            self._gpu, self._stream = cuda_device(self._device.index), torch.cuda.Stream(self._device, priority=-1)
        self._outgoing: Parcel | None = None
        self._shared: tuple[str, Arena, torch.Tensor] | None = None
        self._mapped: dict[str, torch.Tensor] = {}
        self._kept: dict[Mapping, contextlib.ExitStack] = {}
        self._drafts: dict[int, Numbers] = {}
        """For a block that was sent unfinished, the sum of each piece as it was sent."""

    def gather(self, blocks: list[int], on_host: bool, as_draft: bool = False, over: Sequence[int] = ()) -> Parcel:
        """It overwrites the parcel before it. Of the rows in `over`, it has only what their drafts lack."""
        contents = Contents(len(blocks) * self.block_size, [], on_host or not self._stream)
        if contents.on_host:
            self._outgoing = parcel = Parcel.blank(contents, self._outgoing)
            out = self._on_host(parcel)
        else:
            contents.arena, arena, out = self._arena(contents.size)
            parcel, out = Parcel(contents, arena.share()), out[: contents.size]
        with self._beside_decoding():
            staged = out if out.device == self._device else torch.empty_like(out, device=self._device)
            self._read(blocks, staged)
            # Of the copy, because a sequence's last block may still be written.
            contents.checksums = self._checksums(self._places(staged), np.arange(len(blocks)))
            if as_draft or over:
                staged = self._news(staged, blocks, over, contents)
            if staged is not out:
                out[: len(staged)].copy_(staged, non_blocking=True)
        return parcel

    def _news(self, staged: torch.Tensor, blocks: list[int], over: Sequence[int], contents: Contents) -> torch.Tensor:
        """A sum is enough, because the destination verifies the whole block."""
        pieces = self._pieces(staged)
        sums = pieces.sum(1).cpu().numpy().reshape(len(blocks), -1)
        is_new = np.ones(sums.shape, bool)
        for row, block in enumerate(blocks):
            if row in over:
                is_new[row] = sums[row] != self._drafts[block]
            self._drafts[block] = sums[row]
        if is_new.all():
            return staged
        contents.size, contents.pieces = int(is_new.sum()) * self._piece, np.packbits(is_new).tobytes()
        return pieces.index_select(0, self._index(np.flatnonzero(is_new))).view(-1).view(torch.uint8)

    def scatter(self, parcel: Parcel, blocks: list[int]) -> None:
        contents, whole = parcel.contents, len(blocks) * self.block_size
        is_new = np.unpackbits(np.frombuffer(contents.pieces, np.uint8))[: whole // self._piece].view(bool)
        if contents.size != (size := int(is_new.sum()) * self._piece if contents.pieces else whole):
            raise DamagedError(f"{contents.size} bytes arrived for KV blocks of {size}.")
        arrived = self._on_host(parcel) if contents.on_host else self._on_gpu(parcel)
        if self._stream:  # A step that is under way may still write to a block that was freed.
            torch.cuda.synchronize(self._device)
        with self._beside_decoding():
            staged = arrived.to(self._device, non_blocking=True)
            if contents.pieces:
                news, staged = staged, torch.empty(whole, dtype=torch.uint8, device=self._device)
                self._read(blocks, staged)
                if size:
                    self._pieces(staged).index_copy_(0, self._index(np.flatnonzero(is_new)), self._pieces(news))
            index = self._index(blocks)
            for group, place in zip(self._groups, self._places(staged), strict=True):
                group.index_copy_(0, index, place)
            landed = self._checksums(self._groups, np.array(blocks))
        if wrong := sum(found != sent for found, sent in zip(landed, contents.checksums, strict=True)):
            raise DamagedError(f"{wrong} of {len(blocks)} KV blocks did not arrive as they were sent.")

    def rest(self) -> None:
        """Give back the memory that parcels have used."""
        self._outgoing, self._shared, self._mapped, self._drafts = None, None, {}, {}
        while self._kept:
            self._kept.popitem()[1].close()

    def _read(self, blocks: list[int], staged: torch.Tensor) -> None:
        index = self._index(blocks)
        for group, place in zip(self._groups, self._places(staged), strict=True):
            torch.index_select(group, 0, index, out=place)

    def _index(self, numbers: list[int] | Numbers) -> torch.Tensor:
        return torch.as_tensor(numbers).to(self._device, non_blocking=True)

    def _pieces(self, staged: torch.Tensor) -> torch.Tensor:
        return staged.view(-1, self._piece).view(torch.int64)

    def _arena(self, size: int) -> tuple[str, Arena, torch.Tensor]:
        """One for all parcels, because letting go of an arena makes the whole GPU wait."""
        if self._shared is None or len(self._shared[2]) < size:
            arena = self._gpu.create_arena(size := round_up(size, BATCH))
            self._shared = secrets.token_hex(8), arena, self._as_tensor(arena, size)
        return self._shared

    def _on_gpu(self, parcel: Parcel) -> torch.Tensor:
        if (name := parcel.contents.arena) not in self._mapped:
            size = round_up(parcel.contents.size, BATCH)
            try:
                self._mapped = {name: self._as_tensor(self._gpu.map_arena(parcel.descriptor, size), size)}
            except (SnapserveError, RuntimeError) as error:
                raise OutOfReach(str(error)) from None
        return self._mapped[name][: parcel.contents.size]

    def _as_tensor(self, arena: Arena, size: int) -> torch.Tensor:
        return torch_memory.as_bytes(torch_memory.adopt(arena, size, self._device))

    def _on_host(self, parcel: Parcel) -> torch.Tensor:
        """Its memory stays mapped, and pinned, for the next one."""
        if parcel.mapping not in self._kept:
            self._kept[parcel.mapping] = pinning = contextlib.ExitStack()
            if self._stream:
                pinning.enter_context(self._gpu.pinned(parcel.mapping))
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
        sizes = np.full(len(addresses), self._page)
        if self._stream:  # In torch's memory, because freeing the driver's would wait for decoding.
            table = self._index(np.stack([addresses, sizes], axis=1))
            self._gpu.start_checksums(table.data_ptr(), len(table), self._stream.cuda_stream)
        found: Digests | Numbers = table.cpu().numpy() if self._stream else HOST.checksums(addresses, sizes)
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
