"""The agent's copies of weights: one pinned on the host for each hot part, and one arena for each GPU that uses it."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from snapserve.errors import DamagedError, NotFoundError, SnapserveError
from snapserve.memory.device import Arena, Device
from snapserve.memory.host import HOST, available_memory
from snapserve.memory.pages import Mapping
from snapserve.snapshot.image import Image
from snapserve.snapshot.manifest import Part
from snapserve.snapshot.store import Store
from snapserve.units import format_size

if TYPE_CHECKING:
    from snapserve.memory.cuda import CudaDevice

logger = logging.getLogger("snapserve")


@dataclass
class _Copy:
    size: int
    memory: Mapping | None = None
    users: int = 0
    used: float = 0.0
    filling: threading.Lock = field(default_factory=threading.Lock)
    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


class PinnedCopies:
    """Keeps the most recently used parts pinned, within a budget. Safe to call from several threads."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._copies: dict[str, _Copy] = {}
        self._lock = threading.Lock()

    def fill(self, image: Image, part: Part, device: "CudaDevice", address: int) -> str:
        """Fill GPU memory laid out as an arena, and verify it there. Returns the route that it took."""
        offsets, size = part.layout()
        with self._borrowed(image.manifest.digest(part), size) as copy:
            if copy and (memory := self._pin(copy, image, part, device)):
                device.write(address, memory.address, size)
                try:
                    image.check(part, device, address + offsets)
                    return "the pinned copy"
                except DamagedError:
                    # It was right when it was read, so host memory or the link is at fault, not the store.
                    logger.warning("The pinned copy of image %s arrived damaged. Reading the store.", image.id[:12])
                    copy.used = 0.0
        image.load(part, device, address + offsets)
        return "the store"

    @contextlib.contextmanager
    def _borrowed(self, key: str, size: int) -> Iterator[_Copy | None]:
        with self._lock:
            if key not in self._copies and self._make_room(size):
                self._copies[key] = _Copy(size)
            if copy := self._copies.get(key):
                copy.users, copy.used = copy.users + 1, time.monotonic()
        try:
            yield copy
        finally:
            with self._lock:
                if copy:
                    copy.users -= 1
                    if not copy.users and not (copy.memory and copy.used):
                        self._copies.pop(key).undo.close()

    def _make_room(self, size: int) -> bool:
        idle = sorted((key for key, copy in self._copies.items() if not copy.users), key=lambda k: self._copies[k].used)
        if size + sum(copy.size for copy in self._copies.values() if copy.users) > self._budget:
            return False
        while size + sum(copy.size for copy in self._copies.values()) > self._budget:
            self._copies.pop(idle.pop(0)).undo.close()
        return size < available_memory()

    @staticmethod
    def _pin(copy: _Copy, image: Image, part: Part, device: "CudaDevice") -> Mapping | None:
        with copy.filling, contextlib.ExitStack() as undo:
            if copy.memory is None:
                memory = undo.enter_context(contextlib.closing(Mapping(copy.size)))
                image.load(part, HOST, memory.address + part.layout()[0])
                try:
                    undo.enter_context(device.pinned(memory))
                except SnapserveError as error:
                    logger.warning("%s of host memory cannot be pinned: %s", format_size(copy.size), error)
                    return None
                copy.memory, copy.undo = memory, undo.pop_all()
            return copy.memory

    def drop_all_but(self, digests: set[str]) -> None:
        with self._lock:
            for key in [key for key, copy in self._copies.items() if key not in digests and not copy.users]:
                self._copies.pop(key).undo.close()


@dataclass(frozen=True)
class ArenaKey:
    """By the part's digest, because an image's id changes when caches are added to it."""

    digest: str
    gpu: str | None
    image: str = field(compare=False)
    part: str = field(compare=False)


class Filled(NamedTuple):
    arena: Arena
    size: int
    image: Image


class Arenas:
    """An arena lives while a replica holds it. Replicas that ask for the same one share it."""

    def __init__(self, store: Store, pinned_budget: int) -> None:
        self._store = store
        self.pinned = PinnedCopies(pinned_budget)
        self._fills: dict[ArenaKey, asyncio.Future[Filled]] = {}
        self._holders: dict[ArenaKey, int] = {}

    def hold(self, key: ArenaKey) -> None:
        """Start filling the arena, unless it is there."""
        self._holders[key] = self._holders.get(key, 0) + 1
        fill = self._fills.get(key)
        if fill is None or (fill.done() and fill.exception()):
            self._fills[key] = asyncio.ensure_future(asyncio.to_thread(self._fill, key))

    async def filled(self, key: ArenaKey) -> Filled:
        return await asyncio.shield(self._fills[key])

    async def release(self, key: ArenaKey) -> None:
        """When this returns to the last holder, the memory is free."""
        self._holders[key] -= 1
        if not self._holders[key]:
            del self._holders[key]
            await asyncio.shield(_close(self._fills.pop(key)))

    def _fill(self, key: ArenaKey) -> Filled:
        with contextlib.ExitStack() as undo:
            image = undo.enter_context(Image(self._store, key.image))
            part = image.manifest.part(key.part)
            if part is None:
                raise NotFoundError(f"Image {image.id[:12]} has no part {key.part}.")
            offsets, size = part.layout()
            gpu = _gpu(key.gpu) if key.gpu else None
            device: Device = gpu or HOST
            arena = undo.enter_context(contextlib.closing(device.create_arena(size)))
            started, route = time.perf_counter(), "the store"
            if gpu:
                route = self.pinned.fill(image, part, gpu, arena.address)
            else:
                image.load(part, HOST, arena.address + offsets)
            took = time.perf_counter() - started
            what = f"{key.part} of {key.image[:12]} ({format_size(size)}) on {key.gpu or 'the host'}"
            logger.info("Filled and verified %s from %s in %.2f s.", what, route, took)
            undo.pop_all()
            return Filled(arena, size, image)


def _gpu(uuid: str) -> "CudaDevice":
    from snapserve.memory.cuda import cuda_device

    return cuda_device(uuid)


async def _close(fill: asyncio.Future[Filled]) -> None:
    await asyncio.wait([fill])
    if not fill.exception():
        fill.result().image.close()
        await asyncio.to_thread(fill.result().arena.close)
