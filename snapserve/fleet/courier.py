"""Carrying KV blocks from one engine to another, in batches that fit the link."""

import math
import time

from snapserve.errors import InputError
from snapserve.fleet.port import LocalPort, Port
from snapserve.migration import messages
from snapserve.migration.messages import Description, Keys
from snapserve.migration.parcel import BATCH
from snapserve.migration.ranks import Ranks, differences
from snapserve.units import some_of

_BATCH_SECONDS = 0.2


def most_blocks(engine: Description) -> int:
    return max(BATCH // max(*engine.block_sizes, 1), 1)


def check_same(ours: messages.Facts, theirs: messages.Facts) -> None:
    if fields := differences(ours, theirs):
        raise InputError(f"they differ in {some_of(fields)}")


class Courier:
    def __init__(self, source: LocalPort, destination: Port, theirs: Description, ours: Description) -> None:
        check_same(theirs.facts, ours.facts)
        self.source, self.destination, self.obstacle = source, destination, theirs.obstacle or ours.obstacle
        self.block_size, self.most = sum(theirs.block_sizes), most_blocks(theirs)
        self.owed: dict[bytes, tuple[int, int]] = {}
        """Reserved and not yet copied: each one's place at the source and at the destination."""
        self.bytes_moved = 0
        self.rate: float | None = None
        """Set once a batch has been long enough to tell."""
        self._batch = 1 if destination.is_remote else self.most

    async def reserve(self, blocks: dict[bytes, int], spares: bool = False) -> bool:
        """Make room for those of the source's `blocks` that the destination lacks. False if some found none."""
        places: list[int | None] = await self.destination.ask(messages.Reserve(list(blocks), spares), list[int | None])
        self.owed |= {
            key: (blocks[key], place) for key, place in zip(blocks, places, strict=False) if place is not None
        }
        return len(places) == len(blocks)

    async def carry(self, until: float, to_measure: bool = False) -> Keys:
        """Copy what is owed, in order, for as long as there is time. Returns what has landed."""
        landed: Keys = []
        while self.owed and not (to_measure and self.rate):
            started = time.monotonic()
            fitting = (until - started) * (self.rate or math.inf) / self.block_size
            if not fitting >= 1:
                break
            keys = [key for key, _ in zip(self.owed, range(int(min(self._batch, fitting))), strict=False)]
            theirs, ours = ([self.owed[key][side] for key in keys] for side in (0, 1))
            parcels = await self.source.on_ranks(Ranks.gather, theirs, self.destination.is_remote)
            await self.destination.scatter(parcels, ours)
            for key in keys:
                del self.owed[key]
            landed += keys
            self._learn(len(keys), time.monotonic() - started)
        return landed

    def _learn(self, blocks: int, seconds: float) -> None:
        self.bytes_moved += blocks * self.block_size
        # A short batch shows the link's delay, and not its rate.
        if seconds > _BATCH_SECONDS / 2 or blocks == self.most:
            self.rate = blocks * self.block_size / seconds
            self._batch = min(max(int(blocks * _BATCH_SECONDS / seconds), 1), self.most)
        elif blocks == self._batch:
            self._batch = min(4 * blocks, self.most)
