"""Carrying KV blocks from one engine to another, in batches that fit the link."""

import math
import time
from collections.abc import Collection
from typing import NamedTuple

from snapserve.errors import InputError
from snapserve.fleet.port import LocalPort, Port
from snapserve.migration import messages
from snapserve.migration.messages import Description, Keys
from snapserve.migration.parcel import BATCH, OutOfReach
from snapserve.migration.ranks import Ranks, differences
from snapserve.units import some_of

_BATCH_SECONDS = 0.2


def most_blocks(engine: Description) -> int:
    return max(BATCH // max(*engine.block_sizes, 1), 1)


def check_same(ours: messages.Facts, theirs: messages.Facts) -> None:
    if fields := differences(ours, theirs):
        raise InputError(f"they differ in {some_of(fields)}")


class _Debt(NamedTuple):
    origin: int
    place: int
    is_draft: bool
    is_over_draft: bool


class Courier:
    def __init__(self, source: LocalPort, destination: Port, theirs: Description, ours: Description) -> None:
        check_same(theirs.facts, ours.facts)
        self.source, self.destination, self.obstacle = source, destination, theirs.obstacle or ours.obstacle
        self.block_size, self.most = sum(theirs.block_sizes), most_blocks(theirs)
        self.owed: dict[bytes, _Debt] = {}
        """Reserved and not yet copied."""
        self._drafts: dict[int, bytes] = {}
        """By its number at the source, the key of each unfinished block that has landed."""
        self._on_host = destination.is_remote
        self.bytes_moved = 0
        self.rate: float | None = None
        """Set once a batch has been long enough to tell."""
        self._batch = 1 if destination.is_remote else self.most

    async def reserve(self, blocks: dict[bytes, int], spares: bool = False, drafts: Collection[bytes] = ()) -> bool:
        """Make room for those of the source's `blocks` that the destination lacks. False if some found none.

        `drafts` are still being filled. When one comes again, only what has changed in it is sent.
        """
        over = {key: old for key, block in blocks.items() if (old := self._drafts.get(block, key)) != key}
        order = messages.Reserve(list(blocks), spares, over)
        places: list[int | None] = await self.destination.ask(order, list[int | None])
        for (key, block), place in zip(blocks.items(), places, strict=False):
            if place is not None:
                self.owed[key] = _Debt(block, place, key in drafts, key in over)
                self._drafts.pop(block, None)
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
            size = await self._send(debts := [self.owed.pop(key) for key in keys])
            self._drafts |= {debt.origin: key for key, debt in zip(keys, debts, strict=True) if debt.is_draft}
            landed += keys
            self.bytes_moved += size
            if size == len(keys) * self.block_size:
                self._learn(len(keys), time.monotonic() - started)
        return landed

    async def _send(self, debts: list[_Debt]) -> int:
        origins, places, are_drafts, are_over = map(list, zip(*debts, strict=True))
        over = [row for row, is_over in enumerate(are_over) if is_over]
        parcels = await self.source.on_ranks(Ranks.gather, origins, self._on_host, any(are_drafts), over)
        try:
            await self.destination.scatter(parcels, places)
        except OutOfReach:
            self._on_host = True
            return await self._send(debts)
        return sum(parcel.contents.size for parcel in parcels)

    def _learn(self, blocks: int, seconds: float) -> None:
        # A short batch shows the link's delay, and not its rate.
        if seconds > _BATCH_SECONDS / 2 or blocks == self.most:
            self.rate = blocks * self.block_size / seconds
            self._batch = min(max(int(blocks * _BATCH_SECONDS / seconds), 1), self.most)
        elif blocks == self._batch:
            self._batch = min(4 * blocks, self.most)
