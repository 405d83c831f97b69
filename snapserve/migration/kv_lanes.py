"""Sending KV buffers to another host's node. Each lane is one connection, and uses one of multicast's transports."""

import contextlib
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec

from snapserve.memory.pages import round_up, view
from snapserve.migration.gpu_direct import RdmaTargets, chunk_name
from snapserve.migration.kv_buffer import KVBuffer
from snapserve.migration.session_messages import BufferRange, JoinSession, RangeReceived
from snapserve.multicast import lanes
from snapserve.multicast.messages import Cancel, Open
from snapserve.multicast.rail_trials import ReceivingRdma
from snapserve.multicast.rdma import RailFailed
from snapserve.multicast.transport import TCP, kv_transport
from snapserve.rpc import handshake
from snapserve.rpc.peer_connection import PeerConnection, PeerError
from snapserve.rpc.trust import Plaintext, Trust
from snapserve.snapshot.manifest import CHUNK

_LANES = 8
_DRAINING_SECONDS = 30  # For what a slow link still has in its buffers.
_NO_IMAGE = "0" * 64


class _Chunks:
    """A range of a KV buffer, as the `Slots` and the `ChunkSink` of a lane.

    Each chunk is its own slot, and is named by its number. The rank verifies the blocks later.
    """

    run_length = 8
    on_landed = None

    def __init__(self, address: int, size: int) -> None:
        self.closing = contextlib.ExitStack()
        self.whole = view(address, size)
        self._address = address
        self._size = size
        self._count = round_up(size, CHUNK) // CHUNK
        self._unasked = iter(range(self._count))
        self._next_empty = 0

    def find(self, digests: list[bytes]) -> list[int | None]:
        return [chunk if chunk < self._count else None for chunk in map(int.from_bytes, digests)]

    def digest(self, chunk: int) -> bytes:
        return chunk_name(chunk)

    def address(self, slot: int) -> int:
        return self._address + slot * CHUNK

    def bytes_in(self, slot: int, chunk: int) -> memoryview:
        return view(self.address(slot), min(CHUNK, self._size - slot * CHUNK))

    def borrow(self, chunks: Sequence[int], seconds: float) -> list[int]:
        return list(chunks)

    def borrow_empty(self, count: int, seconds: float) -> list[int]:
        first = self._next_empty
        self._next_empty += count
        return list(range(first, first + count))

    def release(self, slots: Sequence[int]) -> None:
        self._next_empty = slots[0]

    def next_run(self, most: int) -> list[int]:
        return list(itertools.islice(self._unasked, most))

    def arrived(self, chunks: list[int], slots: list[int]) -> None:
        pass

    def lacking(self, chunk: int) -> None:
        raise PeerError("A part of the KV blocks was not sent.")

    def requeue(self, chunks: list[int]) -> None:
        # Chunks arrive in order, so all after the first of these are missing too.
        if chunks:
            self._unasked = iter(range(chunks[0], self._count))
            self._next_empty = chunks[0]


def split_into_ranges(buffers: list[KVBuffer], lane_count: int, transport: str) -> list[list[BufferRange]]:
    """For each lane, the range of each rank's buffer that it carries. A range starts where a chunk does."""
    by_lane: list[list[BufferRange]] = [[] for _ in range(lane_count)]
    for rank, buffer in enumerate(buffers):
        size = buffer.contents.size
        step = round_up(size, lane_count * CHUNK) // lane_count
        for lane, ranges in enumerate(by_lane):
            start = lane * step
            if start < size:
                ranges.append(BufferRange(rank, start, min(start + step, size), lane, transport))
    return by_lane


def _chunks(buffers: list[KVBuffer], part: BufferRange) -> _Chunks:
    fits = 0 <= part.rank < len(buffers) and 0 <= part.start < part.end <= buffers[part.rank].mapping.size
    if not fits or part.start % CHUNK:
        raise PeerError("KV blocks were sent for a place outside their buffer.")
    return _Chunks(buffers[part.rank].mapping.address + part.start, part.end - part.start)


def _with_allowed_transport(part: BufferRange, connection: PeerConnection) -> BufferRange:
    transport = kv_transport(part.transport, connection.plaintext is Plaintext.BULK)
    return msgspec.structs.replace(part, transport=transport)


def send_range(connection: PeerConnection, buffers: list[KVBuffer], part: BufferRange) -> str:
    """Send a range, and wait until it has arrived. Returns the transport that was used."""
    part = _with_allowed_transport(part, connection)
    chunks = _chunks(buffers, part)
    with chunks.closing:
        if part.transport == TCP:  # Asking for each chunk would take longer than a last copy's bytes do.
            connection.send_bulk(part, [chunks.whole])
        else:
            connection.send(part)
            lanes.serve(connection, chunks, connection.receive(Open))
    return connection.receive(RangeReceived, _DRAINING_SECONDS).transport


def receive_range(
    connection: PeerConnection,
    buffers: list[KVBuffer],
    extra_seconds: float = 0,
    rdma_targets: RdmaTargets | None = None,
) -> tuple[str, int]:
    """Receive what one `send_range` sends. Returns the transport that was used, and the number of bytes."""
    part = _with_allowed_transport(connection.receive(BufferRange, extra_seconds), connection)
    chunks = _chunks(buffers, part)
    with chunks.closing:
        if part.transport == TCP:
            connection.read_bulk([chunks.whole])
            used = TCP
        else:
            used = _ask_for_range(connection, chunks, part, rdma_targets)
            connection.send(Cancel())
    connection.send(RangeReceived(used))
    return used, part.end - part.start


def _ask_for_range(
    connection: PeerConnection, chunks: _Chunks, part: BufferRange, rdma_targets: RdmaTargets | None
) -> str:
    """Fetch a range chunk by chunk, into its GPU if that can be done. Returns the transport that was used."""
    request = Open("blocks", [_NO_IMAGE], part.lane)
    gpu = rdma_targets.pci_address(part.rank) if rdma_targets else None
    transport, _ = lanes.negotiate_as_receiver(connection, chunks, request, part.transport, gpu)
    with contextlib.closing(transport):
        if rdma_targets and isinstance(transport, ReceivingRdma):
            try:
                if rdma_targets.read(connection, transport, part):
                    return transport.name
            except RailFailed:
                transport = lanes.replace_rail(connection, chunks, transport)
        return lanes.receive(connection, chunks, transport, chunks)


class KVSender:
    """The lanes that fill the KV buffers of one session. They are opened when they are first needed."""

    def __init__(self, address: str, trust: Trust, session: str, transport: str) -> None:
        self._address = address
        self._trust = trust
        self._session = session
        self._transport = transport
        self._connections: list[PeerConnection] = []
        self._threads = ThreadPoolExecutor(_LANES, "snapserve-lane")
        self._is_interrupted = False

    def send(self, buffers: list[KVBuffer]) -> None:
        def open_lane(_: int) -> None:
            self._connections.append(handshake.connect(self._address, self._trust, JoinSession(self._session)))
            if self._is_interrupted:
                raise PeerError("The session has ended.")

        def send_ranges(connection: PeerConnection, ranges: list[BufferRange]) -> None:
            for part in ranges:
                if send_range(connection, buffers, part) == TCP:
                    self._transport = TCP  # Later calls need not try RDMA again.

        list(self._threads.map(open_lane, range(_LANES - len(self._connections))))
        list(self._threads.map(send_ranges, self._connections, split_into_ranges(buffers, _LANES, self._transport)))

    def interrupt(self) -> None:
        """Make `send` raise. Any thread may call this."""
        self._is_interrupted = True
        for connection in list(self._connections):
            connection.interrupt()

    def close(self) -> None:
        self._threads.shutdown()
        for connection in self._connections:
            connection.close()
