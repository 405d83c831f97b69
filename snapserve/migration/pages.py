"""Copying one rank's KV blocks out of its cache and into it, in bulk, and verifying them at the destination."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
import xxhash

from snapserve.errors import DamagedError
from snapserve.memory.device import Digests, Numbers
from snapserve.memory.host import HOST
from snapserve.migration.block_layout import BlockLayout, GroupLayout, StaleBytes
from snapserve.migration.kv_buffer import KVBuffer
from snapserve.migration.rank_messages import BufferContents
from snapserve.migration.staging import Staging

_PIECE = 512  # A token's keys and values in one head, at the usual sizes.
_NO_SUM = 0x5A17_C3E9_0B6D_F241


class KVPages:
    """A KV cache as bytes: for each layer, a row for each block. In a buffer, each block's rows lie together."""

    def __init__(self, layout: BlockLayout) -> None:
        layers = layout.layers
        self._stacks = _stacked([layer.view(torch.int64) for layer in layers])
        self._device = layers[0].device
        self._page = layers[0].shape[1]
        self.block_size = len(layers) * self._page
        self._piece = math.gcd(self._page, _PIECE)
        self._stale = StaleBytes(layout)
        self.staging = Staging(self._device)
        # Ahead of decoding, because streams stand still for the last copy.
        self._stream = torch.cuda.Stream(self._device, priority=-1) if self.staging.is_on_gpu else None
        self._drafts: dict[int, torch.Tensor] = {}
        """For a block that was sent unfinished, the sum of each piece as it was sent."""

    @property
    def zeroes_unfilled(self) -> bool:
        return self._stale.knows_positions

    def synchronize(self) -> None:
        """Wait for the steps that have been started."""
        if self._stream:
            torch.cuda.synchronize(self._device)

    def gather(
        self,
        blocks: list[int],
        on_host: bool,
        as_draft: bool = False,
        over: Sequence[int] = (),
        filled: Mapping[int, int] = {},
        groups: Sequence[int] = (),
    ) -> KVBuffer:
        """Copy blocks out of the cache, into a buffer that the next call overwrites.

        For the rows in `over`, the buffer has only what has changed since their drafts were sent. `filled` gives the
        tokens of each row that is not full, and `groups` each row's cache group if there are several.
        """
        contents = BufferContents(len(blocks) * self.block_size, [], on_host or not self._stream)
        is_in_place = not (contents.on_host and (self._stream or over))
        with self._beside_decoding():
            if is_in_place and contents.on_host:
                buffer, staged = self.staging.host_buffer(contents)
            elif is_in_place:
                buffer, staged = self.staging.gpu_buffer(contents)
            else:
                staged = self.staging.scratch(contents.size)
            self._read(blocks, staged)
            # In the copy, because a step may write to the cache.
            self._stale.zero(staged, groups or [0] * len(blocks), filled)
            # The copy is hashed, because a sequence's last block may still be written.
            contents.checksums = self._checksums(self._stack_views(staged), np.arange(len(blocks)))
            if as_draft or over:
                staged = self._changed_pieces(staged, blocks, over, contents)
            if not is_in_place:
                buffer, out = self.staging.host_buffer(contents)
                self.staging.copy(out, staged)
        return buffer

    def _changed_pieces(
        self, staged: torch.Tensor, blocks: list[int], over: Sequence[int], contents: BufferContents
    ) -> torch.Tensor:
        """Keep only the pieces that differ from the drafts that were sent.

        Comparing sums is enough, because the destination verifies the whole block.
        """
        pieces = self._pieces(staged)
        sums = pieces.sum(1).view(len(blocks), -1)
        if over:
            unknown = torch.full_like(sums[0], _NO_SUM)
            before = torch.stack([self._drafts[b] if row in over else unknown for row, b in enumerate(blocks)])
            index = (sums != before).view(-1).nonzero().view(-1)
            staged = pieces.index_select(0, index).view(-1).view(torch.uint8)
            contents.size = len(staged)
            contents.pieces = index.cpu().numpy().astype("<u4").tobytes()
        self._drafts |= zip(blocks, sums.unbind(), strict=True)
        return staged

    def scatter(self, buffer: KVBuffer, blocks: list[int]) -> None:
        """Copy a buffer into these blocks of the cache, and verify them there."""
        contents = buffer.contents
        whole = len(blocks) * self.block_size
        changed = np.frombuffer(contents.pieces or b"", "<u4").astype(np.int64)
        size = whole if contents.pieces is None else len(changed) * self._piece
        if contents.size != size or changed.max(initial=0) >= whole // self._piece:
            raise DamagedError(f"The {contents.size} bytes that arrived do not fit KV blocks of {whole}.")
        staged = self.staging.arrived(buffer)
        self.synchronize()  # A step that is under way may still write to a block that was freed.
        with self._beside_decoding():
            if staged.device != self._device:
                is_whole = contents.pieces is None
                out = self.staging.scratch(size) if is_whole else torch.empty_like(staged, device=self._device)
                staged = self.staging.copy(out, staged)
            if contents.pieces is not None:
                arrived = staged
                staged = self.staging.scratch(whole)
                self._read(blocks, staged)
                if size:
                    self._pieces(staged).index_copy_(0, self._index(changed), self._pieces(arrived))
            index = self._index(blocks)
            for stack, view in zip(self._stacks, self._stack_views(staged), strict=True):
                stack.index_copy_(0, index, view)
            written = self._checksums(self._stacks, np.array(blocks))
        wrong = sum(found != sent for found, sent in zip(written, contents.checksums, strict=True))
        if wrong:
            raise DamagedError(f"{wrong} of {len(blocks)} KV blocks did not arrive as they were sent.")

    def free_buffers(self) -> None:
        """Free the memory that buffers have used."""
        self.staging.close()
        self.staging = Staging(self._device)
        self._drafts = {}

    def _read(self, blocks: list[int], staged: torch.Tensor) -> None:
        index = self._index(blocks)
        for stack, view in zip(self._stacks, self._stack_views(staged), strict=True):
            torch.index_select(stack, 0, index, out=view)

    def _index(self, numbers: list[int] | Numbers) -> torch.Tensor:
        return torch.as_tensor(numbers).to(self._device, non_blocking=True)

    def _pieces(self, staged: torch.Tensor) -> torch.Tensor:
        return staged.view(-1, self._piece).view(torch.int64)

    def _stack_views(self, staged: torch.Tensor) -> list[torch.Tensor]:
        """Views of a buffer, one for each stack of layers."""
        rows = staged.view(-1, self.block_size // self._page, self._page).view(torch.int64)
        return list(rows.split([stack.shape[1] for stack in self._stacks], dim=1))

    def _checksums(self, stacks: list[torch.Tensor], rows: Numbers) -> list[bytes]:
        starts = [
            stack.data_ptr()
            + stack.element_size() * (rows[:, None] * stack.stride(0) + np.arange(stack.shape[1]) * stack.stride(1))
            for stack in stacks
        ]
        addresses = np.concatenate(starts, axis=1).ravel()
        sizes = np.full(len(addresses), self._page)
        if self._stream:  # In torch's memory, because freeing the driver's would wait for decoding.
            table = self._index(np.stack([addresses, sizes], axis=1))
            self.staging.gpu.start_checksums(table.data_ptr(), len(table), self._stream.cuda_stream)
        found: Digests | Numbers = table.cpu().numpy() if self._stream else HOST.checksums(addresses, sizes)
        return [xxhash.xxh3_128_digest(block.tobytes()) for block in found.reshape(len(rows), -1)]

    @contextlib.contextmanager
    def _beside_decoding(self) -> Iterator[None]:
        with torch.inference_mode(), torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            yield
        if self._stream:
            self._stream.synchronize()


def load_kernels(device: torch.device) -> None:
    """Run each copy kernel once. CUDA loads a kernel at its first use, and decoding stands still meanwhile."""
    layers = list(torch.zeros(2, 32, 4096, dtype=torch.uint8, device=device))
    pages = KVPages(BlockLayout(layers, [GroupLayout([0, 1], torch.arange(4096, device="cpu") // 256)]))
    pages.staging.room = 0
    for blocks in ([0, 1], list(range(32))):
        pages.scatter(pages.gather(blocks, True, as_draft=True, filled=dict.fromkeys(blocks, 1)), blocks)
        pages.scatter(pages.gather([*blocks[1:], 0], True, over=[0], filled={0: 2}), blocks)
    pages.free_buffers()


def _stacked(layers: list[torch.Tensor]) -> list[torch.Tensor]:
    """View the layers as tensors of blocks by layers by words: as one, if they lie evenly in one allocation.

    Fewer tensors are faster, because each call into torch hands the GIL to the engine's thread, and waits to get it
    back.
    """
    first = layers[0]
    steps = {b.storage_offset() - a.storage_offset() for a, b in itertools.pairwise(layers)}
    layouts = {(layer.untyped_storage().data_ptr(), layer.shape, layer.stride()) for layer in layers}
    if len(layouts) == 1 and len(steps) == 1 and min(steps) > 0:
        step = int(min(steps))
        return [first.as_strided((len(first), len(layers), first.shape[1]), (first.stride(0), step, 1))]
    return [layer[:, None] for layer in layers]
