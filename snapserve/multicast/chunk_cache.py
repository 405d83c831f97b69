"""One transfer's chunks on one host: on disk, in a bounded ring of memory, or still to come."""

import contextlib
import itertools
import os
import threading
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import xxhash
from blake3 import blake3

from snapserve.buffers import neighbours
from snapserve.memory.device import Digests, Numbers
from snapserve.memory.files import DataFile, HugePages
from snapserve.memory.pages import Mapping, view
from snapserve.multicast.bundle import ChunkTable
from snapserve.rpc.peer_connection import FileRange
from snapserve.snapshot import leases
from snapserve.snapshot.manifest import CHUNK
from snapserve.snapshot.packs import ChunkIndex, list_packs
from snapserve.snapshot.store import Store
from snapserve.snapshot.writer import Location

FEWEST_SLOTS = 64
NOWHERE: Location = (-1, 0)
_KEPT = 8
_RUNS_IN_THE_RING = 8


class ChunkMissing(Exception):
    pass


def _lie_end_to_end(one: tuple[FileRange, int], other: tuple[FileRange, int]) -> bool:
    """Whether two chunks do, in their file and in their slots."""
    (first, first_slot), (second, second_slot) = one, other
    return first.size == CHUNK and first.is_followed_by(second) and second_slot == first_slot + 1


class ChunkCache:
    """A slot holds one chunk, and is reused once nobody has it borrowed. Safe to call from several threads."""

    def __init__(self, store: Store, table: ChunkTable, budget: int) -> None:
        self.store = store
        self.table = table
        self.find = table.find
        self.digest = table.digest
        self.is_filling = False
        """While this is set, a chunk that is not here is waited for."""
        self.closing = contextlib.ExitStack()
        self._slots = max(min(budget // CHUNK, len(table)), FEWEST_SLOTS)
        self.longest_run = max(self._slots // _RUNS_IN_THE_RING, 1)
        self.ring = os.memfd_create("snapserve-ring")
        """A file, so that other processes can read a chunk before the disk has it."""
        self.closing.callback(os.close, self.ring)
        os.ftruncate(self.ring, self._slots * CHUNK)
        self._pages = self.closing.enter_context(
            contextlib.closing(HugePages(self.ring, self._slots * CHUNK, is_memfd=True))
        )
        self._memory = Mapping(self._slots * CHUNK, self.ring, shared=True)
        self.closing.callback(self._memory.close)
        self._changed = threading.Condition()
        self._users: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._slot_of: dict[int, int] = {}
        self._chunk_in: dict[int, int] = {}
        self._files: dict[int, DataFile] = {}
        index = ChunkIndex(list_packs(store), table.rows["name"])
        pack, self._offset = index.find(table.rows["name"])
        descriptors = np.full(len(index.packs) + 1, -1)
        for number in np.unique(pack[pack >= 0]):
            if file := leases.lease(index.packs[number]):
                descriptors[number] = self.closing.enter_context(file).fileno()
                self._files[file.fileno()] = self.closing.enter_context(contextlib.closing(DataFile(file.fileno())))
        self._descriptor = descriptors[pack]
        self._pinned: dict[int, Location] = {}
        self._sent_from_files: set[int] = set()

    def add_pinned_copy(self, descriptor: int, names: Digests, offsets: Numbers) -> None:
        """Read these chunks from a file in memory, and not from the store. The cache closes the descriptor."""
        self.closing.callback(os.close, descriptor)
        self._files[descriptor] = DataFile(descriptor)
        for chunk, offset in zip(self.table.numbers_of(names), offsets.tolist(), strict=True):
            self._pinned[chunk] = descriptor, offset

    def on_disk(self) -> np.ndarray:
        """For each chunk, whether the store lists it. It may still be damaged."""
        listed: np.ndarray = self._descriptor >= 0
        return listed

    def address(self, slot: int) -> int:
        return self._memory.address + slot * CHUNK

    def bytes_in(self, slot: int, chunk: int) -> memoryview:
        return view(self.address(slot), int(self.table.sizes[chunk]))

    def borrow_empty(self, count: int, seconds: float) -> list[int]:
        """Borrow empty slots. Gives none while too many are in use, which holds back whoever fills them."""
        with self._changed:
            if not self._changed.wait_for(lambda: len(self._idle) + self._slots - len(self._users) >= count, seconds):
                return []
            # A few chunks stay for the next host. Beyond that the ring grows only while the disk is behind.
            spare = max(len(self._idle) - _KEPT, 0)
            first_new = len(self._users)
            new_count = min(max(count - spare, 0), self._slots - first_new)
            self._users += [1] * new_count
            reused = [self._take_idle() for _ in range(count - new_count)]
        if new_count:
            self._pages.prepare(first_new * CHUNK, new_count * CHUNK)
        return [*reused, *range(first_new, first_new + new_count)]

    def _take_idle(self) -> int:
        slot, _ = self._idle.popitem(last=False)
        self._users[slot] = 1
        chunk = self._chunk_in.pop(slot, None)
        if chunk is not None and self._slot_of.get(chunk) == slot:
            del self._slot_of[chunk]
        return slot

    def release(self, slots: Sequence[int]) -> None:
        with self._changed:
            for slot in slots:
                self._users[slot] -= 1
                if not self._users[slot]:
                    self._idle[slot] = None
            self._changed.notify_all()

    def borrow(self, chunks: Sequence[int], seconds: float) -> list[int]:
        """Borrow the slots of as many of the first chunks as are here, verified. Gives none if the first is not.

        Raises ChunkMissing if the first will not come either.
        """
        first = chunks[0]
        with self._changed:
            self._changed.wait_for(
                lambda: first in self._slot_of or self._descriptor[first] >= 0 or not self.is_filling, seconds
            )
            if slots := [self._slot_of[chunk] for chunk in itertools.takewhile(self._slot_of.__contains__, chunks)]:
                for slot in slots:
                    self._users[slot] += 1
                    self._idle.pop(slot, None)
                return slots
            stored = list(itertools.takewhile(lambda chunk: self._descriptor[chunk] >= 0, chunks))
            if not stored and not self.is_filling:
                raise ChunkMissing
        return self._read_into_slots(stored[: self.longest_run], seconds) if stored else []

    def _read_into_slots(self, chunks: list[int], seconds: float) -> list[int]:
        """Read stored chunks, as far as the first that is damaged."""
        slots = self.borrow_empty(len(chunks), seconds)
        for group in neighbours(zip(map(self._nearest, chunks), slots, strict=False), _lie_end_to_end):
            first, slot = group[0]
            self._read_range(first._replace(size=sum(each.size for each, _ in group)), self.address(slot))
        count = 0
        for chunk, slot in zip(chunks, slots, strict=False):
            data = self.bytes_in(slot, chunk)
            is_sound = self.matches_checksum(chunk, data)
            if not is_sound and chunk in self._pinned:
                is_sound = self.read(chunk, self.address(slot)) and self.matches_checksum(chunk, data)
            if not is_sound:
                self.set_locations([chunk], [NOWHERE])
                self.release(slots[count:])
                break
            count += 1
        self.publish(chunks[:count], slots[:count])
        return slots[:count]

    def _nearest(self, chunk: int) -> FileRange:
        return FileRange(*(self._pinned.get(chunk) or self.location(chunk)), int(self.table.sizes[chunk]))

    def file_ranges(self, chunks: Sequence[int]) -> list[FileRange]:
        """Where the first of these stored chunks lie in memory, so that they can be sent without a slot.

        Only their receiver verifies them. So each is given once, and one that is asked for again goes through a slot.
        """
        ranges = []
        for chunk in chunks:
            found = self._nearest(chunk)
            file = self._files.get(found.descriptor)
            if chunk in self._sent_from_files or not (file and file.is_in_memory(found.offset, found.size)):
                break
            self._sent_from_files.add(chunk)
            ranges.append(found)
        return ranges

    def location(self, chunk: int) -> Location:
        return int(self._descriptor[chunk]), int(self._offset[chunk])

    def read(self, chunk: int, address: int) -> bool:
        """From the disk, unverified. False if it is not there."""
        stored = FileRange(*self.location(chunk), int(self.table.sizes[chunk]))
        self._read_range(stored, address)
        return stored.descriptor >= 0

    def _read_range(self, wanted: FileRange, address: int) -> None:
        if file := self._files.get(wanted.descriptor):
            file.read(wanted.offset, address, wanted.size)
        elif wanted.descriptor >= 0:
            os.preadv(wanted.descriptor, [view(address, wanted.size)], wanted.offset)

    def matches_checksum(self, chunk: int, data: memoryview) -> bool:
        """Compare its XXH3, which finds damage but can be forged."""
        return xxhash.xxh3_128_digest(data) == self.table.checksum(chunk)

    def matches_name(self, chunk: int, data: memoryview) -> bool:
        """Compare its BLAKE3, which takes about ten times as long and cannot be forged."""
        return blake3(data).digest() == self.table.digest(chunk)

    def publish(self, chunks: Sequence[int], slots: Sequence[int]) -> None:
        """Let others borrow slots whose bytes have been verified."""
        with self._changed:
            self._slot_of.update(zip(chunks, slots, strict=True))
            self._chunk_in.update(zip(slots, chunks, strict=True))
            self._changed.notify_all()

    def set_locations(self, chunks: Sequence[int], locations: Sequence[Location]) -> None:
        with self._changed:
            for chunk, (descriptor, offset) in zip(chunks, locations, strict=True):
                self._offset[chunk] = offset
                self._descriptor[chunk] = descriptor
