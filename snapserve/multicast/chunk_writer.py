"""The disk's side of a fetch: checking the chunks that the store has, and writing those that arrive."""

import functools
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from snapserve.errors import DamagedError
from snapserve.memory.threads import core_count, share_out
from snapserve.multicast.chunk_cache import NOWHERE, ChunkCache
from snapserve.snapshot.arrivals import Board
from snapserve.snapshot.image import aligned_buffer
from snapserve.snapshot.manifest import CHUNK
from snapserve.snapshot.writer import ImageWriter, Location

THREADS = 6
"""Writes to one pack take turns in the kernel, so more threads would gain little."""
_DURABLE_SECONDS = 5  # What a crash loses, where that does not make more than _MOST_PACKS.
_MOST_PACKS = 64


def check_stored(
    cache: ChunkCache, board: Board, stored: list[int], on_damaged: Callable[[int], None], stop: threading.Event
) -> None:
    """Check the BLAKE3 of chunks that the store already has, before a new image shares them."""

    def work(numbers: Iterator[int]) -> None:
        buffer = aligned_buffer(CHUNK)
        for chunk in (stored[number] for number in numbers):
            if stop.is_set():
                return
            location = cache.location(chunk)
            data = buffer[: cache.table.sizes[chunk]].data
            if cache.read(chunk, buffer.ctypes.data) and cache.matches_name(chunk, data):
                board.put(chunk, *location)
            else:
                cache.set_locations([chunk], [NOWHERE])
                on_damaged(chunk)

    share_out(len(stored), core_count(), work)


class PeriodicFlush:
    """Flushes a writer now and then, so that a later fetch goes on from there."""

    def __init__(self, writer: ImageWriter, total: int) -> None:
        self._writer = writer
        self._least = total // _MOST_PACKS
        self._flushed_at = time.monotonic()
        self._unflushed = 0

    def note(self, size: int) -> None:
        self._unflushed += size
        if self._unflushed >= self._least and time.monotonic() - self._flushed_at > _DURABLE_SECONDS:
            self._writer.flush()
            self._flushed_at = time.monotonic()
            self._unflushed = 0


@dataclass(frozen=True)
class ArrivedRun:
    """Chunks that have passed their checksums, and the slots that hold them."""

    chunks: list[int]
    slots: list[int]
    are_names_checked: bool


class ChunkWriter:
    """Checks names and writes, behind the relay.

    A chunk keeps its slot until it is on disk, so a slow disk fills the ring first.
    """

    def __init__(self, cache: ChunkCache, writer: ImageWriter, board: Board) -> None:
        self._cache = cache
        self._writer = writer
        self._board = board
        self.gives_way = False
        """While this is set, one run is written at a time. That leaves the cores and the GIL to the lanes."""
        self._arrivals: queue.SimpleQueue[ArrivedRun | None] = queue.SimpleQueue()

    def add(self, run: ArrivedRun) -> None:
        self._board.put_all(run.chunks, [(self._cache.ring, slot * CHUNK) for slot in run.slots])
        self._arrivals.put(run)

    def end(self) -> None:
        self.gives_way = False
        self._arrivals.put(None)

    def run(self) -> None:
        """Write until `end` is called. Whatever has arrived by then is durable, so a later fetch goes on from there."""
        table = self._cache.table
        flush = PeriodicFlush(self._writer, int(table.sizes.sum()))
        while run := self._arrivals.get():
            pieces = list(map(self._cache.bytes_in, run.slots, run.chunks))
            self._writer.put(
                list(zip(map(table.digest, run.chunks), pieces, strict=True)),
                on_written=functools.partial(self._on_written, run),
                verify=None if run.are_names_checked else functools.partial(self._check_names, run.chunks, pieces),
            )
            if self.gives_way:
                self._writer.finish_writes(0)
            flush.note(sum(map(len, pieces)))
        self._writer.flush()

    def _check_names(self, chunks: list[int], pieces: list[memoryview]) -> None:
        for chunk, data in zip(chunks, pieces, strict=True):
            if not self._cache.matches_name(chunk, data):
                raise DamagedError(
                    f"The data of {self._cache.table.owners(chunk)} matches its checksum but not its BLAKE3, so the "
                    "data or the manifest was forged. It was not stored. Stop the replicas that have started from it."
                )

    def _on_written(self, run: ArrivedRun, locations: list[Location]) -> None:
        self._cache.set_locations(run.chunks, locations)
        self._board.put_all(run.chunks, locations)
        self._cache.release(run.slots)
