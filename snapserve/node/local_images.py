"""A cluster node's store: what it holds, reading a model into it, and sending an image to other nodes."""

import contextlib
import logging
import os
import tempfile

from snapserve.api import cluster
from snapserve.api.cluster import ExpectImage, ImageSent, Resolved, ResolveModel, SendImage, StoredFiles, StoreFiles
from snapserve.errors import SnapserveError, error_for
from snapserve.multicast import bucket, push
from snapserve.node.reader_process import ReaderProcess
from snapserve.rpc.trust import Trust
from snapserve.snapshot import arrivals, removal
from snapserve.snapshot.image import Image
from snapserve.snapshot.manifest import CHECKPOINT, DERIVED, PROCESS
from snapserve.snapshot.store import Name, Store

logger = logging.getLogger("snapserve")


class LocalImages:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._listed: list[Name] = []
        self.images: dict[str, list[str]] = {}
        self.names: list[str] = []
        self._leases: dict[str, Image] = {}
        self._fetching: dict[str, ReaderProcess] = {}
        """By image, the readers that have answered early."""

    def refresh(self) -> None:
        """List the store's images again. Blocks."""
        listed = self._store.names()
        if listed == self._listed:
            return
        headers = removal.headers(self._store)
        named = [(name, headers[name.image]) for name in listed if name.image in headers and not name.refused]
        models = [name for name, header in named if header.kind not in (*DERIVED, CHECKPOINT)]
        images: dict[str, list[str]] = {name.image: [] for name in models}
        for name, header in named:
            # An engine image without a canary is still being built.
            if (header.kind == PROCESS or header.canary) and header.source in images:
                images[header.source].append(name.name)
        self._listed = listed
        self.images = images
        self.names = sorted({text for name in models for text in (name.name, name.origin) if text})

    def expect(self, request: ExpectImage) -> Resolved:
        arriving = arrivals.names(self._store)
        has_image = request.image in (*arriving.values(), *self._store.image_ids())
        has_all = has_image and all(name in arriving or self._store.lookup(name) for name in request.derived)
        return Resolved(request.image if has_all else None)

    def send(self, request: SendImage, trusted: Trust) -> ImageSent:
        """Send an image to other nodes. Blocks."""
        with push.prepare(self._store, request.image, dict.fromkeys(request.addresses), trusted) as prepared:
            prepared.send()
        for outcome in prepared.outcomes:
            logger.info("Sent %s: %s", request.image[:12], outcome)
        return ImageSent({outcome.host: outcome.error for outcome in prepared.outcomes if outcome.error})

    def lease(self, images: set[str]) -> None:
        """Protect these images from `gc` if they are here, also while no engine runs here. Blocks."""
        for image in self._leases.keys() - images:
            self._leases.pop(image).close()
        for image in images.intersection(self.images).difference(self._leases):
            with contextlib.suppress(SnapserveError):
                self._leases[image] = Image(self._store, image)

    async def read(self, request: ResolveModel | StoreFiles, environment: dict[str, str]) -> Resolved | StoredFiles:
        with tempfile.TemporaryDirectory() as empty:
            folder = request.folder if request.folder and os.path.isdir(request.folder) else empty
            if isinstance(request, ResolveModel) and not request.reads:
                # Only reading a path or a bucket tells what it holds now, so no process is started to look it up.
                if request.model and os.path.exists(os.path.join(folder, request.model)):
                    return Resolved(None, is_path=True)
                if bucket.is_url(request.model):
                    return Resolved(None)
            reader = await ReaderProcess.start(environment, folder)
            try:
                answer = await reader.ask(request)
                if isinstance(answer, Resolved) and answer.image and answer.is_arriving:
                    self._fetching[answer.image] = reader
                    return answer
                notes = await reader.wait()
            except BaseException:
                reader.kill()
                raise
        if answer is None:
            what = request.model if isinstance(request, ResolveModel) else "the files that vLLM's arguments name"
            raise SnapserveError(f"Reading {what} failed: {reader.failure}")
        if isinstance(request, StoreFiles):
            return cluster.expect(answer, StoredFiles)
        resolved = cluster.expect(answer, Resolved)
        resolved.notes += notes
        return resolved

    async def wait_until_fetched(self, image: str) -> None:
        if reader := self._fetching.get(image):
            await reader.wait()
            self._fetching.pop(image, None)
            if reader.exit_code:
                raise error_for(reader.exit_code, reader.failure)

    def stop_fetching(self) -> None:
        while self._fetching:
            _, reader = self._fetching.popitem()
            reader.kill()
