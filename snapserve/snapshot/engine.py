"""Engine images: found by key, and put together one rank at a time."""

import contextlib
from collections.abc import Callable, Mapping

import msgspec
import numpy as np
from blake3 import blake3

from snapserve.errors import DamagedError, NotFoundError
from snapserve.snapshot import removal
from snapserve.snapshot.image import Image
from snapserve.snapshot.manifest import MAIN, Canary, Header, Manifest, Part
from snapserve.snapshot.store import Store
from snapserve.snapshot.writer import ImageWriter

Key = Mapping[str, str]
PREFIX = "engine-"


def full_key(source: Image, settings: Key) -> dict[str, str]:
    manifest = source.manifest
    return {"weights": manifest.digest(manifest.part(MAIN)), "model files": manifest.digest(None), **settings}


def name_for(key: Key) -> str:
    return PREFIX + blake3(msgspec.json.encode(key, order="sorted")).hexdigest(12)


def outline(image: Image, part: Part) -> str:
    """A hash of all but the weights' values. An engine can swap a part for another with the same outline."""
    key = {field: value for field, value in image.header.key.items() if field not in ("weights", "model files")}
    return blake3(msgspec.json.encode([key, part], order="deterministic")).hexdigest()


def open_named(store: Store, name: str) -> Image | None:
    """The image under this name, which another rank may be replacing just now."""
    tried = None
    while (record := store.lookup(name)) and record.image != tried:
        tried = record.image
        with contextlib.suppress(NotFoundError, DamagedError):
            return Image(store, record.image)
    return None


def explain_miss(store: Store, key: Key) -> str:
    """Name the fields in which the nearest stored key differs."""
    keys = [header.key for header in removal.headers(store).values() if header.kind == "engine"]
    related = [other for other in keys if any(other.get(field) == key.get(field) for field in ("weights", "config"))]
    if not related:
        return "the store has no engine image of this model"
    fields = min(
        ([(field, other.get(field)) for field in key if other.get(field) != key[field]] for other in related), key=len
    )
    changes = [f"{field} ({_short(old or 'unset')} there, {_short(key[field])} here)" for field, old in fields]
    return f"the nearest engine image differs in {', '.join(changes) or 'fields that this release does not use'}"


def _short(value: str) -> str:
    return value[:12] if len(value) > 60 else value


def add_part(writer: ImageWriter, source: Image, key: Key, part: Part, rows: np.ndarray) -> None:
    """Put one rank's part into the image for this key. Ranks need not wait for each other."""

    def merged(old: Manifest | None) -> Manifest:
        parts = {other.name: (other, old.chunks(other).rows) for other in old.header.parts} if old else {}
        before = parts.get(part.name)
        unchanged = before is not None and before[0] == part and before[1].tobytes() == rows.tobytes()
        parts[part.name] = part, rows
        ordered = [parts[name] for name in sorted(parts, key=lambda name: (len(name), name))]
        header = Header(
            kind="engine",
            parts=[part for part, _ in ordered],
            files=source.header.files,
            layout=source.header.layout,
            source=source.id,
            key=dict(key),
            canary=old.header.canary if old and unchanged else None,
        )
        return Manifest(header, np.concatenate([*(rows for _, rows in ordered), source.manifest.chunks(None).rows]))

    writer.flush()
    change(writer, source.store, name_for(key), merged)


def set_canary(store: Store, name: str, canary: Canary) -> None:
    def with_canary(old: Manifest | None) -> Manifest:
        if old is None:
            raise NotFoundError(f"The engine image {name} was removed while it was being built. Try again.")
        return Manifest(msgspec.structs.replace(old.header, canary=old.header.canary or canary), old.rows)

    with ImageWriter(store) as writer:
        change(writer, store, name, with_canary)


def refuse(image: Image, reason: str) -> None:
    """Keep engines from restoring this image, or writing it again, until the user removes it."""
    name = name_for(image.header.key)
    with image.store.lock("engine", name):
        if record := image.store.lookup(name):
            image.store.set_name(name, record.image, refused=reason)


def change(writer: ImageWriter, store: Store, name: str, changed: Callable[[Manifest | None], Manifest]) -> None:
    with store.lock("engine", name):
        old = open_named(store, name)
        with old or contextlib.nullcontext():
            writer.commit(changed(old.manifest if old else None), name)
    if old:
        removal.delete_if_unused(store, old.id)
