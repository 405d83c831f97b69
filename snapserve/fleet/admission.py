"""What happens between an engine answering and its replica taking traffic: the canary, and the engine image."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from snapserve.errors import DamagedError, SnapserveError
from snapserve.fleet.arenas import Arenas
from snapserve.fleet.canary import Prober
from snapserve.fleet.ledger import Placement
from snapserve.fleet.messages import TARGET
from snapserve.fleet.recipe import Recipe, Use
from snapserve.fleet.workers import Workers
from snapserve.snapshot import engine
from snapserve.snapshot.image import Image
from snapserve.snapshot.manifest import Canary

logger = logging.getLogger("snapserve")


@dataclass
class Shared:
    """What the replicas of one deployment have in common."""

    recipe: Recipe
    source: Image
    arenas: Arenas
    say: Callable[[str], None]
    wanted: int = 0
    canary: Canary | None = None
    canary_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    maps_weights: bool = True
    engine_images: list[str] = field(default_factory=list)
    adapters: list[tuple[str, bytes]] = field(default_factory=list)
    """Requests that loaded or unloaded LoRA adapters, to repeat on each new engine."""

    @property
    def headers(self) -> dict[str, str]:
        """Engines check keys too when those came from a config file."""
        keys = self.recipe.request.api_keys
        return {"Authorization": f"Bearer {keys[0]}"} if keys else {}


async def passes_canary(shared: Shared, replica: str, workers: Workers, prober: Prober) -> bool:
    """False if the engine image is at fault, which is then set aside. The first engine to miss records the canary."""
    targets = workers.targets
    with contextlib.ExitStack() as held:
        restored = {report.restored for report in targets if report.restored}
        images = [held.enter_context(Image(shared.source.store, image)) for image in restored]
        async with shared.canary_lock:
            shared.canary = shared.canary or next((image.header.canary for image in images), None)
            if shared.canary is None:
                try:
                    shared.canary = await prober.record(targets[0].dtype, targets[0].vocabulary, targets[0].max_length)
                except SnapserveError as error:
                    raise SnapserveError(f"Replica {replica} can have no canary: {error}") from None
                return True
        deviation, tolerance = await prober.deviation(shared.canary), shared.canary.tolerance
        logger.info("The canary of %s is off by %.3g of %.3g.", replica, deviation, tolerance)
        if deviation <= tolerance:
            return True
        failure = f"failed its canary (off by {deviation:.3g}, where {tolerance:.3g} is allowed)"
        if not images:
            raise DamagedError(
                f"Replica {replica} {failure} with verified weights, and takes no traffic. "
                "Check the GPU, or remove the engine image with `snapserve rm` if the software has changed."
            )
        for image in images:
            await asyncio.to_thread(engine.refuse, image, f"a replica {failure}")
    shared.say(f"{replica}: the engine image {failure}. Starting again from the source image.")
    return False


async def complete_image(shared: Shared, replica: str, workers: Workers, placement: Placement | None) -> bool:
    """Add the canary to what the workers have saved, and note what this recipe loads. True if an image was built."""
    uses = []
    for slot, report in workers.loaded.items():
        if (saved := workers.saved.get(slot)) and saved.error:
            shared.say(f"{replica}: no engine image was written: {saved.error}")
        elif report.image_name:
            gpu = placement.gpus.index(report.gpu) if placement and report.gpu else None
            uses.append(Use(report.role, report.part, report.image_name, gpu))
    names = [use.image_name for use in uses if use.role == TARGET]
    if len(names) < len(workers.targets):
        shared.maps_weights = False
        return False
    built = any(report.saving for report in workers.targets)
    if built and shared.canary:
        await asyncio.to_thread(engine.set_canary, shared.source.store, names[0], shared.canary)
    await asyncio.to_thread(shared.recipe.learn, uses)
    shared.engine_images = sorted({use.image_name for use in uses})
    return built
