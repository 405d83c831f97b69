"""Every client gets its own events, whole and in order, however many are written at once."""

import asyncio
import contextlib
import errno
import socket

import pytest

from snapserve.gateway import event_writer, socket_writes
from snapserve.gateway.event_writer import MANY_CLIENTS, EventWriter
from snapserve.gateway.socket_writes import SocketWrites
from snapserve.units import MIB


def socket_pairs(opened, count):
    pairs = [tuple(map(opened.enter_context, socket.socketpair())) for _ in range(count)]
    for ours, _ in pairs:
        ours.setblocking(False)
    return pairs


def test_each_socket_gets_its_own_piece_from_several_threads_and_batches(monkeypatch):
    monkeypatch.setattr(socket_writes, "_MOST_WRITES", 200)
    with contextlib.ExitStack() as opened:
        pairs = socket_pairs(opened, 350)
        pieces = [b"%d," % number * (1 + number % 7) for number in range(len(pairs))]
        written = SocketWrites(threads=4).write([ours.fileno() for ours, _ in pairs], pieces)
        assert written == list(map(len, pieces))
        assert [theirs.recv(MIB) for _, theirs in pairs] == pieces


def test_a_full_or_broken_socket_takes_less_and_the_others_are_not_affected():
    with contextlib.ExitStack() as opened:
        (full, reader), (broken, gone), (sound, theirs) = socket_pairs(opened, 3)
        gone.close()
        descriptors = [full.fileno(), broken.fileno(), sound.fileno()]
        writes = SocketWrites(threads=1)
        partly, *others = writes.write(descriptors, [bytes(8 * MIB), b"lost", b"one"])
        assert 0 < partly < 8 * MIB and others == [0, 3]
        assert writes.write(descriptors, [b"later", b"lost", b"two"]) == [0, 0, 3]
        assert theirs.recv(MIB) == b"onetwo"
        assert len(reader.recv(8 * MIB)) == partly


def refuse(threads):
    raise OSError(errno.EPERM, "Operation not permitted")


@pytest.mark.parametrize("has_io_submit", [True, False])
def test_slow_clients_lose_nothing_and_a_closed_connection_gets_nothing(has_io_submit, monkeypatch):
    monkeypatch.setattr(event_writer, "core_count", lambda: 16)
    if not has_io_submit:
        monkeypatch.setattr(event_writer, "SocketWrites", refuse)

    async def run(opened):
        loop = asyncio.get_running_loop()
        writer = EventWriter()
        pairs = socket_pairs(opened, MANY_CLIENTS + 1)
        transports = [(await loop.create_connection(asyncio.Protocol, sock=ours))[0] for ours, _ in pairs]
        writes = [writer.writer_for(transport) for transport in transports]
        descriptor = pairs[-1][0].fileno()
        transports.pop().abort()
        await asyncio.sleep(0)
        ((successor, stranger),) = socket_pairs(opened, 1)
        assert successor.fileno() == descriptor

        expected = [b""] * len(writes)
        received = [b""] * len(transports)
        for step in range(12):
            for number, write in enumerate(writes):
                event = b"%d:%d;" % (number, step) * 20_000
                write(event)
                expected[number] += b"%x\r\n%b\r\n" % (len(event), event)
            # Room in a socket, while its transport still holds earlier bytes.
            for number in range(len(transports) if step % 3 == 2 else 0):
                received[number] += pairs[number][1].recv(MIB)
            await asyncio.sleep(0)
        assert all(transport.get_write_buffer_size() for transport in transports)

        for number, transport in enumerate(transports):
            transport.close()
            reader, closing = await asyncio.open_connection(sock=pairs[number][1])
            assert received[number] + await reader.read() == expected[number]
            closing.close()
        with pytest.raises(BlockingIOError):
            stranger.recv(1, socket.MSG_DONTWAIT)

    with contextlib.ExitStack() as opened:
        asyncio.run(run(opened))
