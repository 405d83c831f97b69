"""A revision: one set of weights and settings that a deployment serves, and what earlier starts have learnt of it."""

import asyncio
import contextlib
import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from snapserve import settings
from snapserve.engine import flashinfer
from snapserve.engine.adapters import RuntimeAdapters
from snapserve.engine.config import INSPECTIONS, EngineConfig
from snapserve.engine.messages import TARGET
from snapserve.engine.placement import ArenaKey, GpuRequest, Placement, Slot
from snapserve.errors import SnapserveError
from snapserve.migration.adapters import Adapters, applied
from snapserve.rpc.messages import Event
from snapserve.snapshot import caches, engine
from snapserve.snapshot.image import Image
from snapserve.snapshot.manifest import Canary

logger = logging.getLogger("snapserve")

_PLAN = "plan.json"


class LoadedPart(msgspec.Struct, frozen=True):
    """One part that an engine loads, and on which of its GPUs."""

    role: str
    part: str
    image_name: str
    gpu: int | None


class LoadPlan(msgspec.Struct, frozen=True):
    """The parts that an engine loads, stored with the compile caches. `uses` is empty if it loads the source image."""

    uses: list[LoadedPart]
    maps_all: bool = True


@dataclass(frozen=True)
class ImageWeights:
    use: LoadedPart
    image: Image
    digest: str
    outline: str


class Revision:
    def __init__(self, config: EngineConfig, source: Image, on_event: Callable[[Event], None]) -> None:
        """It takes over the lease on `source`."""
        self.config = config
        self.source = source
        self.on_event = on_event
        self.most_replicas = 1
        self.canary: Canary | None = None
        self.canary_lock = asyncio.Lock()
        self.maps_weights = True
        """Whether the target model comes from an engine image."""
        self.maps_all = True
        """Whether the draft model does too."""
        self.weights: dict[Slot, ImageWeights] = {}
        """Empty while no engine image is known."""
        self.has_started = False
        """An engine has been through its whole start, so the next one builds and compiles nothing."""
        self.process_images: set[str] = set()
        """The names of the process images that its engines have looked for."""
        self._reported: set[str] = set()
        self.adapters = RuntimeAdapters(source.store)
        self.lead_lock = asyncio.Lock()
        """Held while its first engine builds and compiles."""
        spec = config.spec
        self.changes = Image(source.store, spec.checkpoint) if spec.changes and spec.checkpoint else None
        self._files = [Image(source.store, image) for image in spec.files.values()]

    @property
    def key(self) -> str:
        return self.config.spec.key

    @property
    def no_standbys_reason(self) -> str | None:
        return self.config.no_sleep_reason if self.maps_all else "its replicas load from the source image"

    @property
    def need(self) -> GpuRequest:
        return self.config.need(self.most_replicas, self.maps_weights)

    @property
    def engine_images(self) -> list[str]:
        return sorted({weights.use.image_name for weights in self.weights.values()})

    @property
    def outlines(self) -> dict[Slot, str]:
        return {slot: weights.outline for slot, weights in self.weights.items()}

    @property
    def all_adapters(self) -> Adapters:
        """The adapters that its replicas must have."""
        return applied(self.config.static_adapters, self.adapters.changes)

    def report(self, text: str) -> None:
        self.on_event(Event(text))

    def report_once(self, text: str) -> None:
        if text not in self._reported:
            self._reported.add(text)
            self.report(text)

    def arenas(self, placement: Placement | None) -> dict[Slot, ArenaKey]:
        """The arenas that an engine with this placement will ask for."""
        gpus = dict(enumerate(placement.gpus if placement else ()))
        return {
            slot: ArenaKey(w.digest, None if w.use.gpu is None else gpus[w.use.gpu], w.image.id, w.use.part)
            for slot, w in self.weights.items()
        }

    async def find_images(self) -> None:
        """Find the engine images, and take the caches out of them if this host has none."""
        plan = await asyncio.to_thread(self._read_plan)
        weights = await asyncio.to_thread(self._open, plan.uses if plan else [])
        self.forget()
        self.weights = weights
        self.has_started = bool(weights) or (plan is not None and not plan.uses)
        if plan and weights:
            self.maps_all = plan.maps_all
        canaries = (w.image.header.canary for w in weights.values() if w.use.role == TARGET)
        self.canary = self.canary or next(canaries, None)

    async def learn(self, uses: list[LoadedPart]) -> None:
        """Note what an engine loaded, and put that and the caches into the target's engine image."""
        await asyncio.to_thread(self._write_plan, uses)
        await self.find_images()

    def has_new_caches(self) -> bool:
        """True if an engine has added to the compile caches since they were saved or unpacked.

        Only an engine that restores its weights from an engine image writes the memory plan.
        """
        # Saving them would make a replica wait for an arriving image to reach the disk.
        is_arriving = any(weights.image.arrival for weights in self.weights.values())
        return not is_arriving and caches.changed_since(self.config.caches, _PLAN)

    def require_check(self) -> None:
        """Make the next engine start alone, so that it can repair the image or set it aside."""
        self.has_started = False

    def forget(self) -> None:
        for weights in self.weights.values():
            weights.image.close()
        self.weights = {}
        self.has_started = False

    def close(self) -> None:
        self.forget()
        self.adapters.close()
        for image in (self.source, *self._files):
            image.close()
        if self.changes:
            self.changes.close()

    @property
    def _inspections(self) -> Path:
        """The cache of vLLM's model class inspections. They take seconds, and are valid for any image."""
        return settings.cache() / f"inspections-{self.config.fingerprint['vLLM version']}"

    def _read_plan(self) -> LoadPlan | None:
        folder = self.config.caches
        with self.source.store.lock("caches", str(folder)):
            try:
                if not (folder / _PLAN).exists():
                    caches.unpack(self.source, folder, last=_PLAN)
                    with contextlib.suppress(OSError):  # FlashInfer makes what it lacks.
                        flashinfer.unpack(self.config.spec.environment, folder)
                if not (folder / _PLAN).exists():
                    _copy_missing(self._inspections, folder / INSPECTIONS)
                return msgspec.json.decode((folder / _PLAN).read_bytes(), type=LoadPlan)
            except SnapserveError as error:
                logger.warning("The image's compile caches cannot be used, and are made anew: %s", error)
            except (FileNotFoundError, ValueError):
                pass
        return None

    def _write_plan(self, uses: list[LoadedPart]) -> None:
        store = self.source.store
        folder = self.config.caches
        with store.lock("caches", str(folder)):
            folder.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # Another engine is building a kernel.
                flashinfer.pack(self.config.spec.environment, folder)
            store.write(folder / _PLAN, msgspec.json.encode(LoadPlan(uses, self.maps_all)))
            _copy_missing(folder / INSPECTIONS, self._inspections)
            for name in {use.image_name for use in uses if use.role == TARGET}:
                caches.save(store, name, folder)

    def _open(self, uses: list[LoadedPart]) -> dict[Slot, ImageWeights]:
        store = self.source.store
        found = {}
        with contextlib.ExitStack() as undo:
            for use in uses:
                image = engine.open_usable(store, use.image_name)
                part = undo.enter_context(image).manifest.part(use.part) if image else None
                if image is None or part is None or (use.role == TARGET and not image.header.canary):
                    return {}
                found[use.role, use.part] = ImageWeights(
                    use, image, image.manifest.digest(part), engine.outline(image, part)
                )
            undo.pop_all()
        return found


def _copy_missing(source: Path, folder: Path) -> None:
    """Copy the inspections that `folder` lacks. vLLM checks each file as it reads it, and replaces a bad one."""
    with contextlib.suppress(OSError):
        for path in source.glob("*.json"):
            if not (folder / path.name).exists():
                folder.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, folder / path.name)
