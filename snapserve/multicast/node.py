"""A node: it serves its store to peers, and fetches and relays what a push sends it."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from snapserve.errors import InputError, NotFoundError
from snapserve.memory.limits import available_memory
from snapserve.multicast import bundle, chunk_writer, lanes, pinned_copies, rdma_settings
from snapserve.multicast.bundle import Bundle, ChunkTable
from snapserve.multicast.chunk_cache import ChunkCache
from snapserve.multicast.fetch import PeerFetch
from snapserve.multicast.job import PushJob
from snapserve.multicast.messages import Cancel, Find, Found, Open, PreparePush, PushPrepared, Rejoin, SetUpstreams
from snapserve.rpc import addresses
from snapserve.rpc.peer_connection import SILENCE_SECONDS, PeerConnection, PeerError
from snapserve.rpc.peer_listener import PeerListener
from snapserve.rpc.trust import Trust
from snapserve.snapshot.image import Image
from snapserve.snapshot.store import Store
from snapserve.snapshot.writer import ImageWriter

_STOPPED = "The node was stopped."
_PLANNING_SECONDS = 600
_FASTER_THAN_COMPRESSING = 40e9 / 8  # Bytes a second. Eight lanes compress less than this.

Handler = Callable[[PeerConnection, Any], None]
"""Serves a connection on that connection's thread. It is given the first message."""


@dataclass
class _Transfer:
    cache: ChunkCache
    users: int = 0


class Node:
    def __init__(
        self,
        store: Store,
        listen: list[str],
        trust: Trust,
        rack: str = "",
        rate: float | None = None,
        memory: int | None = None,
        is_busy: Callable[[], bool] = lambda: False,
        handlers: Mapping[type, Handler] | None = None,
    ) -> None:
        """Start listening.

        `rate` is its links' bytes a second. `memory` is the most that a transfer holds ahead of the disk.
        `handlers` serve connections that are not about images, by the type of their first message.
        """
        rdma_settings.check()
        self._store = store
        self._trust = trust
        self._rack = rack
        self._rate = rate
        self._memory = available_memory() // 4 if memory is None else memory
        self._is_busy = is_busy
        self._handlers: dict[type, Handler] = {
            Find: self._find,
            Open: self._serve_lane,
            PreparePush: self._prepare_push,
            Rejoin: self._rejoin,
            **(handlers or {}),
        }
        self._transfers: dict[str, _Transfer] = {}
        self._transfers_lock = threading.Lock()
        self._jobs: dict[str, PushJob] = {}
        self._listener = PeerListener(listen, trust, tuple(self._handlers), self._answer)
        self.addresses = self._listener.addresses
        self._closed = threading.Event()
        self._listener.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Stop serving. Chunks that have arrived are kept."""
        self._closed.set()
        self._listener.stop_accepting()
        for job in list(self._jobs.values()):
            job.cancel(_STOPPED)
        self._listener.close()

    def _answer(self, connection: PeerConnection, request: object) -> None:
        self._handlers[type(request)](connection, request)

    def _find(self, connection: PeerConnection, request: Find) -> None:
        with bundle.from_store(self._store, request.reference, request.with_engines) as found:
            connection.send(Found(found.entries, self._other_addresses(connection)), found.manifests)

    def _serve_lane(self, connection: PeerConnection, request: Open) -> None:
        with self._cache(request.transfer, lambda: self._stored(request.images)) as cache:
            compressed = cache.table.compressible if self._gains_by_compressing(connection) else ()
            lanes.serve(connection, cache, request, compressed, cache.file_ranges)

    def _gains_by_compressing(self, connection: PeerConnection) -> bool:
        if self._rate:
            return self._rate < _FASTER_THAN_COMPRESSING
        host = connection.local_host
        return not addresses.is_loopback(host) and addresses.link_rate([host]) < _FASTER_THAN_COMPRESSING

    def _prepare_push(self, connection: PeerConnection, request: PreparePush) -> None:
        found = bundle.from_peer(connection, request.entries)
        manifests = [manifest for _, manifest in found.narrowed(request.parts)]
        with self._cache(request.transfer, lambda: ChunkTable(manifests)) as cache:
            self._join_push(connection, request, found, cache)

    def _rejoin(self, connection: PeerConnection, request: Rejoin) -> None:
        if job := self._jobs.get(request.transfer):
            job.report_to(connection)

    def _stored(self, images: list[str]) -> ChunkTable:
        """The chunks of those images that the store has. Hosts with one model often differ in its engine images."""
        manifests = []
        errors = []
        for image in images:
            try:
                with Image(self._store, image) as opened:
                    manifests.append(opened.manifest)
            except NotFoundError as error:
                errors.append(error)
        if not manifests:
            raise errors[0]
        return ChunkTable(manifests)

    @contextlib.contextmanager
    def _cache(self, name: str, table: Callable[[], ChunkTable]) -> Iterator[ChunkCache]:
        """All connections of one transfer share a cache."""
        with self._transfers_lock:
            if name not in self._transfers:
                cache = ChunkCache(self._store, table(), self._memory)
                self._transfers[name] = _Transfer(cache)
                if cache.on_disk().any():
                    pinned_copies.add_to(cache)
            transfer = self._transfers[name]
            transfer.users += 1
        try:
            yield transfer.cache
        finally:
            with self._transfers_lock:
                transfer.users -= 1
                is_last = not transfer.users
                if is_last:
                    del self._transfers[name]
            if is_last:
                transfer.cache.closing.close()

    def _other_addresses(self, connection: PeerConnection) -> list[str]:
        hosts = {address: addresses.parse(address)[0] for address in self.addresses}
        return [
            address
            for address, host in hosts.items()
            if host not in (connection.local_host, "0.0.0.0", "::")
            and addresses.is_loopback(host) == addresses.is_loopback(connection.local_host)
        ][:15]

    def _join_push(self, connection: PeerConnection, request: PreparePush, found: Bundle, cache: ChunkCache) -> None:
        if cache.is_filling:
            raise InputError("This node is named twice in one push. Give it once; its other addresses are found.")
        fetch = PeerFetch(cache, request.transfer, found.images, self._trust)
        others = self._other_addresses(connection)
        rate = self._rate or addresses.link_rate(
            [connection.local_host, *(addresses.parse(each)[0] for each in others)]
        )
        busy = self._is_busy() or len(self._transfers) > 1
        cache.is_filling = True

        def work() -> None:
            writer = cache.closing.enter_context(ImageWriter(self._store, threads=chunk_writer.THREADS))
            with fetch.announce(self._store, found.to_announce(self._store, request.parts)) as board:
                fetch.run(writer, board)
                found.commit(writer, self._store, request.parts)

        try:
            connection.send(PushPrepared(others, self._rack, rate, busy, fetch.progress().missing))
            message = connection.receive((SetUpstreams, Cancel), _PLANNING_SECONDS)
            if isinstance(message, SetUpstreams):
                fetch.set_upstreams(message)
                job = PushJob(found.entries[0].name, fetch, work)
                self._jobs[request.transfer] = job
                self._run_job(request.transfer, job, connection)
        finally:
            cache.is_filling = False

    def _run_job(self, transfer: str, job: PushJob, connection: PeerConnection) -> None:
        try:
            if self._closed.is_set():
                job.cancel(_STOPPED)
            job.report_to(connection)
        except PeerError:
            job.wait()
            # The push may be about to rejoin over another link.
            if len(self.addresses) > 1:
                self._closed.wait(4 * SILENCE_SECONDS)
            raise
        finally:
            job.wait()
            del self._jobs[transfer]
