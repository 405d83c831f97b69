"""Copying KV blocks from one engine to another, in batches that fit the link."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Collection, Mapping
from typing import NamedTuple

from snapserve.errors import DamagedError, InputError
from snapserve.migration import block_keys, messages, paths, rank_messages
from snapserve.migration.engine_client import EngineClient
from snapserve.migration.kv_buffer import MOST_ON_HOST, OutOfReach
from snapserve.migration.messages import Description, Keys
from snapserve.migration.ranks import differences
from snapserve.units import some_of

_BATCH_SECONDS = 0.2
_MEASURING_SECONDS = 1
_SHARE_OVER_DRAFT = 1 / 4  # What a block whose draft has been sent counts for in a batch.
_THROTTLE_FACTOR = 1.5  # A copy within one host sleeps after each batch, for so many times as long as the batch took.


def max_blocks(engine: Description, room: int = MOST_ON_HOST) -> int:
    """How many of this engine's blocks fit in one batch of at most `room` bytes."""
    return max(min(room, engine.room) // max(*engine.block_sizes, 1), 1)


def check_same(ours: messages.Fingerprint, theirs: messages.Fingerprint) -> None:
    """Raise InputError unless two engines have the same fingerprint."""
    if fields := differences(ours, theirs):
        raise InputError(f"they differ in {some_of(fields)}")


class _PendingBlock(NamedTuple):
    """A block that has room at the destination, and has not been copied yet."""

    source_block: int
    destination_block: int
    group: int
    is_draft: bool
    is_over_draft: bool
    """The destination has a draft of it, so only what has changed is sent."""
    filled: int | None
    """Its tokens, if it is not full."""


class KVTransfer:
    """Reserves blocks at the destination, and copies the source's blocks into them."""

    def __init__(self, source: EngineClient, destination: EngineClient, theirs: Description, ours: Description) -> None:
        check_same(theirs.fingerprint, ours.fingerprint)
        self.source = source
        self.destination = destination
        self.unsupported_reason = theirs.unsupported_reason or ours.unsupported_reason
        """Why no block can be copied between these engines, if none can."""
        self.block_size = sum(theirs.block_sizes)
        self.max_batch = max_blocks(theirs, ours.room)
        self.sends_unfilled = theirs.zeroes_unfilled
        """Whether the source can send a block that is not full."""
        self.has_recurrent_state = theirs.has_recurrent_state
        self._max_batch_on_host = min(self.max_batch, max_blocks(theirs))
        self.pending: dict[bytes, _PendingBlock] = {}
        """Reserved and not yet copied."""
        self._drafts: dict[int, bytes] = {}
        """By its number at the source, the key of each block of which a draft has been copied."""
        self._on_host = destination.is_remote
        self._local_path = paths.on_one_host(theirs.gpus, ours.gpus)
        self._local_paths_taken: set[str] = set()
        self.host_memory_because: str | None = None
        """Why blocks go through host memory between two GPUs of one host."""
        self.bytes_moved = 0
        self.rate: float | None = None
        """Set once a batch has been long enough to tell."""
        self.is_urgent = False
        """Streams stand still until it is done."""
        self._rates = deque[float](maxlen=3)
        self._batch_size = 1 if destination.is_remote else self.max_batch

    @property
    def paths_taken(self) -> list[str]:
        """The paths that blocks have taken so far."""
        return self.destination.network_paths if self.destination.is_remote else sorted(self._local_paths_taken)

    async def reserve(
        self,
        blocks: dict[bytes, int],
        without_evicting: bool = False,
        drafts: Collection[bytes] = (),
        filled: Mapping[bytes, int] = {},
    ) -> bool:
        """Make room for those of the source's `blocks` that the destination lacks. False if some found none.

        `drafts` are still being filled. When one comes again, only what has changed in it is sent.
        `filled` gives the tokens of each block that is not full.
        """
        over = {key: self._drafts[block] for key, block in blocks.items() if self._drafts.get(block, key) != key}
        command = messages.Reserve(list(blocks), without_evicting, over)
        reserved: list[int | None] = await self.destination.ask(command, list[int | None])
        for (key, block), destination_block in zip(blocks.items(), reserved, strict=False):
            if destination_block is not None:
                is_draft = key in drafts and self.destination.is_remote
                group = block_keys.group_of(key)
                self.pending[key] = _PendingBlock(
                    block, destination_block, group, is_draft, key in over, filled.get(key)
                )
                self._drafts.pop(block, None)
        return len(reserved) == len(blocks)

    async def measure(self, until: float) -> Keys:
        """Copy until the rate is known. The first batches understate it, because their memory is new."""
        copied: Keys = []
        if self.rate is not None:
            return copied
        enough = time.monotonic() + min((until - time.monotonic()) / 8, _MEASURING_SECONDS)
        while batch := await self.copy(until, batches=1):
            copied += batch
            if self.rate is not None and time.monotonic() > enough:
                break
        return copied

    async def copy(self, until: float, batches: float = math.inf, waits: bool = False) -> Keys:
        """Copy the pending blocks in order, for as long as there is time. Returns the keys that were copied.

        With `waits`, blocks are read only once the source has finished the steps that it has started.
        """
        copied: Keys = []
        while self.pending and batches > 0:
            batches -= 1
            started = time.monotonic()
            fitting = (until - started) * (self.rate or math.inf) / self.block_size
            if math.isnan(fitting) or fitting < 1:  # NaN is no time left at an unknown rate.
                break
            # On a GPU, larger batches would slow the decoding beside them.
            limit = self.max_batch if waits and not self._on_host else min(self._batch_size, self._max_batch_on_host)
            keys = self._next_batch(min(limit, fitting))
            batch = [self.pending.pop(key) for key in keys]
            size = await self._send(batch, waits)
            self._drafts |= {block.source_block: key for key, block in zip(keys, batch, strict=True) if block.is_draft}
            copied += keys
            # The first batch to another host opens the connections, and says little about the link.
            is_first = self.destination.is_remote and not self.bytes_moved
            self.bytes_moved += size
            if size == len(keys) * self.block_size and not is_first:
                self._update_rate(len(keys), time.monotonic() - started)
            await self._throttle(time.monotonic() - started, until)
        return copied

    async def _throttle(self, busy: float, until: float) -> None:
        """Sleep between two batches of a copy within one host, if the deadline allows it.

        No link sets the pace there, and at full speed the copy would take a tenth of the GPU's time.
        """
        if self.pending and self.rate and not (self.is_urgent or self.destination.is_remote):
            throttled_seconds = (1 + _THROTTLE_FACTOR) * len(self.pending) * self.block_size / self.rate
            if 2 * throttled_seconds < until - time.monotonic():
                await asyncio.sleep(_THROTTLE_FACTOR * min(busy, _BATCH_SECONDS))

    def _next_batch(self, whole: float) -> Keys:
        """The keys of the next batch, of the size of so many whole blocks. One whose draft was sent counts for less."""
        keys: Keys = []
        for key, block in self.pending.items():
            whole -= _SHARE_OVER_DRAFT if block.is_over_draft else 1
            if whole < 0 or len(keys) == self.max_batch:
                break
            keys.append(key)
        return keys

    async def _send(self, batch: list[_PendingBlock], waits: bool) -> int:
        gather = rank_messages.Gather(
            blocks=[block.source_block for block in batch],
            on_host=self._on_host,
            as_draft=any(block.is_draft for block in batch),
            over=[row for row, block in enumerate(batch) if block.is_over_draft],
            waits=waits,
            filled={row: block.filled for row, block in enumerate(batch) if block.filled is not None},
            groups=[block.group for block in batch],
        )
        try:
            size = await self.source.send(gather, self.destination, [block.destination_block for block in batch])
        except OutOfReach as error:
            self._use_host_memory(f"the destination cannot map the source's GPU memory ({str(error).rstrip('.')})")
            return await self._send(batch, waits)
        except DamagedError:
            # With an IOMMU or PCIe ACS set up wrongly, the driver allows peer access and the reads give wrong bytes.
            if self._on_host or self._local_path != paths.GPU_TO_GPU:
                raise
            self._use_host_memory("blocks arrived damaged from the other GPU")
            return await self._send(batch, waits)
        self._local_paths_taken.add(self._local_path)
        return size

    def _use_host_memory(self, reason: str) -> None:
        self._on_host = True
        self._local_path = paths.HOST_MEMORY
        self.host_memory_because = reason

    def _update_rate(self, blocks: int, seconds: float) -> None:
        """Update the rate and the batch size from a batch that has been copied."""
        # A short batch shows the link's delay, and so only a rate that the link has at least.
        rate = blocks * self.block_size / seconds
        if seconds > _BATCH_SECONDS / 2 or blocks >= self._max_batch_on_host or rate > (self.rate or math.inf):
            self._rates.append(rate)
            self.rate = max(self._rates)
            self._batch_size = min(max(int(self.rate * _BATCH_SECONDS / self.block_size), 1), self.max_batch)
        elif blocks == self._batch_size:
            self._batch_size = min(4 * blocks, self.max_batch)
