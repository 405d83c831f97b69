"""A lane: a connection on which a receiver asks for runs of chunks, and a sender sends each chunk once it has it."""

import contextlib
import itertools
import logging
import time
from collections import deque
from collections.abc import Container, Iterator
from typing import Protocol, TypeVar, cast

import msgspec

from snapserve.errors import InputError
from snapserve.multicast import cards, rail_trials
from snapserve.multicast.chunk_cache import ChunkMissing
from snapserve.multicast.messages import Cancel, Got, Have, Lacking, Open, Opened, RdmaPorts, Reopen, Waiting, Want
from snapserve.multicast.rail_trials import ReceivingRdma, Terms
from snapserve.multicast.rdma import RailFailed
from snapserve.multicast.transport import RDMA, TCP, FileRanges, NoRdma, Slots, Tcp, Transport
from snapserve.rpc.peer_connection import OnLanded, PeerConnection, PeerError
from snapserve.rpc.trust import Plaintext

logger = logging.getLogger("snapserve")

_Asked = TypeVar("_Asked")
_MOST_WANTS = 64
_WAITING_SECONDS = 0.5
STALL_SECONDS = 60.0
"""For a receiver whose disk holds it back, and for a chunk that does not come."""


class ChunkSink(Protocol):
    """Tells a receiver's lane which chunks to ask for, and takes them when they arrive."""

    @property
    def run_length(self) -> int:
        """How many chunks to ask for together."""

    @property
    def on_landed(self) -> OnLanded | None:
        """For a sink that hashes each chunk. Over TCP it is called for a whole run, and then `arrived` is."""

    def next_run(self, most: int) -> list[int]:
        """The chunks to ask for next. It gives none if there is nothing for this lane now."""

    def arrived(self, chunks: list[int], slots: list[int]) -> None:
        """It takes over the slots, whose bytes are not yet verified."""

    def lacking(self, chunk: int) -> None: ...

    def requeue(self, chunks: list[int]) -> None:
        """The lane or its rail has ended before these chunks arrived."""


def serve(
    connection: PeerConnection,
    slots: Slots,
    request: Open,
    compressed: Container[int] = (),
    file_ranges: FileRanges | None = None,
) -> None:
    """Send chunks until the receiver cancels. Raises a PeerError if the receiver leaves without that.

    Over TCP, the chunks in `compressed` are compressed.
    """
    while True:
        transport = _negotiate_as_sender(connection, slots, request) or Tcp(connection, slots, compressed, file_ranges)
        with contextlib.closing(transport):
            if isinstance(_send_chunks(connection, slots, transport), Cancel):
                return


def _send_chunks(connection: PeerConnection, slots: Slots, transport: Transport) -> Cancel | Reopen:
    """Returns the message with which the receiver has left this transport."""
    wants: deque[list[int | None]] = deque()
    sent_at = time.monotonic()
    while True:
        while not wants or connection.ready():
            message = connection.receive((Want, Got, Cancel, Reopen), 0 if wants else STALL_SECONDS)
            if isinstance(message, Want):
                wants.append(slots.find(message.digests))
            elif isinstance(message, Got):
                transport.on_got(message)
            else:
                assert isinstance(message, Cancel | Reopen)
                return message
            if len(wants) > _MOST_WANTS:
                raise PeerError(f"{connection.peer} asks for more than {_MOST_WANTS} runs at once.")
        if answered := _answer(connection, slots, transport, wants[0]):
            del wants[0][:answered]
            if not wants[0]:
                wants.popleft()
            sent_at = time.monotonic()
        elif time.monotonic() - sent_at > _WAITING_SECONDS:
            connection.send(Waiting())
            sent_at = time.monotonic()


def _answer(connection: PeerConnection, slots: Slots, transport: Transport, run: list[int | None]) -> int:
    """Answer for as many of a run's first chunks as are here, and return that number. None is an unknown chunk."""
    chunks = cast(list[int], list(itertools.takewhile(lambda chunk: chunk is not None, run)))
    try:
        if not chunks:
            raise ChunkMissing
        if isinstance(transport, Tcp) and (sent := transport.send_from_files(chunks)):
            return sent
        borrowed = slots.borrow(chunks, 0.02)
    except ChunkMissing:
        connection.send(Lacking())
        return 1
    if not borrowed:
        return 0
    sent = 0
    try:
        sent = transport.send(borrowed, chunks[: len(borrowed)])
    finally:
        if sent < len(borrowed):
            slots.release(borrowed[sent:])
    if not sent:
        connection.ready(0.005)
    return sent


def _negotiate_as_sender(connection: PeerConnection, slots: Slots, request: Open) -> Transport | None:
    """Returns None if the lane is to use TCP."""
    if request.rdma:
        return rail_trials.answer_trials(connection, slots)
    connection.send(Opened())
    return None


def negotiate_as_receiver(
    connection: PeerConnection, slots: Slots, request: Open, requested: str, gpu: str | None = None
) -> tuple[Transport, str | None]:
    """Return the lane's transport. If RDMA was wanted and TCP is used, also return the reason.

    `gpu` is the PCI address of the GPU that the lane will write to.
    """
    reason = None
    try:
        if requested != TCP:
            if connection.plaintext is Plaintext.NOTHING and requested != RDMA:
                raise NoRdma("one end was given a TLS certificate, and RDMA is not encrypted")
            cards.survey()
    except NoRdma as error:
        reason = str(error)
    connection.send(msgspec.structs.replace(request, rdma=requested != TCP and not reason))
    answer = connection.receive((RdmaPorts, Opened), STALL_SECONDS / 4)
    assert isinstance(answer, RdmaPorts | Opened)
    terms = Terms(request.lane, needs_rdma=requested == RDMA, gpu=gpu)
    if reason:
        return _fall_back_to_tcp(connection, slots, terms, reason)
    return _settle(connection, slots, terms, answer, is_first=True)


def replace_rail(connection: PeerConnection, slots: Slots, failed: ReceivingRdma) -> Transport:
    """Move a lane to another rail, or to TCP. Chunks that have not arrived must be asked for again."""
    failed.close()
    connection.send(Reopen())
    answer = None
    while not isinstance(answer, RdmaPorts | Opened):
        answer = connection.receive((RdmaPorts, Opened, Have, Waiting, Lacking))
    # Only now is it clear that the rail has failed, and not the sender.
    rail_trials.history.record(failed.rail, works=False)
    transport, _ = _settle(connection, slots, failed.terms, answer, is_first=False)
    successor = transport.rail.own.name if isinstance(transport, ReceivingRdma) else "TCP"
    logger.warning(
        "RDMA from %s has failed on %s. It goes on over %s.", connection.peer, failed.rail.own.name, successor
    )
    return transport


def _settle(
    connection: PeerConnection, slots: Slots, terms: Terms, answer: RdmaPorts | Opened, is_first: bool
) -> tuple[Transport, str | None]:
    """Agree on a transport, given the sender's answer to `Open` or `Reopen`."""
    if isinstance(answer, Opened):
        reason = f"at {connection.peer}, {answer.no_rdma}" if answer.no_rdma else None
        return _fall_back_to_tcp(connection, slots, terms, reason)
    try:
        rdma = rail_trials.find_rail(connection, slots, answer.ports, terms, is_first)
    except NoRdma as error:
        connection.send(Opened(str(error)))
        return _fall_back_to_tcp(connection, slots, terms, str(error))
    with contextlib.ExitStack() as undo:
        undo.callback(rdma.close)
        connection.send(Opened())
        undo.pop_all()
    return rdma, None


def _fall_back_to_tcp(
    connection: PeerConnection, slots: Slots, terms: Terms, reason: str | None
) -> tuple[Transport, str | None]:
    if terms.needs_rdma:
        raise InputError(f"RDMA cannot be used from {connection.peer}: {reason}. Leave out `--transport rdma`.")
    return Tcp(connection, slots), reason


def receive(connection: PeerConnection, slots: Slots, transport: Transport, sink: ChunkSink) -> str:
    """Receive chunks until the sink wants no more, and then close the transport. Returns the last one's name."""
    while True:
        try:
            _receive_chunks(connection, slots, transport, sink)
        except RailFailed:
            assert isinstance(transport, ReceivingRdma)
            transport = replace_rail(connection, slots, transport)
        else:
            return transport.name


def _receive_chunks(connection: PeerConnection, slots: Slots, transport: Transport, sink: ChunkSink) -> None:
    asked: deque[int] = deque()
    begun: deque[tuple[list[int], list[int]]] = deque()

    def finish_oldest() -> None:
        transport.finish()
        sink.arrived(*begun.popleft())

    try:
        while True:
            runs = _next_runs(transport, sink, len(asked) + sum(len(chunks) for chunks, _ in begun))
            asked.extend(itertools.chain(*runs))
            connection.send_all(Want(list(map(slots.digest, run))) for run in runs)
            if not (asked or begun):
                return
            # Reads over RDMA are posted while answers wait. A run that came over TCP is passed on at once.
            if begun and (transport.name == TCP or not (asked and connection.ready())):
                finish_oldest()
            elif isinstance(answer := connection.receive((Have, Waiting, Lacking)), Lacking):
                sink.lacking(asked.popleft())
            elif isinstance(answer, Have):
                chunks = answered_by(answer, asked, connection.peer)
                for _ in _until_stalled(connection):
                    if empty := slots.borrow_empty(len(chunks), 0 if begun else 0.1):
                        begun.append((chunks, empty))
                        if transport.begin(answer, empty, chunks, sink.on_landed):
                            break
                        slots.release(begun.pop()[1])
                    if begun:
                        finish_oldest()
                    else:
                        time.sleep(0.002)
                for _ in chunks:
                    asked.popleft()
    finally:
        transport.close()
        for _, unfinished in begun:
            slots.release(unfinished)
        sink.requeue(sorted({*asked, *(chunk for chunks, _ in begun for chunk in chunks)}))


def _next_runs(transport: Transport, sink: ChunkSink, outstanding: int) -> list[list[int]]:
    """The runs that fill the transport's window. There are none until half of it is free."""
    length = sink.run_length
    window = transport.window(length)
    length = min(length, max(window // 2, 1))
    room = window - outstanding
    runs = []
    if room >= window / 2:
        while room >= length and (run := sink.next_run(length)):
            runs.append(run)
            room -= len(run)
    return runs


def answered_by(have: Have, asked: deque[_Asked], peer: str) -> list[_Asked]:
    """Those of the requested chunks that a `Have` is about."""
    if have.count > len(asked):
        raise PeerError(f"{peer} sent chunks that were not asked for.")
    return list(itertools.islice(asked, have.count))


def _until_stalled(connection: PeerConnection) -> Iterator[None]:
    deadline = time.monotonic() + STALL_SECONDS
    while time.monotonic() < deadline:
        yield
    raise PeerError(f"There was no memory for a chunk from {connection.peer} for {STALL_SECONDS:g} s.")
