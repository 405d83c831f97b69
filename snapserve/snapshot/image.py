"""An open image: reading its chunks into memory, verified."""

import contextlib
import io
import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from snapserve import metrics
from snapserve.errors import DamagedError, NotFoundError
from snapserve.memory import limits
from snapserve.memory.device import Extents, Numbers, Progress, Readable, Target, no_progress
from snapserve.memory.files import DataFile
from snapserve.memory.host import HOST
from snapserve.memory.pages import PAGE
from snapserve.memory.windows import in_pages
from snapserve.snapshot import arrivals, leases, manifest
from snapserve.snapshot.manifest import CHUNK, Chunks, Manifest, Part
from snapserve.snapshot.packs import ChunkIndex, list_packs
from snapserve.snapshot.store import Store
from snapserve.units import some_of

_ATTEMPTS = 4
_BATCH = 64
_FEW_PACKS = 64


def read_manifest(store: Store, image: str) -> Manifest | None:
    """A manifest without a lease, for listings. None if the image has just been removed."""
    try:
        return manifest.decode((store.images / image).read_bytes(), image)
    except FileNotFoundError:
        return None


def aligned_buffer(size: int) -> NDArray[np.uint8]:
    """Host memory that O_DIRECT can read into."""
    raw = np.empty(size + PAGE, np.uint8)
    start = -raw.ctypes.data % PAGE
    return raw[start : start + size]


class Image:
    """While it is open, neither `rm` nor `gc` takes anything that it needs. It may still be arriving."""

    def __init__(self, store: Store, image: str, unwanted: threading.Event | None = None) -> None:
        """Once `unwanted` is set, a read that waits for chunks to arrive gives up."""
        self.store, self.id, self._unwanted = store, image, unwanted or threading.Event()
        file = leases.lease(store.images / image)
        self._arrival = None if file else arrivals.of_image(store, image)
        if self._arrival:
            file = leases.lease(self._arrival.manifest(image))
        # It may have been stored meanwhile.
        file = file or leases.lease(store.images / image)
        if file is None:
            raise NotFoundError(f"Image {image[:12]} is not in the store {store.root}. Snapshot the model again.")
        self._lease = file
        try:
            self.manifest = manifest.decode(file.read(), image)
        except BaseException:
            file.close()
            raise
        self.header = self.manifest.header

    @classmethod
    def named(cls, store: Store, reference: str) -> Self:
        return cls(store, store.resolve(reference))

    @classmethod
    def unstored(cls, store: Store, image: str, described: Manifest) -> Self:
        """An image whose manifest came from elsewhere. Only those of its chunks that the store has can be read."""
        self = cls.__new__(cls)
        self.store, self.id, self.manifest, self.header = store, image, described, described.header
        self._lease, self._arrival = io.BytesIO(), None
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._lease.close()

    @property
    def arrival(self) -> arrivals.Arrival | None:
        """Set until it is stored."""
        return None if (self.store.images / self.id).exists() else self._arrival

    @property
    def tier(self) -> str:
        """Where a load that begins now reads it from."""
        return "network" if self.arrival else "store"

    @contextlib.contextmanager
    def reader(self, part: Part | None) -> Iterator["Reader"]:
        """Open the packs of one part, or with None those of the files."""
        chunks = self.manifest.chunks(part)
        if arrival := self.arrival:
            numbers = np.arange(len(chunks.rows))
            with contextlib.closing(arrivals.ArrivingChunks(arrival, chunks.rows["name"], self._unwanted)) as coming:
                yield Reader(self, part, chunks, [coming], 0 * numbers, CHUNK * numbers)
            return
        for attempt in range(1, _ATTEMPTS + 1):
            with contextlib.ExitStack() as held:
                index = ChunkIndex(list_packs(self.store), chunks.rows["name"])
                pack, offset = index.find(chunks.rows["name"])
                if len(index.packs) > _FEW_PACKS:
                    limits.allow_more_open_files()
                files: list[DataFile] = []
                slot = np.full(len(index.packs) + 1, -1)
                for number in np.flatnonzero(np.bincount(pack[pack >= 0])):
                    if file := leases.lease(index.packs[number]):
                        held.enter_context(file)
                        slot[number] = len(files)
                        files.append(held.enter_context(contextlib.closing(DataFile(file.fileno()))))
                # gc may have moved chunks to a new pack between the listing and the lease.
                if (slot[pack] >= 0).all() or attempt == _ATTEMPTS:
                    yield Reader(self, part, chunks, files, slot[pack], offset)
                    return

    def load(self, part: Part, device: Target, addresses: Numbers, progress: Progress = no_progress) -> None:
        """Put each blob of a part at its address in one allocation, and verify it there."""
        with self.reader(part) as reader:
            reader.fill(device, slice(None), addresses[reader.chunks.blob] + reader.chunks.offset, progress)

    def check(self, part: Part, device: Target, addresses: Numbers) -> None:
        """Verify blobs that are already in memory."""
        chunks = self.manifest.chunks(part)
        self.check_chunks(part, chunks, device, addresses[chunks.blob] + chunks.offset)

    def check_chunks(self, part: Part | None, chunks: Chunks, device: Target, addresses: Numbers) -> None:
        wrong = device.checksums(addresses, chunks.size) != chunks.rows["checksum"]
        if wrong.any():
            raise self.damage(part, chunks.blob[wrong], "does not match its hash")

    def damage(self, part: Part | None, blobs: Numbers, cause: str) -> DamagedError:
        metrics.FAILURES.add(1, "damage", home=self.store.root)
        owners = some_of(self.manifest.owners(part, set(blobs.tolist())))
        return DamagedError(
            f"Image {self.id[:12]} is damaged: the data of {owners} {cause}. Snapshot the model again to repair it."
        )

    def write_files(self, folder: Path, role: str = "model") -> None:
        """Write the files of one role: by default the model's config, tokenizer and the like."""
        paths = {blob: folder / file.path for blob, file in enumerate(self.header.files) if file.role == role}
        with self.reader(None) as reader:
            for path, chunks in zip(paths.values(), reader.chunks_of_each(paths), strict=True):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as output:
                    output.writelines(chunks)


class Reader:
    def __init__(
        self, image: Image, part: Part | None, chunks: Chunks, files: Sequence[Readable], file: Numbers, offset: Numbers
    ) -> None:
        self._image, self._part, self.chunks = image, part, chunks
        self._files, self._file, self._offset = files, file, offset

    def fill(
        self,
        device: Target,
        which: np.ndarray | slice,
        addresses: Numbers,
        progress: Progress = no_progress,
        apart: bool = False,
    ) -> None:
        """Copy some chunks to their addresses, and verify them there. Blobs lying `apart` have an allocation each."""
        chunks, file = self.chunks[which], self._file[which]
        if (file < 0).any():
            raise self._image.damage(self._part, chunks.blob[file < 0], "is missing from the store")
        allocation = chunks.blob if apart else None
        device.fill(Extents(self._files, file, self._offset[which], chunks.size, addresses, allocation), progress)
        self._image.check_chunks(self._part, chunks, device, addresses)

    def read_unverified(self, chunk: int, out: NDArray[np.uint8]) -> bool:
        """False if the chunk is missing."""
        file = self._file[chunk]
        return bool(
            file >= 0 and self._files[file].read(int(self._offset[chunk]), out.ctypes.data, len(out)) == len(out)
        )

    def blob(self, blob: int) -> NDArray[np.uint8]:
        """One blob, verified, in memory of its own."""
        span = self._span(blob)
        sizes = self.chunks.size[span]
        out = aligned_buffer(int(sizes.sum()))
        self.fill(HOST, span, out.ctypes.data + np.cumsum(sizes) - sizes)
        return out

    def chunks_of_each(self, blobs: Iterable[int]) -> Iterator[Iterator[memoryview]]:
        """Each blob's chunks, verified. Take all of one blob's before the next blob's.

        Small blobs are read together, which is many times faster than reading each.
        """
        spans = [range(span.start, span.stop) for span in map(self._span, blobs)]
        chunks = self._read_in_batches(np.fromiter(itertools.chain.from_iterable(spans), np.int64))
        return (itertools.islice(chunks, len(span)) for span in spans)

    def _read_in_batches(self, chunks: Numbers) -> Iterator[memoryview]:
        for start in range(0, len(chunks), _BATCH):
            batch = chunks[start : start + _BATCH]
            sizes = self.chunks.size[batch]
            padded = in_pages(sizes)
            offsets = np.cumsum(padded) - padded
            out = aligned_buffer(int(padded.sum()))
            self.fill(HOST, batch, out.ctypes.data + offsets)
            for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True):
                yield out.data[offset : offset + size]

    def _span(self, blob: int) -> slice:
        return slice(*np.searchsorted(self.chunks.blob, [blob, blob + 1]).tolist())
