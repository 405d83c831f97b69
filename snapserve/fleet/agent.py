"""The node agent's state, and what it does for each request."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from functools import partial

from snapserve import settings
from snapserve.errors import DamagedError, InputError, NotFoundError, SnapserveError
from snapserve.fleet import channel
from snapserve.fleet.arenas import Arenas
from snapserve.fleet.deployment import Deployment
from snapserve.fleet.gateway import Gateway
from snapserve.fleet.ledger import Ledger
from snapserve.fleet.messages import Done, FromWorker, Report, Scale, Stop, Warm
from snapserve.fleet.recipe import Recipe
from snapserve.memory.host import available_memory
from snapserve.snapshot import source
from snapserve.snapshot.image import Image
from snapserve.snapshot.store import Store
from snapserve.snapshot.view import write_view

Say = Callable[[str], None]


class Agent:
    def __init__(self, store: Store) -> None:
        self._store = store
        budget = settings.pinned_budget()
        self._arenas = Arenas(store, available_memory() // 2 if budget is None else budget)
        self._ledger = Ledger()
        self._numbers: dict[str, itertools.count[int]] = {}
        self._changing = asyncio.Lock()
        self.deployments: list[Deployment] = []
        self.gateway = Gateway(lambda: self._served)

    @property
    def _served(self) -> list[Deployment]:
        return [deployment for deployment in self.deployments if not deployment.request.build_only]

    def report(self, deployment: Deployment | None = None) -> Report:
        shown = [deployment] if deployment else self.deployments
        return Report(
            url=self.gateway.url,
            deployment=deployment.name if deployment else None,
            replicas=[replica.status() for each in shown for replica in each.replicas],
            models=deployment.shared.recipe.served_names if deployment else [],
            engine_images=deployment.shared.engine_images if deployment else [],
        )

    async def warm(self, request: Warm, say: Say) -> Deployment:
        """A new deployment that fails to start is taken away again."""
        async with self._changing:
            same = [d for d in self._served if d.name == request.name]
            same += [d for d in self._served if request.unnamed and d.request.image == request.image]
            running = same[0] if same and not request.build_only else None
            if running:
                running.check_same(request)
                await self.gateway.listen(request.host, request.port)
            deployment = running or await self._create(request)
        replicas = request.replicas if request.replicas is not None else (running and running.shared.wanted) or 1
        try:
            await self._resize(deployment, replicas, request.timeout, say)
        except BaseException:
            if not running:
                await self.remove(deployment)
            raise
        return deployment

    async def scale(self, request: Scale, say: Say) -> Report:
        deployment = self._find(request.name)
        await self._resize(deployment, request.replicas, request.timeout, say)
        return self.report(deployment)

    async def stop(self, request: Stop) -> list[str]:
        chosen = [self._find(request.name)] if request.name else list(self.deployments)
        await asyncio.gather(*map(self.remove, chosen))
        return [deployment.name for deployment in chosen]

    async def remove(self, deployment: Deployment) -> None:
        await asyncio.shield(self._remove(deployment))

    async def answer_worker(self, message: FromWorker) -> tuple[Done, int | None]:
        for deployment in self.deployments:
            for replica in deployment.replicas:
                if replica.id == message.replica:
                    return await replica.workers.answer(message)
        raise NotFoundError(f"The node agent has no replica {message.replica}.")

    async def _create(self, request: Warm) -> Deployment:
        with contextlib.ExitStack() as undo:
            image = undo.enter_context(Image(self._store, request.image))
            recipe = await asyncio.to_thread(_recipe, request, image)
            if not request.build_only:
                for other in self._served:
                    if taken := other.models.intersection(recipe.served_names):
                        raise InputError(
                            f"The deployment {other.name} already serves {min(taken)}. Choose another name."
                        )
                await self.gateway.listen(request.host, request.port)
            undo.pop_all()
        self.deployments.append(
            Deployment(recipe, image, self._arenas, self._ledger, partial(self._new_id, request.name))
        )
        return self.deployments[-1]

    async def _remove(self, deployment: Deployment) -> None:
        await deployment.stop()
        async with self._changing:
            if deployment in self.deployments:
                self.deployments.remove(deployment)
            if not self._served:
                await self.gateway.close()
        names = [self._store.lookup(name) for other in self.deployments for name in other.shared.engine_images]
        held = {key.image for other in self.deployments for r in other.replicas for key in r.workers.held.values()}
        await asyncio.to_thread(self._arenas.pinned.drop_all_but, held | {name.image for name in names if name})

    def _new_id(self, deployment: str) -> str:
        slug = channel.slug(deployment)
        return f"{slug}-{next(self._numbers.setdefault(slug, itertools.count()))}"

    def _find(self, name: str | None) -> Deployment:
        found = [d for d in self._served if d.name == name] or [
            d for d in self._served if name in (None, channel.slug(d.name))
        ]
        names = ", ".join(deployment.name for deployment in self._served)
        if len(found) > 1:
            raise InputError(f"Several deployments are running. Name one of {names}.")
        if not found:
            raise NotFoundError(f"No deployment {name or ''} is running. Running now: {names or 'none'}.")
        return found[0]

    @staticmethod
    async def _resize(deployment: Deployment, replicas: int, timeout: float, say: Say) -> None:
        deployment.listeners.append(say)
        try:
            async with asyncio.timeout(timeout):
                await deployment.resize(replicas)
        except TimeoutError:
            raise SnapserveError(
                f"The replicas of {deployment.name} were not ready after {timeout:g} s. "
                "Raise --timeout, or see what they were doing with `snapserve logs`."
            ) from None
        finally:
            deployment.listeners.remove(say)


def _recipe(request: Warm, image: Image) -> Recipe:
    try:
        view = write_view(image)
    except DamagedError as damage:
        source.repair(image, damage)
        view = write_view(image)
    return Recipe(request, image, view)
