"""Getting images to nodes: a model is read once for the cluster, and nodes that need it together share a multicast."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Coroutine, Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from snapserve.api.cluster import (
    AwaitImage,
    ExpectImage,
    ImageSent,
    Resolved,
    ResolveModel,
    SendImage,
    StoredFiles,
    StoreFiles,
)
from snapserve.controller.nodes import NodeHandle, NodeHandles
from snapserve.engine import option_files
from snapserve.engine.arguments import Arguments
from snapserve.engine.spec import RevisionSpec
from snapserve.errors import NotFoundError, SnapserveError
from snapserve.rpc.messages import Done, Event, OnEvent
from snapserve.units import count

logger = logging.getLogger("snapserve")

_GATHERING_SECONDS = 0.3
_FAILING_SECONDS = 1  # Until a fetch that has failed is known to have.


@dataclass
class _Multicast:
    targets: list[NodeHandle] = field(default_factory=list)
    engine_images: list[str] | None = None
    """Set once it has begun, and takes no more targets."""
    errors: dict[str, str] = field(default_factory=dict)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _Fetch(_Multicast):
    """An image on its way into the cluster. Its one target starts replicas meanwhile, as in a multicast."""

    model: str = ""


class ImageDistributor:
    def __init__(self, nodes: NodeHandles, placing: asyncio.Lock) -> None:
        """Replicas that wait for `placing` join the multicast that is being gathered."""
        self._nodes = nodes
        self._placing = placing
        self._running: dict[tuple[str, str], _Multicast] = {}
        """By image and target."""
        self._gathering: dict[str, _Multicast] = {}
        self._fetches: dict[str, _Fetch] = {}
        """By image."""
        self._fetch_errors: dict[str, Exception] = {}
        """By image, if its last fetch has failed."""
        self._reading: dict[str, asyncio.Lock] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def holders(self, image: str) -> list[NodeHandle]:
        """The nodes that hold the image. Those with the most engine images come first."""
        holders = [node for node in self._nodes if image in node.state.images]
        return sorted(holders, key=lambda node: (-len(node.state.images[image]), not node.is_up))

    def is_in_cluster(self, image: str) -> bool:
        return image in self._fetches or bool(self.holders(image))

    def is_on(self, image: str, node: NodeHandle) -> bool:
        """Whether the node holds the image, or is the one that fetches it."""
        return image in node.state.images or (image in self._fetches and node in self._fetches[image].targets)

    async def resolve(self, request: ResolveModel, caller: NodeHandle, on_event: OnEvent) -> str:
        """Find or read a model, and return its image's id.

        A path is one on the caller's node. A name or a hub id is looked for on all nodes first.
        """
        async with self._reading.setdefault(request.model, asyncio.Lock()):
            for fetch in [each for each in self._fetches.values() if each.model == request.model]:
                await fetch.ended.wait()
            found = await caller.ask(msgspec.structs.replace(request, reads=False), Resolved)
            holder = caller
            others = [node for node in self._nodes if node is not caller and request.model in node.state.names]
            while not (found.image or found.is_path) and others:
                with contextlib.suppress(SnapserveError):
                    lookup = msgspec.structs.replace(request, reads=False, folder=None)
                    holder = others.pop()
                    found = await holder.ask(lookup, Resolved)
            if not found.image:
                if not found.is_path:
                    holder = caller
                on_event(Event(f"Reading {request.model} on {holder.name}."))
                found = await holder.ask(request, Resolved)
            for text in found.notes:
                on_event(Event(text))
            self._fetch_errors.pop(found.image or "", None)
            if found.image and found.is_arriving and (found.image, holder.id) not in self._running:
                fetch = _Fetch([holder], engine_images=[], model=request.model)
                self._fetches[found.image] = self._running[found.image, holder.id] = fetch
                self._spawn(self._follow_fetch(found.image, fetch))
            await holder.refresh()
        return found.image or ""

    async def _follow_fetch(self, image: str, fetch: _Fetch) -> None:
        (node,) = fetch.targets
        try:
            await node.ask(AwaitImage(image), Done)
            await node.refresh()
        except Exception as error:
            logger.warning("%s did not get %s: %s", node.name, fetch.model, error)
            fetch.errors[node.id] = str(error)
            self._fetch_errors[image] = error
        finally:
            if self._fetches.get(image) is fetch:
                del self._fetches[image]
            del self._running[image, node.id]
            fetch.ended.set()

    async def raise_if_not_fetched(self, image: str) -> None:
        """For use after a start has failed. If the image's fetch failed first, that is the cause."""
        if fetch := self._fetches.get(image):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(fetch.ended.wait(), _FAILING_SECONDS)
        if error := self._fetch_errors.pop(image, None):
            raise error

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def store_files(self, spec: RevisionSpec, caller: NodeHandle) -> dict[str, str]:
        """Store the files that the spec's arguments name, on the caller's node."""
        if not option_files.references(Arguments(spec.arguments)):
            return {}
        stored = await caller.ask(StoreFiles(spec.arguments, spec.environment, spec.folder), StoredFiles)
        await caller.refresh()
        return stored.files

    async def bring_files(self, images: set[str], node: NodeHandle, on_event: OnEvent) -> None:
        if not all(map(self.holders, images)):  # An engine has just stored an adapter.
            refreshes = (each.refresh() for each in self._nodes if each.is_up)
            await asyncio.gather(*refreshes, return_exceptions=True)
        await asyncio.gather(*(self.bring(image, node, on_event) for image in images))

    async def bring(self, image: str, node: NodeHandle, on_event: OnEvent, also: Iterable[NodeHandle] = ()) -> None:
        """Send an image and its engine images to a node. Returns once it can open them, even if they still arrive."""
        with node.in_use():
            if not node.is_up:
                await node.refresh()
            while multicast := self._join(image, node, on_event):
                for other in also:
                    self._join(image, other, on_event)
                while not multicast.ended.is_set():
                    has_all = multicast.engine_images is not None and set(self._engine_images(image)) <= set(
                        multicast.engine_images
                    )
                    if has_all and (await node.ask(ExpectImage(image, multicast.engine_images or []), Resolved)).image:
                        return
                    await asyncio.sleep(0.05)
                if error := multicast.errors.get(node.id):
                    raise SnapserveError(f"{node.name} did not get the image: {error}")
                if set(self._engine_images(image)) <= set(multicast.engine_images or ()):
                    return

    async def stored(self, image: str, node: NodeHandle) -> None:
        """Wait until the image has finished arriving on the node."""
        if multicast := self._running.get((image, node.id)):
            await multicast.ended.wait()

    def _engine_images(self, image: str) -> list[str]:
        return next((holder.state.images[image] for holder in self.holders(image)), [])

    def _has_all(self, image: str, node: NodeHandle) -> bool:
        return image in node.state.images and set(self._engine_images(image)) <= set(node.state.images[image])

    def _join(self, image: str, node: NodeHandle, on_event: OnEvent) -> _Multicast | None:
        """The multicast that sends the image to the node, which is started if need be. None if it lacks nothing."""
        key = (image, node.id)
        if key not in self._running and not self._has_all(image, node):
            if image not in self._gathering:
                self._gathering[image] = _Multicast()
                self._spawn(self._run(image, self._gathering[image], on_event))
            self._running[key] = self._gathering[image]
            self._running[key].targets.append(node)
        return self._running.get(key)

    async def _run(self, image: str, multicast: _Multicast, on_event: OnEvent) -> None:
        targets = multicast.targets
        try:
            async with self._placing:
                pass
            await asyncio.sleep(_GATHERING_SECONDS)
            fetch = self._fetches.get(image)
            if fetch:
                await fetch.ended.wait()
            del self._gathering[image]
            if fetch and fetch.errors and not self.holders(image):
                raise SnapserveError(*fetch.errors.values())
            with contextlib.ExitStack() as held:
                await self._send(image, multicast, held, on_event)
        except Exception as error:
            multicast.errors = {node.id: str(error) for node in targets}
        finally:
            for node in targets:
                del self._running[image, node.id]
            multicast.ended.set()

    async def _send(self, image: str, multicast: _Multicast, held: contextlib.ExitStack, on_event: OnEvent) -> None:
        targets = multicast.targets
        complete = [node for node in self.holders(image) if self._has_all(image, node)]
        if not complete:
            raise NotFoundError("no node holds it any more. Run `snapserve warm` again, which reads the model.")
        # Each further holder heads a chain.
        source = complete[0]
        other_sources = [node for node in complete[1:] if node.is_up][: len(targets) - 1]
        for node in (*targets, *other_sources):
            held.enter_context(node.in_use())
        await asyncio.gather(*(node.refresh() for node in targets if not node.state.address), return_exceptions=True)
        multicast.errors = {node.id: "its node actor does not start" for node in targets if not node.state.address}
        nodes = {node.state.address: node for node in (*targets, *other_sources) if node.state.address}
        multicast.engine_images = self._engine_images(image)
        started = time.monotonic()
        on_event(Event(f"Sending the image from {source.name} to {count(len(targets), 'node')}."))
        sent = await source.ask(SendImage(image, list(nodes)), ImageSent)
        multicast.errors |= {nodes[address].id: error for address, error in sent.errors.items()}
        arrived = [node for node in targets if node.id not in multicast.errors]
        on_event(Event(f"The image is on {count(len(arrived), 'more node')} after {time.monotonic() - started:.2f} s."))
        await asyncio.gather(*(node.refresh() for node in arrived), return_exceptions=True)
