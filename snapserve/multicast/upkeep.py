"""Looking after a store with the help of where its images came from: repairing them, and keeping to a disk budget."""

import contextlib
import logging
from collections.abc import Sequence

from snapserve import settings
from snapserve.errors import DamagedError, NotFoundError, SnapserveError
from snapserve.multicast import pull, remote
from snapserve.multicast.push import Outcome
from snapserve.multicast.trust import Trust
from snapserve.snapshot import gc, hub, removal, source
from snapserve.snapshot.image import Image
from snapserve.snapshot.store import Name, Store
from snapserve.units import format_size

logger = logging.getLogger("snapserve")


def repair(store: Store, image: str, holders: Sequence[str], trusted: Trust) -> None:
    """From its checkpoint, or else from a node or a bucket. Says why not, and leaves the checking to the caller."""
    try:
        with Image(store, image) as opened:
            manifest = opened.manifest
            with contextlib.suppress(DamagedError):
                if manifest.header.kind == "source":
                    return source.repair(opened, DamagedError("It was damaged. "))
    except (DamagedError, NotFoundError):
        manifest = None
    for number, holder in enumerate(holders):
        try:
            offer = pull.find(image, [holder, *holders[number + 1 :]], trusted, with_engines=False)
            if manifest is None:
                pull.pull(store, offer)
            else:
                with pull.fetched(store, offer, [manifest], {}, Outcome("this host")):
                    pass
            return None
        except SnapserveError as error:
            logger.warning("Image %s cannot be repaired from %s: %s", image[:12], holder, error)
    return None


def keep_to_budget(store: Store, dry_run: bool = False, spared: Sequence[str] = ()) -> list[str]:
    """Evict unused images that can be had again, the oldest first. Returns their names."""
    if (budget := settings.disk_budget()) is None or gc.used_bytes(store) <= budget:
        return []
    names, evicted = store.names(), list[Name]()
    newest = {name.image: name.created for name in sorted(names, key=lambda name: name.created)}
    headers, needed = removal.headers(store), gc.needed_bytes(store, [])
    for image in sorted(newest.keys() & headers.keys() - set(spared), key=newest.__getitem__):
        own = [name for name in names if name.image == image]
        is_model = headers[image].kind in ("source", "module")
        if needed > budget and is_model and gc.is_unused(store, image) and all(_can_be_had(store, n) for n in own):
            evicted += own
            needed = gc.needed_bytes(store, [name.image for name in evicted])
    if not dry_run:
        for name in evicted:
            removal.remove(store, name.name)
        gc.collect(store)
    if needed > budget:
        logger.warning(
            "The store needs %s, and SNAPSERVE_DISK_BUDGET is %s. The rest is in use, or cannot be fetched again.",
            *map(format_size, (needed, budget)),
        )
    return [name.name for name in evicted]


def _can_be_had(store: Store, name: Name) -> bool:
    """Asking for it again as before would bring it back."""
    origin = name.origin if name.origin and name.name == source.default_name(store, name.origin) else None
    if origin and (hub.is_hub_id(origin) or source.is_unchanged(store, origin, name.image)):
        return True
    offer = remote.offer(name.name)
    return offer is not None and offer.bundle.images[0] == name.image
