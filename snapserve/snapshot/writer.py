"""Writing an image: data, then index, then manifest, then name."""

import functools
import os
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import BinaryIO, Self

import numpy as np
import xxhash
from blake3 import blake3
from numpy.typing import NDArray

from snapserve.memory.device import Digests, Progress, no_progress
from snapserve.memory.pages import round_up
from snapserve.memory.threads import core_count
from snapserve.snapshot import arrivals, leases, packs
from snapserve.snapshot.manifest import CHUNK, CHUNK_NAME, CHUNK_ROW, FILES, Manifest, image_id
from snapserve.snapshot.packs import NamedChunk
from snapserve.snapshot.store import Store

Read = Callable[[NDArray[np.uint8]], object]
"""Fills a buffer with one chunk. Called from any thread."""
Location = tuple[int, int]
"""The descriptor of a chunk's pack, and its offset there."""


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
                if name not in self._seen:
                    self._seen.add(name)
                    self.put([(name, data)])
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

    def put(
        self,
        chunks: Sequence[NamedChunk],
        on_written: Callable[[list[Location]], None] | None = None,
        verify: Callable[[], None] | None = None,
    ) -> None:
        """Store a few chunks in the background. Each chunk may be given only once.

        `verify` runs first, for names that the caller has not computed from the bytes. If it raises, none is stored.
        `on_written` gets each chunk's location, which is good until this writer is closed.
        """
        if self._pack and self._pack.size + sum(round_up(len(data)) for _, data in chunks) > packs.PACK_SIZE:
            self.flush()
        numbers, offsets = self._index.find(np.frombuffer(b"".join(name for name, _ in chunks), CHUNK_NAME))
        locations: list[Location] = []
        writes: list[Callable[[], None]] = [verify] if verify else []
        new: list[NamedChunk] = []
        start = self._pack.size if self._pack else 0
        for (name, data), number, offset in zip(chunks, numbers.tolist(), offsets.tolist(), strict=True):
            if file := self._lease(number):
                locations.append((file.fileno(), offset))
                writes.append(functools.partial(_compare_or_repair, file, offset, data))
            else:
                pack = self._open_pack()
                locations.append((pack.descriptor, pack.reserve(len(data))))
                new.append((name, data))
                self.bytes_added += len(data)
        if new:
            writes.append(functools.partial(self._open_pack().write, start, new))

        def store() -> None:
            for write in writes:
                write()
            if on_written:
                on_written(locations)

        self._writes.append(self._pool.submit(store))
        self.finish_writes(2 * self._threads)

    def _open_pack(self) -> packs.NewPack:
        if self._pack is None:
            self._pack = packs.NewPack(self._store, self._private)
            self._held.callback(self._pack.close)
        return self._pack

    def finish_writes(self, keep: int) -> None:
        """Wait until no more than `keep` of the calls to `put` are unfinished."""
        while len(self._writes) > keep:
            self._writes.popleft().result()

    def flush(self) -> None:
        """Make every chunk added so far durable and findable."""
        self.finish_writes(0)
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
