"""Writing an image: data, then index, then manifest, then name."""

import functools
import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import BinaryIO, Self

import numpy as np
import xxhash
from blake3 import blake3
from numpy.typing import NDArray

from snapserve.memory.device import Digests, Progress, no_progress
from snapserve.memory.threads import core_count
from snapserve.snapshot import arrivals, leases, packs
from snapserve.snapshot.manifest import CHUNK, CHUNK_NAME, CHUNK_ROW, FILES, Manifest, image_id
from snapserve.snapshot.store import Store

Read = Callable[[NDArray[np.uint8]], object]
"""Fills a buffer with one chunk. Called from any thread."""


@dataclass(frozen=True)
class Snapshot:
    """What a snapshot did."""

    id: str
    name: str
    size: int
    """Bytes in the image."""
    bytes_read: int
    """Bytes read from the checkpoint, or copied out of the module."""
    bytes_added: int
    """Bytes of chunks that the store did not have."""


class ImageWriter:
    """Holds a lease on every pack that it writes or counts on, until it is closed."""

    def __init__(
        self, store: Store, progress: Progress = no_progress, threads: int | None = None, private: bool = False
    ) -> None:
        """If `private`, only this user can read the packs and the manifest that it writes."""
        store.create()
        self._store, self._progress, self._private = store, progress, private
        self._index = packs.ChunkIndex(packs.list_packs(store))
        self._leases: dict[int, BinaryIO | None] = {}
        self._seen: set[bytes] = set()
        self._pack: packs.NewPack | None = None
        self._writes: deque[Future[None]] = deque()
        self._threads = threads or max(core_count(), 4)
        self._pool = ThreadPoolExecutor(self._threads, "snapserve-write")
        self._held = ExitStack()
        self.bytes_read = self.bytes_added = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._held.close()

    def add(self, chunks: Iterable[tuple[int, Read]]) -> np.ndarray:
        """Store chunks, given by size and reader, in order. Returns their manifest rows."""
        rows = bytearray()
        hashing: deque[Future[tuple[bytes, bytes, memoryview]]] = deque()

        def settle(keep: int) -> None:
            while len(hashing) > keep:
                name, checksum, data = hashing.popleft().result()
                rows.extend(name + checksum)
                self.put(name, data)
                self.bytes_read += len(data)
                self._progress(len(data))

        for size, read in chunks:
            hashing.append(self._pool.submit(_read_and_hash, size, read))
            settle(2 * self._threads)
        settle(0)
        return np.frombuffer(rows, CHUNK_ROW)

    def add_bytes(self, data: bytes) -> np.ndarray:
        pieces = [np.frombuffer(data[at : at + CHUNK], np.uint8) for at in range(0, len(data), CHUNK)]
        return self.add((len(piece), functools.partial(np.copyto, src=piece)) for piece in pieces)

    def keep(self, names: Digests) -> NDArray[np.bool_]:
        """Count on chunks without reading them. Says which of them the store has."""
        pack, _ = self._index.find(names)
        present = [number for number in np.unique(pack).tolist() if self._lease(number)]
        return np.isin(pack, present)

    def commit(self, manifest: Manifest, name: str, origin: str | None = None, encoded: bytes = b"") -> Snapshot:
        """A manifest that came `encoded` keeps its id, and the fields that this release does not know."""
        self.flush()
        encoded = encoded or manifest.encode()
        image = image_id(encoded)
        path = self._store.images / image
        # Replacing a sound manifest would void the leases on it.
        with self._store.lock("manifest", image):
            file = leases.lease(path)
            if file is None or self._held.enter_context(file).read() != encoded:
                arrival = arrivals.of_image(self._store, image)
                draft = leases.Draft(self._store.scratch, arrival.manifest(image) if arrival else None, self._private)
                self._held.callback(draft.close)
                draft.write(0, encoded)
                draft.publish(path)
        # The name of a `files` image expires, and whoever has just stored it needs time to lease it.
        self._store.set_name(name, image, origin, renew=manifest.header.kind == FILES)
        return Snapshot(image, name, manifest.size, self.bytes_read, self.bytes_added)

    def _lease(self, pack: int) -> BinaryIO | None:
        if pack >= 0 and pack not in self._leases:
            # A pack that gc has claimed counts as gone, so gc never makes a writer wait.
            file = leases.lease(self._index.packs[pack], wait=False)
            if file:
                self._held.enter_context(file)
            self._leases[pack] = file if file and packs.index_of(self._index.packs[pack]).exists() else None
        return self._leases.get(pack)

    def put(self, name: bytes, data: memoryview, on_written: Callable[[int, int], None] | None = None) -> None:
        """Store a chunk under its BLAKE3. `on_written` gets a descriptor and an offset, good until closing."""
        if name in self._seen:
            return
        self._seen.add(name)
        (pack,), (offset,) = self._index.find(np.frombuffer(name, CHUNK_NAME))
        write: Callable[[int, memoryview], None]
        if file := self._lease(int(pack)):
            write, descriptor = functools.partial(_compare_or_repair, file), file.fileno()
        else:
            if self._pack and self._pack.size + len(data) > packs.PACK_SIZE:
                self.flush()
            if self._pack is None:
                self._pack = packs.NewPack(self._store, self._private)
                self._held.callback(self._pack.close)
            write, descriptor = self._pack.write, self._pack.descriptor
            offset = self._pack.reserve(name, len(data))
            self.bytes_added += len(data)

        def store() -> None:
            write(int(offset), data)
            if on_written:
                on_written(descriptor, int(offset))

        self._writes.append(self._pool.submit(store))
        self._finish_writes(2 * self._threads)

    def _finish_writes(self, keep: int) -> None:
        while len(self._writes) > keep:
            self._writes.popleft().result()

    def flush(self) -> None:
        """Make every chunk added so far durable and findable."""
        self._finish_writes(0)
        if self._pack:
            self._pack.publish()
            self._pack = None


def _read_and_hash(size: int, read: Read) -> tuple[bytes, bytes, memoryview]:
    buffer = np.empty(size, np.uint8)
    read(buffer)
    return blake3(buffer.data).digest(), xxhash.xxh3_128_digest(buffer.data), buffer.data


def _compare_or_repair(pack: BinaryIO, offset: int, data: memoryview) -> None:
    """Share a stored chunk only if its bytes are right. Rewriting it in place mends every image that has it."""
    stored = np.empty(len(data), np.uint8)
    try:
        if os.preadv(pack.fileno(), [stored.data], offset) == len(data) and np.array_equal(stored, data):
            return
    except OSError:
        pass
    with open(f"/proc/self/fd/{pack.fileno()}", "r+b", buffering=0) as file:
        leases.write_at(file.fileno(), offset, data)
        os.fsync(file.fileno())
