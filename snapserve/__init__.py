"""Snapshot a model once, and load it verified at the speed of the hardware.

The names in `__all__` are the whole public API. Every module inside the package is private.
"""

from typing import TYPE_CHECKING

from snapserve.errors import DamagedError, InputError, NotFoundError, SnapserveError

if TYPE_CHECKING:
    from snapserve._api import (
        Migration,
        Snapshot,
        load_module,
        load_tensors,
        migrate,
        snapshot_checkpoint,
        snapshot_module,
    )

__all__ = [
    "DamagedError",
    "InputError",
    "Migration",
    "NotFoundError",
    "SnapserveError",
    "Snapshot",
    "load_module",
    "load_tensors",
    "migrate",
    "snapshot_checkpoint",
    "snapshot_module",
]


def __getattr__(name: str) -> object:
    # Imported on first use, so that the command line starts without numpy.
    if name not in __all__:
        raise AttributeError(f"module 'snapserve' has no attribute {name!r}")
    from snapserve import _api

    return getattr(_api, name)
