"""The images that travel together, and the table of their chunks."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from snapserve.errors import DamagedError, InputError, NotFoundError
from snapserve.memory.device import Digests
from snapserve.multicast.messages import Entry
from snapserve.rpc.peer_connection import PeerConnection
from snapserve.snapshot import engine, hub, manifest, process_images
from snapserve.snapshot.image import Image
from snapserve.snapshot.manifest import Header, Manifest
from snapserve.snapshot.store import Store, check_name
from snapserve.snapshot.writer import ImageWriter
from snapserve.units import MIB, format_size, some_of

_ROW = manifest.CHUNK_ROW.itemsize
_NAME = manifest.CHUNK_NAME.itemsize
_LARGEST_MANIFESTS = 1024 * MIB  # A 1 TB image with 250,000 tensors has one of about 100 MB.


@dataclass(frozen=True)
class BundledImage:
    entry: Entry
    encoded: bytes
    manifest: Manifest


class Bundle:
    """A source image comes before its engine images, and those before its process images."""

    def __init__(self, members: list[BundledImage]) -> None:
        self.members = members
        self.entries = [member.entry for member in members]
        self.images = [entry.image for entry in self.entries]

    @property
    def manifests(self) -> bytes:
        return b"".join(member.encoded for member in self.members)

    def narrowed(self, parts: list[str] | None) -> list[tuple[Entry, Manifest]]:
        """With `parts`, only those ranks of the engine images."""
        if parts is None:
            return [(member.entry, member.manifest) for member in self.members]
        found = [
            (member.entry, _with_parts(member.manifest, parts))
            for member in self.members
            if member.manifest.header.kind == "engine" and all(map(member.manifest.part, parts))
        ]
        if not found:
            raise InputError(f"No engine image of {self.entries[0].name} has {some_of(parts, 8)}.")
        return found

    def to_announce(self, store: Store, parts: list[str] | None) -> dict[str, tuple[str, bytes]]:
        """The id and manifest that `commit` will give each name. Whoever finds a source image finds the rest."""
        manifests = {
            entry.name: self._encoded(entry, wanted)
            for entry, wanted in self.narrowed(parts)[::-1]
            # An engine image that the store has is merged with the new one, under an id that is not known yet.
            if wanted.header.kind != "engine" or not store.lookup(entry.name)
        }
        return {name: (manifest.image_id(encoded), encoded) for name, encoded in manifests.items()}

    def commit(self, writer: ImageWriter, store: Store, parts: list[str] | None) -> None:
        for entry, wanted in self.narrowed(parts):
            known = store.lookup(entry.name)
            # What this host knows of an image that it has, such as where to repair it from, stays.
            is_stored = known and known.image == entry.image and _opens(store, entry.image)
            if is_stored and wanted.header.kind != manifest.FILES:  # Committing those again keeps them from `gc`.
                continue
            if wanted.header.kind == "engine":
                engine.change(writer, store, entry.name, functools.partial(engine.with_ranks_of, wanted))
            else:
                writer.commit(wanted, entry.name, entry.origin, self._encoded(entry, wanted))

    def _encoded(self, entry: Entry, wanted: Manifest) -> bytes:
        return wanted.encode() if wanted.header.kind == "engine" else self.members[self.entries.index(entry)].encoded


class ChunkTable:
    """Each chunk of some manifests once, in the order in which a start needs them.

    Files come first, then process images, then engine images, and then the source image.
    """

    def __init__(self, manifests: list[Manifest]) -> None:
        self.manifests = manifests
        processes = [each for each in manifests if each.header.kind == manifest.PROCESS]
        weights = [each for each in manifests[::-1] if each.header.kind != manifest.PROCESS]
        sections = [each.chunks(None) for each in manifests]
        sections += [each.chunks(part) for each in processes for part in each.header.parts]
        rows_before_weights = sum(len(section.rows) for section in sections)
        sections += [each.chunks(part) for each in weights for part in each.header.parts]
        rows = np.concatenate([s.rows for s in sections])
        sizes = np.concatenate([s.size for s in sections])
        self._sorted, first, inverse = np.unique(rows["name"], return_index=True, return_inverse=True)
        if (rows != rows[first][inverse]).any() or (sizes != sizes[first][inverse]).any():
            raise InputError("The manifests give one chunk two sizes or checksums.")
        order = np.argsort(first)
        self.rows = rows[first[order]]
        self.sizes = sizes[first[order]]
        self.compressible = range(int((first < rows_before_weights).sum()))
        """All chunks but those of weights, which hardly shrink."""
        self._number = np.argsort(order)
        self._raw: bytes = self.rows.tobytes()

    def __len__(self) -> int:
        return len(self.rows)

    def digest(self, chunk: int) -> bytes:
        return self._raw[_ROW * chunk : _ROW * chunk + _NAME]

    def checksum(self, chunk: int) -> bytes:
        return self._raw[_ROW * chunk + _NAME : _ROW * (chunk + 1)]

    def find(self, digests: list[bytes]) -> list[int | None]:
        """Each chunk's number, or None if it is not in the table."""
        if not len(self):
            return [None] * len(digests)
        places = self._sorted.searchsorted(np.frombuffer(b"".join(digests), manifest.CHUNK_NAME))
        nearest = self._number.take(places, mode="clip").tolist()
        return [chunk if self.digest(chunk) == digest else None for chunk, digest in zip(nearest, digests, strict=True)]

    def numbers_of(self, names: Digests) -> list[int]:
        """The numbers of chunks that are known to be in the table."""
        numbers: list[int] = self._number[self._sorted.searchsorted(names)].tolist()
        return numbers

    def owners(self, chunk: int) -> str:
        for each in self.manifests:
            for part in (*each.header.parts, None):
                chunks = each.chunks(part)
                if blobs := set(chunks.blob[chunks.rows["name"] == self.rows["name"][chunk]].tolist()):
                    return some_of(each.owners(part, blobs))
        return "a chunk"


@contextlib.contextmanager
def from_store(store: Store, reference: str, with_engines: bool) -> Iterator[Bundle]:
    """The image, leased, and on request the engine and process images that were made from it."""
    with contextlib.ExitStack() as held:
        image = held.enter_context(Image.named(store, reference))
        names = store.names()
        if image.header.kind == manifest.CHECKPOINT:
            raise InputError(f"{reference} is a checkpoint, which holds users' prompts. It is not sent.")
        own = sorted((name for name in names if name.image == image.id), key=lambda name: name.name != reference)
        if own and own[0].refused:
            raise InputError(f"{own[0].name} was set aside, because {own[0].refused}. It is not sent.")
        name = _name_by_key(image.header) or image.id[:12]
        # A path means nothing on another host, and there it must not be taken for the image's source.
        origin = next((n.origin for n in own if n.origin and hub.is_hub_id(n.origin)), None)
        members = [bundled(image, own[0].name if own else name, origin)]
        for prefix in (engine.PREFIX, process_images.PREFIX) if with_engines else ():
            for other, made in engine.made_from(image, prefix):
                if not held.enter_context(made).arrival:
                    members.append(bundled(made, other))
        yield Bundle(members)


def _name_by_key(header: Header) -> str | None:
    """The one name that an engine image or a process image can have."""
    if header.kind == manifest.PROCESS:
        return process_images.name_for(header.key)
    return engine.name_for(header.key) if header.kind == manifest.ENGINE else None


def bundled(image: Image, name: str, origin: str | None = None) -> BundledImage:
    encoded = (image.store.images / image.id).read_bytes()
    return BundledImage(Entry(image.id, name, origin, len(encoded)), encoded, image.manifest)


def from_peer(connection: PeerConnection, entries: list[Entry]) -> Bundle:
    if (size := sum(entry.manifest_size for entry in entries)) > _LARGEST_MANIFESTS:
        raise InputError(
            f"Manifests of {format_size(size)} are refused; the limit is {format_size(_LARGEST_MANIFESTS)}."
        )
    return Bundle([checked(entry, connection.read(entry.manifest_size)) for entry in entries])


def checked(entry: Entry, encoded: bytes) -> BundledImage:
    """Check all that another host could use to reach beyond the image itself."""
    found = manifest.decode(encoded, entry.image)
    check_name(entry.name)
    if _name_by_key(found.header) not in (None, entry.name):
        raise InputError(f"The {found.header.kind} image {entry.image[:12]} cannot be named {entry.name}.")
    if found.header.bases or (entry.origin and not hub.is_hub_id(entry.origin)):
        raise InputError(f"Image {entry.image[:12]} refers to what lies only on its own host.")
    return BundledImage(entry, encoded, found)


def _opens(store: Store, image: str) -> bool:
    with contextlib.suppress(DamagedError, NotFoundError), Image(store, image) as opened:
        return opened.arrival is None
    return False


def _with_parts(whole: Manifest, names: list[str]) -> Manifest:
    return engine.made_of(whole, [(whole, part) for part in whole.header.parts if part.name in names])
