"""Removing images: the name first, then the manifest. `gc` frees their chunks."""

import contextlib
import shutil
from collections.abc import Collection
from dataclasses import dataclass

from snapserve.errors import DamagedError
from snapserve.snapshot import leases
from snapserve.snapshot.image import read_manifest
from snapserve.snapshot.manifest import Header
from snapserve.snapshot.store import Store


@dataclass(frozen=True)
class Removal:
    names: list[str]
    images: list[str]
    in_use: list[str]
    """Images that lost their names and stay until `gc` finds them unused."""


def remove(store: Store, reference: str) -> Removal:
    """Drop a name, or with an id every name of that image. Engine images go with their source."""
    image = store.resolve(reference)
    store.check_writable()
    names = store.names()
    dropped = [name for name in names if name.name == reference] or [name for name in names if name.image == image]
    images = []
    if all(name in dropped for name in names if name.image == image):
        images = [*made_from(headers(store), [image]), image]
        dropped = [name for name in names if name.image in images]
    for name in dropped:
        store.drop_name(name.name)
    deleted = [image for image in images if delete_if_unused(store, image)]
    return Removal([name.name for name in dropped], deleted, [image for image in images if image not in deleted])


def headers(store: Store) -> dict[str, Header]:
    """The headers of all images that can be read."""
    found = {}
    for image in store.image_ids():
        with contextlib.suppress(DamagedError, PermissionError):
            if manifest := read_manifest(store, image):
                found[image] = manifest.header
    return found


def made_from(headers: dict[str, Header], sources: Collection[str]) -> list[str]:
    """Their engine images."""
    return [image for image, header in headers.items() if header.source in sources]


def delete_if_unused(store: Store, image: str) -> bool:
    """Delete a manifest that has no name, no lease, and no image built on it."""
    claim = leases.claim(store.images / image)
    if claim is None:
        return False
    with claim:
        # Looked up under the claim: whoever names or builds on an image holds a lease on it meanwhile.
        if any(name.image == image for name in store.names()):
            return False
        if any(image in header.bases for header in headers(store).values()):
            return False
        for view in store.views.glob(f"{image}*"):
            shutil.rmtree(view)
        leases.delete(store.images / image)
    return True
