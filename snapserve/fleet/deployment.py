"""A deployment: a named model with its engine settings, and as many replicas as were asked for."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from snapserve.errors import InputError, SnapserveError
from snapserve.fleet import gpus
from snapserve.fleet.admission import Shared
from snapserve.fleet.arenas import Arenas
from snapserve.fleet.ledger import Ledger
from snapserve.fleet.messages import Warm
from snapserve.fleet.recipe import Recipe
from snapserve.fleet.replica import Replica
from snapserve.snapshot.image import Image

logger = logging.getLogger("snapserve")


class Deployment:
    def __init__(
        self, recipe: Recipe, source: Image, arenas: Arenas, ledger: Ledger, new_id: Callable[[], str]
    ) -> None:
        """It takes over the lease on `source`."""
        self.request, self.name = recipe.request, recipe.request.name
        self.shared = Shared(recipe, source, arenas, self._say)
        self.replicas: list[Replica] = []
        self.listeners: list[Callable[[str], None]] = []
        self.stopped = asyncio.Event()
        self._ledger, self._new_id = ledger, new_id
        self._resizing = asyncio.Lock()
        self._stopping = False

    @property
    def serving(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.state == "serving"]

    @property
    def models(self) -> set[str]:
        return set(self.shared.recipe.served_names).union(*(replica.models for replica in self.replicas))

    def _say(self, text: str) -> None:
        logger.info("%s", text)
        for listener in self.listeners:
            listener(text)

    def check_same(self, request: Warm) -> None:
        """Repeating a `warm` changes nothing but the count, and never passes other weights off as served."""
        fields = {"image": "weights or files", "arguments": "vLLM arguments", "api_keys": "API keys"}
        fields["share_gpu"] = "GPU sharing"
        if changed := [text for name, text in fields.items() if getattr(request, name) != getattr(self.request, name)]:
            raise InputError(
                f"The deployment {self.name} is running with other {' and '.join(changed)}. "
                "Stop it first, or give this one another --name."
            )

    async def resize(self, wanted: int) -> None:
        """Returns when `wanted` replicas serve. If a new one fails, or this is cancelled, it undoes the unfinished."""
        async with self._resizing:
            await self._remove([replica for replica in self.replicas if replica.state == "failed"])
            self.shared.wanted = wanted
            cheapest_first = sorted(self.replicas, key=lambda r: (r.state != "serving", -r.running))[::-1]
            await self._remove(cheapest_first[: max(len(self.replicas) - wanted, 0)])
            new: list[Replica] = []
            try:
                while len(self.replicas) < wanted:
                    new.append(self._place(wanted))
                await self._launch(new)
                await self._wait_for_all()
            except BaseException:
                await self._remove([replica for replica in new if replica.state != "serving"])
                self.shared.wanted = len(self.replicas)
                raise

    async def stop(self) -> None:
        self._stopping = True
        await self._remove(list(self.replicas))
        self.shared.source.close()
        self.stopped.set()

    def _check_running(self) -> None:
        if self._stopping:
            raise SnapserveError(f"The deployment {self.name} was stopped while it was starting.")

    def _place(self, wanted: int) -> Replica:
        self._check_running()
        name, placement = self._new_id(), None
        if self.request.gpus:
            free = {gpu: free for gpu, (free, _) in gpus.memory(self.request.gpus).items()}
            placement = self._ledger.place(name, self.shared.recipe.need(wanted, self.shared.maps_weights), free)
        self.replicas.append(Replica(name, self.shared, placement, partial(self._ledger.release, name)))
        return self.replicas[-1]

    async def _launch(self, new: list[Replica]) -> None:
        """Start side by side. If the engine image may be missing, one goes ahead, so that only one builds it."""
        if not new:
            return
        expected = await asyncio.to_thread(self.shared.recipe.expected_arenas, new[0].placement)
        lead = self.request.build_only or (not expected and self.shared.maps_weights)
        for replica in new:
            self._check_running()
            self._say(f"{replica.id}: starting")
            replica.launch(builds=lead and replica is new[0])
            await replica.cleared.wait()
            if replica.error:
                raise replica.error

    async def _wait_for_all(self) -> None:
        while True:
            self._check_running()
            for replica in self.replicas:
                if replica.state == "failed" and replica.error:
                    raise replica.error
            if all(r.settled.is_set() and (r.state == "serving" or self.request.build_only) for r in self.replicas):
                return
            await asyncio.sleep(0.02)

    async def _remove(self, replicas: list[Replica]) -> None:
        async def remove(replica: Replica) -> None:
            await replica.stop()
            if replica in self.replicas:
                self.replicas.remove(replica)

        await asyncio.shield(asyncio.gather(*map(remove, replicas)))
