"""A checkpoint in the store. `docs/format.md` is its specification."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Self

import msgspec
import numpy as np

from snapserve.errors import DamagedError, InputError
from snapserve.memory.host import HOST
from snapserve.memory.pages import trim_heap
from snapserve.migration.adapters import AdapterChanges
from snapserve.migration.kv_buffer import KVBuffer, split
from snapserve.migration.messages import Fingerprint, Keys
from snapserve.migration.rank_messages import BufferContents, Change
from snapserve.snapshot import engine, manifest, removal
from snapserve.snapshot.image import Image, Reader
from snapserve.snapshot.manifest import CHECKPOINT, File, Header, Manifest, Part
from snapserve.snapshot.store import Store, check_name
from snapserve.snapshot.writer import ImageWriter, Snapshot

_RECORD = "checkpoint.json"


class Rank(msgspec.Struct):
    """What a checkpoint records of one rank."""

    checksums: list[bytes] = []
    """One for each key."""
    changes: list[Change] = []
    change_checksums: list[bytes] = []


class Record(msgspec.Struct, kw_only=True):
    """A checkpoint's `checkpoint.json`. The field names are part of the stored format."""

    deployment: str
    source: str
    arguments: list[str]
    folder: str
    share_gpu: bool
    needs_key: bool
    adapters: list[bytes] = []
    """The requests that loaded adapters by their paths, in a checkpoint that has no `files`."""
    files: dict[str, str] | None = None
    """As in `Warm`. None in a checkpoint of release 1, which has only the paths."""
    loaded_adapters: AdapterChanges = {}
    facts: Fingerprint
    ranks: list[Rank]
    keys: Keys = []
    """The coldest first."""
    prefixes: list[int] = []
    """The gateways' hashes of the prompts that they had sent to the replica."""


class Writer:
    """Writes one checkpoint to the store. Its calls block, and must not overlap."""

    def __init__(self, store: Store, name: str, record: Record) -> None:
        check_name(name)
        if taken := engine.open_named(store, name):
            with taken:
                if taken.header.kind != CHECKPOINT:
                    raise InputError(f"{name} is the name of a model's image. Give the checkpoint another --name.")
        self._store = store
        self._name = name
        self._record = record
        self._writer = ImageWriter(store, private=True)
        self._blobs: dict[str, list[int]] = {}
        self._rows: dict[str, list[np.ndarray]] = {}

    def close(self) -> None:
        self._writer.__exit__()
        trim_heap()  # The agent lives long, and would keep what the blocks have passed through.

    def add_blocks(self, keys: Keys, buffers: list[KVBuffer]) -> None:
        self._record.keys += keys
        for number, (rank, buffer) in enumerate(zip(self._record.ranks, buffers, strict=True)):
            rank.checksums += buffer.contents.checksums
            self._add(f"kv{number}", buffer, [buffer.contents.size // len(keys)] * len(keys))

    def add_changes(self, buffers: list[KVBuffer]) -> None:
        for number, (rank, buffer) in enumerate(zip(self._record.ranks, buffers, strict=True)):
            rank.changes = buffer.contents.changes
            rank.change_checksums = buffer.contents.checksums
            self._add(f"changes{number}", buffer, [size for _, _, size in rank.changes])

    def _add(self, part: str, buffer: KVBuffer, blobs: list[int]) -> None:
        data = buffer.data.copy()  # The writer's threads may outlast a failed call.
        pieces = split(data, manifest.cut(blobs)[2].tolist())
        rows = self._writer.add((len(piece), functools.partial(np.copyto, src=piece)) for piece in pieces)
        self._blobs.setdefault(part, []).extend(blobs)
        self._rows.setdefault(part, []).append(rows)

    def commit(self, bases: list[str]) -> Snapshot:
        record = msgspec.json.encode(self._record)
        old = self._store.lookup(self._name)
        parts = [Part(name, blobs, []) for name, blobs in self._blobs.items()]
        rows = [*itertools.chain(*self._rows.values()), self._writer.add_bytes(record)]
        header = Header(CHECKPOINT, parts, [File(_RECORD, len(record), CHECKPOINT)], bases=bases)
        stored = self._writer.commit(Manifest(header, np.concatenate(rows)), self._name)
        if old:
            removal.delete_if_unused(self._store, old.image)
        return stored


class Checkpoint:
    """A stored checkpoint, open for reading."""

    def __init__(self, image: Image) -> None:
        """It takes over the lease on `image`."""
        with contextlib.ExitStack() as undo:
            self.image = undo.enter_context(image)
            if image.header.kind != CHECKPOINT:
                raise InputError(f"Image {image.id[:12]} is not a checkpoint. Serve a model with `snapserve warm`.")
            try:
                with image.reader(None) as reader:
                    self.record = msgspec.json.decode(reader.blob(0).data, type=Record)
            except DamagedError as damage:
                raise DamagedError(f"{damage.cause} Take another checkpoint.") from None
            self._held = undo.pop_all()
        self._readers: dict[str, Reader] = {}
        self._buffers: dict[str, KVBuffer] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    @property
    def changes(self) -> str | None:
        """A hash of its changed weights, if it has any."""
        parts = [part for part in self.image.header.parts if part.name.startswith("changes")]
        is_changed = any(rank.changes for rank in self.record.ranks)
        listing = msgspec.json.encode([rank.changes for rank in self.record.ranks])
        rows = b"".join(self.image.manifest.chunks(part).rows.tobytes() for part in parts)
        return manifest.image_id(listing + rows) if is_changed else None

    def blocks(self, numbers: list[int]) -> list[KVBuffer]:
        """Read these blocks, into one buffer for each rank. The next call overwrites the buffers."""
        return [
            self._read(f"kv{number}", numbers, BufferContents(0, [rank.checksums[n] for n in numbers], True))
            for number, rank in enumerate(self.record.ranks)
        ]

    def changed_weights(self) -> Iterator[KVBuffer]:
        for number, rank in enumerate(self.record.ranks):
            contents = BufferContents(0, rank.change_checksums, True, rank.changes)
            yield self._read(f"changes{number}", list(range(len(rank.changes))), contents)

    def _read(self, name: str, blobs: list[int], contents: BufferContents) -> KVBuffer:
        if name not in self._readers:
            self._readers[name] = self._held.enter_context(self.image.reader(self.image.manifest.part(name)))
        reader = self._readers[name]
        spans = np.searchsorted(reader.chunks.blob, [blobs, [blob + 1 for blob in blobs]]).T
        which = np.array([chunk for start, end in spans.tolist() for chunk in range(start, end)], np.int64)
        sizes = reader.chunks.size[which]
        contents.size = int(sizes.sum())
        buffer = KVBuffer.blank(contents, self._buffers.get(name))
        self._buffers[name] = buffer
        try:
            reader.fill(HOST, which, buffer.mapping.address + np.cumsum(sizes) - sizes)
        except DamagedError:
            raise DamagedError(f"Checkpoint {self.image.id[:12]} is damaged, in {name}. Take another.") from None
        return buffer
