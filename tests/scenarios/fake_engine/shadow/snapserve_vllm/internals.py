"""All that the fake engine imports from snapserve."""

from snapserve.engine import messages as engine_messages
from snapserve.engine.arguments import Arguments
from snapserve.migration import kv_buffer, rank_messages, stream_messages
from snapserve.migration import messages as migration_messages
from snapserve.migration.adapters import Adapter
from snapserve.rpc import client, unix
from snapserve.rpc.messages import Done
from snapserve.snapshot import engine as engine_images
from snapserve.snapshot import files
from snapserve.snapshot.image import Image
from snapserve.snapshot.store import Store
from snapserve.snapshot.view import viewed_image
from snapserve.snapshot.writer import ImageWriter

__all__ = [
    "Adapter",
    "Arguments",
    "Done",
    "Image",
    "ImageWriter",
    "Store",
    "client",
    "engine_images",
    "engine_messages",
    "files",
    "kv_buffer",
    "migration_messages",
    "rank_messages",
    "stream_messages",
    "unix",
    "viewed_image",
]
