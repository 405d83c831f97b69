"""Letting a sender read the node agent's pinned copies, so that a slow disk does not hold up a transfer."""

import contextlib
import os
from pathlib import Path

from snapserve.errors import SnapserveError
from snapserve.multicast.chunk_cache import ChunkCache
from snapserve.rpc import client
from snapserve.rpc.messages import Done, Tagged

_PATIENCE_SECONDS = 1


class OpenPinnedCopy(Tagged):
    """A request to the node agent. If it has pinned this part, its `Done` comes with a descriptor."""

    digest: str


def add_to(cache: ChunkCache) -> None:
    """Tell a cache of the pinned copies of its images. Without the agent's answer, it reads the store."""
    with contextlib.suppress(SnapserveError, OSError):
        for manifest in cache.table.manifests:
            for part in manifest.header.parts:
                descriptor = _open(cache.store.root, manifest.digest(part))
                if descriptor is not None:
                    chunks = manifest.chunks(part)
                    offsets, _ = part.layout()
                    cache.add_pinned_copy(descriptor, chunks.rows["name"], offsets[chunks.blob] + chunks.offset)


def _open(home: Path, digest: str) -> int | None:
    if (connection := client.connect(home)) is None:
        return None
    with connection:
        connection.socket.settimeout(_PATIENCE_SECONDS)
        connection.ask(OpenPinnedCopy(digest), Done)
        return os.dup(connection.descriptors[0]) if connection.descriptors else None
