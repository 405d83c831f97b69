"""The agent's pinned host copy of each hot part, on each NUMA node whose GPUs use the part."""

import contextlib
import enum
import logging
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from snapserve import settings
from snapserve.errors import DamagedError, SnapserveError
from snapserve.memory import numa
from snapserve.memory.device import Extents, Progress, no_progress
from snapserve.memory.host import HOST, HostArena
from snapserve.memory.limits import available_memory
from snapserve.memory.pages import is_on_tmpfs
from snapserve.node.pinned_plan import CopyKey, CopyState, copies_to_evict, copy_to_read
from snapserve.snapshot.image import Image
from snapserve.snapshot.manifest import Part
from snapserve.units import format_size

if TYPE_CHECKING:
    from snapserve.memory.cuda import CudaDevice

logger = logging.getLogger("snapserve")

_CALM_SECONDS = 5  # Pinning holds up other calls to the driver, such as those of replicas that start.


class CopyPath(enum.Enum):
    """Where an arena's contents were copied from."""

    PINNED = "the pinned copy"
    PINNING = "the store, which is now pinned"
    STORE = "the store"
    DIRECT = "its sender's memory"


def pinned_budget() -> int:
    """The bytes that may be pinned: the user's setting, or else half of the memory that is available now."""
    budget = settings.pinned_budget()
    return available_memory() // 2 if budget is None else budget


def _is_on_tmpfs(image: Image) -> bool:
    """Reading the image twice then costs little."""
    folder = os.open(image.store.root, os.O_PATH)
    try:
        return is_on_tmpfs(folder)
    finally:
        os.close(folder)


class _WriteThrough:
    """A device that fills GPU memory by way of a pinned copy, so that verifying the GPU verifies the copy too."""

    def __init__(self, device: "CudaDevice", shift: int) -> None:
        self._device = device
        self._shift = shift
        self.checksums = device.checksums

    def fill(self, extents: Extents, progress: Progress = no_progress) -> None:
        self._device.fill_through(self._shift, extents, progress)


@dataclass
class _Copy(CopyState):
    numa_node: int | None = None
    memory: HostArena | None = None
    filling: threading.Lock = field(default_factory=threading.Lock)
    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


class PinnedCopies:
    """Keeps the most recently used parts pinned, within a budget. Safe to call from several threads."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._copies: dict[CopyKey, _Copy] = {}
        self._lock = threading.Lock()
        self._too_large: set[str] = set()
        self._pin_timers: dict[CopyKey, threading.Timer] = {}

    def fill(self, image: Image, part: Part, digest: str, device: "CudaDevice", address: int) -> CopyPath:
        """Fill GPU memory laid out as an arena, and verify it there."""
        offsets, size = part.layout()
        local = CopyKey(digest, device.gpu.numa_node)
        if (image.arrival or _is_on_tmpfs(image)) and not self._has(digest):
            # Pinning takes several times as long as this load, so the first token does not wait for it.
            image.load(part, device, address + offsets)
            self._pin_later(image, part, local, device)
            return CopyPath.STORE
        with self._acquire(local, size, from_any_node=True) as copy:
            if not copy and self._budget and digest not in self._too_large:
                self._too_large.add(digest)
                logger.warning(
                    "Image %s is not pinned, so each wake reads the store. Its %s do not fit in the memory that is "
                    "left, or in SNAPSERVE_PINNED_BUDGET, which is %s.",
                    image.id[:12],
                    format_size(size),
                    format_size(self._budget),
                )
            if copy and self._populate(copy, image, part, device, address):
                return CopyPath.PINNING
            if copy and copy.memory:
                device.write(address, copy.memory.address, size)
                try:
                    image.check(part, device, address + offsets)
                    if copy.numa_node != local.numa_node:
                        self._pin_later(image, part, local, device)
                    return CopyPath.PINNED
                except DamagedError:
                    # It was right when it was read, so host memory or the link is at fault, not the store.
                    logger.warning("The pinned copy of image %s arrived damaged. Reading the store.", image.id[:12])
                    copy.last_used = 0.0
        image.load(part, device, address + offsets)
        return CopyPath.STORE

    def open_for_reading(self, digest: str) -> int | None:
        """A new descriptor of a part's copy, which the caller closes. None if there is no copy."""
        with self._lock:
            for key, copy in self._copies.items():
                if key.digest == digest and copy.memory:
                    return copy.memory.open_for_reading()
        return None

    def _has(self, digest: str) -> bool:
        with self._lock:
            return any(key.digest == digest and copy.is_filled for key, copy in self._copies.items())

    def _pin_later(self, image: Image, part: Part, key: CopyKey, device: "CudaDevice") -> None:
        def pin() -> None:
            with self._acquire(key, part.layout()[1]) as copy, contextlib.suppress(SnapserveError, OSError):
                if copy and self._pin_timers.pop(key, None):
                    with Image(image.store, image.id) as again:
                        self._populate(copy, again, part, device, None)
                    logger.info("Pinned a copy of %s of %s.", part.name, image.id[:12])

        with self._lock:
            if earlier := self._pin_timers.get(key):
                earlier.cancel()
            timer = threading.Timer(_CALM_SECONDS, pin)
            self._pin_timers[key] = timer
        timer.daemon = True
        timer.start()

    @contextlib.contextmanager
    def _acquire(self, key: CopyKey, size: int, from_any_node: bool = False) -> Iterator[_Copy | None]:
        with self._lock:
            if from_any_node:
                key = copy_to_read(self._copies, key)
            if key not in self._copies and self._make_room(key, size):
                self._copies[key] = _Copy(size, numa_node=key.numa_node)
            if copy := self._copies.get(key):
                copy.users += 1
                copy.last_used = time.monotonic()
        try:
            yield copy
        finally:
            with self._lock:
                if copy:
                    copy.users -= 1
                    if not copy.users and not (copy.memory and copy.last_used):
                        self._copies.pop(key).undo.close()

    def _make_room(self, new: CopyKey, size: int) -> bool:
        evicted = copies_to_evict(self._copies, new, size, self._budget)
        if evicted is None:
            return False
        for key in evicted:
            self._copies.pop(key).undo.close()
        return size < available_memory()

    @staticmethod
    def _populate(copy: _Copy, image: Image, part: Part, device: "CudaDevice", address: int | None) -> bool:
        """Pin and fill a copy, and send each piece on to the GPU's `address`.

        Returns False if the copy was there already, or cannot be pinned.
        """
        with copy.filling, numa.bound_to(copy.numa_node), contextlib.ExitStack() as undo:
            if copy.memory:
                return False
            memory = undo.enter_context(contextlib.closing(HostArena(copy.size, "snapserve-pinned")))
            memory.take_huge_pages(np.array([0]), np.array([copy.size]))
            try:
                undo.enter_context(device.pinned(memory.mapping))
            except SnapserveError as error:
                logger.warning("%s of host memory cannot be pinned: %s", format_size(copy.size), error)
                return False
            if address is None:
                image.load(part, HOST, memory.address + part.layout()[0])
            else:
                image.load(part, _WriteThrough(device, memory.address - address), address + part.layout()[0])
            copy.memory = memory
            copy.is_filled = True
            copy.undo = undo.pop_all()
            return True

    def drop_all_but(self, digests: set[str]) -> None:
        with self._lock:
            for key in [key for key in list(self._pin_timers) if key.digest not in digests]:
                self._pin_timers.pop(key).cancel()
            for key in [key for key, copy in self._copies.items() if key.digest not in digests and not copy.users]:
                self._copies.pop(key).undo.close()
