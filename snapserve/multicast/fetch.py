"""Fetching what one host lacks: the lanes to its upstreams, and the threads that check and store what comes."""

import bisect
import contextlib
import functools
import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import xxhash

from snapserve import metrics
from snapserve.errors import DamagedError, InputError, NotFoundError, SnapserveError
from snapserve.memory.threads import core_count
from snapserve.multicast import cards, chunk_writer, lanes
from snapserve.multicast.backlog import Backlog
from snapserve.multicast.chunk_cache import ChunkCache
from snapserve.multicast.chunk_writer import ArrivedRun
from snapserve.multicast.messages import LONGEST_RUN, Open, Progress, SetUpstreams
from snapserve.multicast.pull_schedule import PullSchedule
from snapserve.multicast.schedule import Schedule, Upstream
from snapserve.multicast.transport import AUTO, RDMA
from snapserve.rpc import handshake
from snapserve.rpc.peer_connection import PeerConnection, PeerError
from snapserve.rpc.trust import Plaintext, Trust
from snapserve.snapshot.arrivals import Board, Sender
from snapserve.snapshot.manifest import CHUNK
from snapserve.snapshot.store import Store
from snapserve.snapshot.writer import ImageWriter

MOST_LANES = 10
# Each lane delays every chunk by its share of the link, so there are more only where the CPU or latency is the limit.
_RATE_FOR_A_LANE = 200e6
# A long run saves CPU time, but a relay passes it on only when all of it has come. So it takes the link this long.
_RUN_SECONDS = 0.004
# Beyond this the CPU is the limit, and an engine that waits for the chunks comes before the disk.
_RATE_THAT_NEEDS_THE_CPU = 2e9
_LOOKAHEAD = 4 * LONGEST_RUN  # As many chunks as a lane can be waiting for.
_CHECK_SECONDS = 0.05
_FIRST_CHECK_SECONDS = 0.01
_ENOUGH_FOR_A_RATE = 8 * CHUNK
_RETRIES = 2
_RECONNECT_SECONDS = 5.0
_MOST_NOTES = 8


def run_length(rate: float) -> int:
    """How many chunks of full size to ask for together from an upstream that sends this many bytes a second."""
    return min(max(math.ceil(rate * _RUN_SECONDS / CHUNK), 1), LONGEST_RUN)


@dataclass(eq=False)
class _Lane:
    fetch: "PeerFetch"
    upstream: Upstream
    address: str
    connection: PeerConnection | None = None
    is_dropped: bool = False
    transport: str = ""
    run_size: int = CHUNK
    is_forgeable: bool = True
    """Whether somebody without the token could change its bytes."""
    _checksums: list[bytes] = field(default_factory=list)
    _coming_chunk_size: int = CHUNK
    """The mean of the next few. Compile caches have thousands of small chunks."""

    @property
    def run_length(self) -> int:
        return min(self.run_size // self._coming_chunk_size, LONGEST_RUN, self.fetch.cache.longest_run)

    def next_run(self, most: int) -> list[int]:
        schedule = self.fetch.schedule
        with self.fetch.lock:
            first = None if self.is_dropped else schedule.take(self)
            if first is None:
                return []
            sizes = self.fetch.cache.table.sizes[first : first + _LOOKAHEAD].tolist()
            self._coming_chunk_size = sum(sizes) // len(sizes)
            fitting = bisect.bisect_right(list(itertools.accumulate(sizes[:most])), self.run_size)
            following = range(first + 1, first + fitting)
            return [first, *itertools.takewhile(functools.partial(schedule.take_also, self), following)]

    def arrived(self, chunks: list[int], slots: list[int]) -> None:
        checksums = self._checksums
        self._checksums = []
        self.fetch.accept(self, chunks, slots, checksums)

    def on_landed(self, data: memoryview) -> None:
        self._checksums.append(xxhash.xxh3_128_digest(data))

    def lacking(self, chunk: int) -> None:
        with self.fetch.lock:
            self.fetch.schedule.lacking(self, chunk)
            self.fetch.lock.notify_all()

    def requeue(self, chunks: list[int]) -> None:
        with self.fetch.lock:
            self.fetch.schedule.closed(self, chunks)

    def drop(self) -> None:
        self.is_dropped = True
        if self.connection:
            self.connection.interrupt()


class PeerFetch:
    def __init__(
        self, cache: ChunkCache, transfer: str, images: list[str], trust: Trust, is_pull: bool = False
    ) -> None:
        """A pull uses all its upstreams at once. A host in a push uses the first, as the push's plan expects."""
        self._is_pull = is_pull
        self.cache = cache
        self._transfer = transfer
        self._images = images
        self._trust = trust
        self.lock = threading.Condition()
        # One reading for both lists, because serving a peer can find a stored chunk damaged at any time.
        on_disk = cache.on_disk()
        self._stored = np.flatnonzero(on_disk).tolist()
        needed = np.flatnonzero(~on_disk).tolist()
        self.schedule: Schedule = (
            PullSchedule(needed, cache.table.sizes.tolist(), time.monotonic) if is_pull else Backlog(needed)
        )
        self._missing = int(cache.table.sizes[~on_disk].sum())
        self._received = 0
        self._served = Counter[Upstream]()
        self._assigned = SetUpstreams([], AUTO)
        self._lanes: dict[_Lane, threading.Thread] = {}
        self._numbers = itertools.count()
        self._failures: dict[str, SnapserveError] = {}
        self._reconnect_at: dict[str, float] = {}
        self._rounds = 0
        self._moved_at = time.monotonic()
        self._transport: str | None = None
        self._transport_of: dict[Upstream, str] = {}
        self._by_transport = Counter[tuple[str, ...]]()
        self._notes: list[str] = []
        self._error: BaseException | None = None
        self._chunk_writer: chunk_writer.ChunkWriter | None = None

    def progress(self) -> Progress:
        with self.lock:
            upstream = self.schedule.upstreams[0][0] if self.schedule.upstreams else None
            transport = self._transport
            if self._is_pull and self._served:
                busiest, _ = self._served.most_common(1)[0]
                upstream = busiest[0]
                transport = self._transport_of[busiest]
            return Progress(self._missing, self._received, upstream, transport, list(self._notes))

    def served(self) -> dict[str, int]:
        """The bytes of the chunks that were kept, by their upstream's first address. The largest share is first."""
        with self.lock:
            return {upstream[0]: size for upstream, size in self._served.most_common()}

    def set_upstreams(self, message: SetUpstreams) -> None:
        with self.lock:
            self._assigned = message
            first = [tuple(upstream) for upstream in message.upstreams[:1]]
            for lane in [lane for lane in self._lanes if lane.upstream not in first]:
                lane.drop()
            self._rank_upstreams()

    def fail(self, error: BaseException) -> None:
        with self.lock:
            self._error = self._error or error
            self.lock.notify_all()

    def announce(self, store: Store, images: Mapping[str, tuple[str, bytes]]) -> "contextlib.closing[Board]":
        """Let this host's engines read the images as they arrive. Keep it up until they are committed."""
        sender = Sender(next(iter(self._assigned.upstreams), []), self._transfer, self._images)
        return contextlib.closing(Board(store, self.cache.table.rows["name"], images, sender))

    def run(self, writer: ImageWriter, board: Board, on_progress: Callable[[], None] | None = None) -> None:
        """Returns when every chunk is verified and durable. On failure, those that arrived are kept."""
        self._chunk_writer = chunk_writer.ChunkWriter(self.cache, writer, board)
        stop = threading.Event()
        writing = self._spawn(self._chunk_writer.run)
        checking = self._spawn(
            lambda: chunk_writer.check_stored(self.cache, board, self._stored, self._on_damaged, stop)
        )
        try:
            self._supervise(checking, on_progress)
        finally:
            stop.set()
            with self.lock:
                for lane in self._lanes:
                    lane.drop()
                connected = [thread for lane, thread in self._lanes.items() if lane.connection]
            # No thread may use the cache's memory after this. A lane that is still connecting never will.
            for thread in (*connected, checking):
                thread.join()
            self._chunk_writer.end()
            writing.join()
            self.cache.is_filling = False
            metrics.RECEIVED_BYTES.add_all(self._by_transport, self.cache.store.root)
        if self._error:
            raise self._error

    def _spawn(self, work: Callable[[], None], daemon: bool | None = None) -> threading.Thread:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self.fail(error)
            with self.lock:
                self.lock.notify_all()

        thread = threading.Thread(target=run, name="snapserve-fetch", daemon=daemon)
        thread.start()
        return thread

    def _supervise(self, checking: threading.Thread, on_progress: Callable[[], None] | None) -> None:
        assert self._chunk_writer is not None
        since = time.monotonic()
        before = Counter[Upstream]()
        rates: dict[Upstream, float] = {}
        while True:
            if on_progress:
                on_progress()
            with self.lock:
                now = time.monotonic()
                if self._error or not (self._missing or checking.is_alive()):
                    return
                gained = self._served - before
                # A fast link gets its lanes without waiting for a whole period.
                if now - since > _CHECK_SECONDS or (not rates and gained.total() >= _ENOUGH_FOR_A_RATE):
                    rates = {upstream: size / (now - since) for upstream, size in gained.items()}
                    since = now
                    before = self._served.copy()
                if self._missing:
                    self._forget_old_failures()
                    self._raise_if_stuck(now)
                    self._open_lanes(rates)
                    for lane in self._lanes:
                        lane.run_size = CHUNK * run_length(rates.get(lane.upstream, 0))
                    self._chunk_writer.gives_way = sum(rates.values()) > _RATE_THAT_NEEDS_THE_CPU
                else:
                    self._moved_at = now
                self.lock.wait(_CHECK_SECONDS if self._missing and rates else _FIRST_CHECK_SECONDS)

    def _forget_old_failures(self) -> None:
        """Let a holder that was lost be tried again, since those that are left may be slow.

        Only arriving chunks bring that about. So a pull still ends when all its holders are lost.
        """
        for address in [address for address, due in self._reconnect_at.items() if due < self._moved_at]:
            del self._reconnect_at[address]
            del self._failures[address]
            self._rank_upstreams()

    def _raise_if_stuck(self, now: float) -> None:
        if not self.schedule.upstreams:
            errors = list(self._failures.values())
            if self._is_pull:
                errors = [error for error in errors if not isinstance(error, NotFoundError)] or errors
            if self._rounds >= _RETRIES or all(isinstance(error, InputError) for error in errors):
                kind = type(errors[-1]) if errors else SnapserveError
                raise kind(" ".join(dict.fromkeys(map(str, errors))) or "No host has what this one lacks.")
            self._retry_all()
        elif (chunk := self.schedule.unavailable()) is not None:
            if self._reconnect_at and self._rounds < _RETRIES:
                # A holder that was lost may have it.
                self._retry_all()
                return
            raise DamagedError(
                f"No host in reach has a sound copy of {self.cache.table.owners(chunk)}. "
                "Check the source with `snapserve verify`."
            )
        elif now - self._moved_at > 2 * lanes.STALL_SECONDS:
            raise SnapserveError(f"Nothing has come from {self.schedule.upstreams[0][0]} for two minutes.")

    def _retry_all(self) -> None:
        self._rounds += 1
        self.lock.wait(0.2 * self._rounds)
        self._failures.clear()
        self._reconnect_at.clear()
        self._rank_upstreams()

    def _rank_upstreams(self) -> None:
        upstreams = map(tuple, self._assigned.upstreams)
        self.schedule.upstreams = [u for u in upstreams if not all(address in self._failures for address in u)]
        self.lock.notify_all()

    def _open_lanes(self, rates: Mapping[Upstream, float]) -> None:
        for upstream in self.schedule.in_demand():
            addresses = [address for address in upstream if address not in self._failures]
            wanted = min(1 + int(rates.get(upstream, 0) / _RATE_FOR_A_LANE), MOST_LANES, core_count())
            wanted = max(wanted, len(addresses), len(cards.cards()) if self._transport_of.get(upstream) == RDMA else 1)
            running = [lane.address for lane in self._lanes if lane.upstream == upstream and not lane.is_dropped]
            while len(running) < wanted:
                address = min(addresses, key=running.count)
                running.append(address)
                lane = _Lane(self, upstream, address)
                # A daemon, because a handshake with a silent host cannot be interrupted.
                self._lanes[lane] = self._spawn(functools.partial(self._run_lane, lane), daemon=True)

    def _run_lane(self, lane: _Lane) -> None:
        cache = self.cache
        requested = self._assigned.transport
        try:
            with handshake.connect(lane.address, self._trust) as connection:
                with self.lock:
                    if lane.is_dropped:
                        return
                    lane.connection = connection
                request = Open(self._transfer, self._images, next(self._numbers))
                transport, reason = lanes.negotiate_as_receiver(connection, cache, request, requested)
                with self.lock:
                    lane.transport = transport.name
                    lane.is_forgeable = transport.name == RDMA and connection.plaintext is not Plaintext.BULK
                    self._transport = transport.name
                    self._transport_of[lane.upstream] = transport.name
                    if reason:
                        self._note(f"uses TCP, because {reason}")
                lanes.receive(connection, cache, transport, lane)
        except SnapserveError as error:
            self._on_lane_failed(lane, error)
        finally:
            with self.lock, contextlib.suppress(KeyError):
                del self._lanes[lane]

    def _on_lane_failed(self, lane: _Lane, error: SnapserveError) -> None:
        with self.lock:
            if lane.is_dropped:
                return
            is_new = lane.address not in self._failures
            self._failures[lane.address] = error
            self._rank_upstreams()
            if self._is_pull and isinstance(error, NotFoundError):
                # A pull tries every node that is listed, and not every node has every model.
                return
            if self._is_pull and isinstance(error, PeerError):
                self._reconnect_at[lane.address] = time.monotonic() + _RECONNECT_SECONDS
            self._note(f"stopped fetching from {lane.address}: {error}")
        if is_new:
            metrics.FAILURES.add(1, "transfer", home=self.cache.store.root)

    def accept(self, lane: _Lane, chunks: list[int], slots: list[int], checksums: list[bytes]) -> None:
        """Verify a run, and pass it on to the next host, to engines and to the disk.

        `checksums` are those of its bytes, if the lane has computed them.
        """
        cache = self.cache
        assert self._chunk_writer is not None
        if checksums and not lane.is_forgeable:
            verdicts = [found == cache.table.checksum(chunk) for chunk, found in zip(chunks, checksums, strict=True)]
        else:
            matches = cache.matches_name if lane.is_forgeable else cache.matches_checksum
            verdicts = list(map(matches, chunks, map(cache.bytes_in, slots, chunks)))
        kept = ArrivedRun([], [], are_names_checked=lane.is_forgeable)
        with self.lock:
            for chunk, slot, is_intact in zip(chunks, slots, verdicts, strict=True):
                if self._count_arrival(lane, chunk, is_intact):
                    kept.chunks.append(chunk)
                    kept.slots.append(slot)
                else:
                    cache.release([slot])
            if kept.chunks:
                cache.publish(kept.chunks, kept.slots)
                self._chunk_writer.add(kept)
                self._rounds = 0
                self._moved_at = time.monotonic()
            if not (all(verdicts) and self._missing):
                self.lock.notify_all()

    def _count_arrival(self, lane: _Lane, chunk: int, is_intact: bool) -> bool:
        """Returns True for the first intact copy of a chunk."""
        size = int(self.cache.table.sizes[chunk])
        self._by_transport["image", lane.transport] += size
        if not is_intact:
            self._received += size
            self._note(f"got a damaged chunk from {lane.address}, and asked for it again")
            self.schedule.damaged(lane, chunk)
            return False
        if not self.schedule.arrived(lane, chunk):
            return False
        self._received += size
        self._served[lane.upstream] += size
        self._missing -= size
        return True

    def _on_damaged(self, chunk: int) -> None:
        with self.lock:
            self._missing += int(self.cache.table.sizes[chunk])
            self._note("had a damaged chunk in its store, and fetched it again")
            self.schedule.add(chunk)
            self.lock.notify_all()

    def _note(self, text: str) -> None:
        if text not in self._notes and len(self._notes) < _MOST_NOTES:
            self._notes.append(text)
