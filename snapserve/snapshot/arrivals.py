"""Images that are still coming from other hosts. Other processes here read their chunks as they arrive.

The receiver posts a notice, and holds its exclusive lock until the images are stored or the transfer has failed.
Beside it lie the manifests. A table in shared memory says where each chunk is: in the receiver's ring, or in a pack.
"""

import contextlib
import fcntl
import os
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from snapserve.buffers import neighbours
from snapserve.errors import SnapserveError
from snapserve.memory.device import Digests, Numbers
from snapserve.memory.pages import Mapping as Memory
from snapserve.memory.pages import round_up, view
from snapserve.snapshot import leases
from snapserve.snapshot.manifest import CHUNK, CHUNK_NAME
from snapserve.snapshot.packs import ChunkIndex, list_packs
from snapserve.snapshot.store import Store

_OFFSET_BITS = 44  # A place is a descriptor and an offset in one word, so that nobody sees half of a change.
_ROW = 8 + CHUNK_NAME.itemsize
_SHORTEST_PAUSE = 0.0005
_LONGEST_PAUSE = 0.02


class Sender(msgspec.Struct, frozen=True):
    """Where the chunks come from, for a GPU that reads them there itself."""

    addresses: list[str]
    transfer: str
    images: list[str]


class Notice(msgspec.Struct, frozen=True):
    pid: int
    places: int
    """The descriptor of the table, which has a place for each chunk and then each chunk's name."""
    names: dict[str, str]
    sender: Sender


class Board:
    """The receiver's side. It must be closed before any descriptor that it names."""

    def __init__(self, store: Store, chunks: Digests, images: Mapping[str, tuple[str, bytes]], sender: Sender) -> None:
        """`images` has each name's id and manifest. They appear in that order."""
        store.create()
        _sweep(store)
        path = store.arrivals / uuid.uuid4().hex
        with contextlib.ExitStack() as undo:
            table = os.memfd_create(path.name)
            undo.callback(os.close, table)
            os.ftruncate(table, _ROW * len(chunks))
            leases.write_at(table, 8 * len(chunks), chunks.tobytes())
            self._memory = Memory(8 * len(chunks), table, shared=True)
            self._places = np.frombuffer(view(self._memory.address, 8 * len(chunks)), np.int64)
            notice = Notice(os.getpid(), table, {name: image for name, (image, _) in images.items()}, sender)
            posted = undo.enter_context(contextlib.closing(leases.Draft(store.scratch)))
            fcntl.flock(posted.file, fcntl.LOCK_EX)
            undo.callback(fcntl.flock, posted.file, fcntl.LOCK_UN)  # A forked child may hold the file too.
            undo.callback(_remove, path)
            posted.write(0, msgspec.json.encode(notice))
            posted.move(path)
            for image, manifest in images.values():
                with contextlib.closing(leases.Draft(store.scratch)) as draft:
                    draft.write(0, manifest)
                    draft.move(path.with_suffix(f".{image}"))
            self.close = undo.pop_all().close

    def put(self, chunk: int, descriptor: int, offset: int) -> None:
        """The chunk is verified, and stays at this place until the next call for it."""
        self._places[chunk] = (descriptor + 1) << _OFFSET_BITS | offset

    def put_all(self, chunks: Sequence[int], locations: Sequence[tuple[int, int]]) -> None:
        for chunk, (descriptor, offset) in zip(chunks, locations, strict=True):
            self.put(chunk, descriptor, offset)


def _remove(notice: Path) -> None:
    for path in notice.parent.glob(f"{notice.name}*"):
        path.unlink(missing_ok=True)


def _sweep(store: Store) -> None:
    """Remove what killed receivers have left."""
    for notice in {path.with_suffix("") for path in store.arrivals.iterdir()}:
        if not _is_posted(notice):
            _remove(notice)


def _is_posted(notice: Path) -> bool:
    if file := leases.lease(notice, wait=False):
        file.close()
    return file is None and notice.exists()


@dataclass(frozen=True)
class Arrival:
    store: Store
    path: Path
    notice: Notice

    def manifest(self, image: str) -> Path:
        """The very file that the image will have in the store, so a lease on it lasts."""
        return self.path.with_suffix(f".{image}")

    @property
    def goes_on(self) -> bool:
        return _is_posted(self.path)


def under_way(store: Store) -> Iterator[Arrival]:
    for path in sorted(store.arrivals.glob("[0-9a-f]" * 32)):
        with contextlib.suppress(FileNotFoundError, ValueError):
            arrival = Arrival(store, path, msgspec.json.decode(path.read_bytes(), type=Notice))
            if arrival.goes_on:
                yield arrival


def of_image(store: Store, image: str) -> Arrival | None:
    return next((arrival for arrival in under_way(store) if arrival.manifest(image).exists()), None)


def names(store: Store) -> dict[str, str]:
    return {
        name: image
        for arrival in under_way(store)
        for name, image in arrival.notice.names.items()
        if arrival.manifest(image).exists()
    }


def wait_for(store: Store, reference: str) -> None:
    """Until no image of this name or id is arriving. Whoever changes an image, or builds on it, needs it stored."""
    for arrival in under_way(store):
        named = arrival.notice.names
        if reference in (*named, *named.values()) and (file := leases.lease(arrival.path)):
            file.close()


class ArrivingChunks:
    """Some chunks as one file, in which chunk N lies at N MiB. A read waits until its chunks have come."""

    def __init__(self, arrival: Arrival, chunks: Digests, unwanted: threading.Event) -> None:
        self._arrival, self._chunks, self._unwanted = arrival, chunks, unwanted
        self._lock, self._held = threading.Lock(), contextlib.ExitStack()
        self._descriptors: dict[int, int | None] = {}
        self._stored: tuple[list[int | None], Numbers, Numbers] | None = None
        # Where the receiver's memory is out of reach, as from another container, reads wait for the disk.
        self._places, self._rows = np.zeros(1, np.int64), [0] * len(chunks)
        table = self._theirs(arrival.notice.places)
        if table is not None and arrival.path.name in os.readlink(f"/proc/self/fd/{table}"):
            size = os.fstat(table).st_size
            self._memory = Memory(size, table, shared=True, writable=False)
            whole, count = view(self._memory.address, size), size // _ROW
            self._places, listed = np.frombuffer(whole, np.int64, count), np.frombuffer(whole[8 * count :], CHUNK_NAME)
            order = np.argsort(listed)
            self._rows = order[np.searchsorted(listed, chunks, sorter=order)].tolist()

    def close(self) -> None:
        self._held.close()

    def read(self, offset: int, address: int, size: int) -> int:
        done = 0
        while done < size:
            done += self._read_some(*divmod(offset + done, CHUNK), view(address + done, size - done))
        return size

    def _read_some(self, chunk: int, within: int, out: memoryview) -> int:
        """Read a chunk once it has come, with those that lie right behind it. Returns how much was read."""
        rows = self._rows[chunk : chunk + round_up(within + len(out), CHUNK) // CHUNK]
        pause = _SHORTEST_PAUSE
        while self._stored is None:
            places = self._places[rows].tolist()
            first = places[0]
            if first and (descriptor := self._theirs((first >> _OFFSET_BITS) - 1)) is not None:
                together = neighbours(places, lambda place, following: following == place + CHUNK)[0]
                piece = out[: len(together) * CHUNK - within]
                os.preadv(descriptor, [piece], first % (1 << _OFFSET_BITS) + within)
                # A slot of the ring is used again only after its chunk has been given its place in a pack.
                if self._places[rows[: len(together)]].tolist() == together:
                    return len(piece)
            elif self._unwanted.is_set():
                raise SnapserveError("The image is no longer wanted.")
            elif pause == _LONGEST_PAUSE and not self._arrival.goes_on:
                self._look_in_the_store()
            else:
                time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
        descriptors, pack, offset = self._stored
        if (descriptor := descriptors[pack[chunk]]) is None:
            raise SnapserveError("The transfer of the image ended before all of it had arrived. Fetch it again.")
        piece = out[: CHUNK - within]
        os.preadv(descriptor, [piece], int(offset[chunk]) + within)
        return len(piece)

    def _theirs(self, descriptor: int) -> int | None:
        """Open one of the receiver's files. Once the notice is down, its number may mean another."""
        # Checked first without the lock, because threads that queue for it at every read go one at a time.
        if descriptor not in self._descriptors:
            with self._lock:
                if descriptor not in self._descriptors:
                    self._descriptors[descriptor] = self._open_theirs(descriptor)
        return self._descriptors[descriptor]

    def _open_theirs(self, descriptor: int) -> int | None:
        with contextlib.suppress(OSError):
            own = os.open(f"/proc/{self._arrival.notice.pid}/fd/{descriptor}", os.O_RDONLY | os.O_NONBLOCK)
            self._held.callback(os.close, own)
            if self._arrival.goes_on:
                return own
        return None

    def _look_in_the_store(self) -> None:
        with self._lock:
            if self._stored is None:
                index = ChunkIndex(list_packs(self._arrival.store), self._chunks)
                pack, offset = index.find(self._chunks)
                descriptors: list[int | None] = [None] * (len(index.packs) + 1)
                for number in np.unique(pack[pack >= 0]):
                    if file := leases.lease(index.packs[number]):
                        descriptors[number] = self._held.enter_context(file).fileno()
                self._stored = descriptors, pack, offset
