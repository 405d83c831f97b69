"""Any number of HTTP connections on one wire, and on one thread at each end."""

import contextlib
import os
import select
import socket
import struct
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from snapserve.multicast.messages import Cancel, Guest
from snapserve.multicast.wire import SILENCE_SECONDS, PeerError, Wire

_RECORD = struct.Struct("<Qi")  # A connection's number, and how many of its bytes follow.
_OPENED, _CLOSED = -1, -2
_FRAME = 1 << 14  # It fits a socket that is ready to write, so the two ends never both wait to send.
_PIECE, _MOST_UNSENT = 1 << 16, 1 << 20
_BEAT_SECONDS = 1
_IDLE_SECONDS = 60
_MOST_CONNECTING = 64

Connect = Callable[[contextlib.ExitStack], socket.socket | None]
"""The socket for a connection that the other end has opened, or None to refuse it. The stack is closed with it.

It may block, because it runs on another thread than the tunnel's.
"""


@dataclass
class _Connection:
    number: int
    local: socket.socket
    held: contextlib.ExitStack
    unwritten: bytearray = field(default_factory=bytearray)
    is_closing: bool = False


@dataclass
class _Opening:
    """A connection for which `connect` has not returned yet."""

    local: Future[socket.socket | None]
    held: contextlib.ExitStack
    unwritten: bytearray = field(default_factory=bytearray)
    is_closing: bool = False


class Tunnel:
    """One end has a `listener`, and the other can `connect`."""

    def __init__(self, wire: Wire, listener: socket.socket | None = None, connect: Connect | None = None) -> None:
        self._wire, self._listener, self._connect = wire, listener, connect
        self._by_number: dict[int, _Connection] = {}
        self._by_descriptor: dict[int, _Connection] = {}
        self._unsent, self._unread = bytearray(), bytearray()
        self._locals, self._accepted = select.epoll(), 0
        self._openings: dict[int, _Opening] = {}
        self._connectors = ThreadPoolExecutor(_MOST_CONNECTING, "snapserve-connect")
        self._has_connected = os.eventfd(0)

    def run(self) -> None:
        """Returns once it has long been idle. Raises when the link breaks or falls silent, and closes all."""
        try:
            self._locals.register(self._has_connected, select.EPOLLIN)
            if self._listener:
                self._locals.register(self._listener, select.EPOLLIN)
            self._pass_on()
        finally:
            for connection in list(self._by_number.values()):
                self._close(connection)
            self._connectors.shutdown(cancel_futures=True)
            for opening in self._openings.values():
                opening.held.close()
            self._locals.close()
            os.close(self._has_connected)

    def _pass_on(self) -> None:
        wire, both = self._wire, select.poll()
        heard = spoke = used = time.monotonic()
        while True:
            speaks = bool(self._unsent) or time.monotonic() - spoke > _BEAT_SECONDS
            both.register(wire.fileno(), select.POLLIN | select.POLLOUT * speaks)
            both.register(self._locals, select.POLLIN * (len(self._unsent) < _MOST_UNSENT))
            ready = dict(both.poll(0 if wire.has_unread else 1000 * _BEAT_SECONDS))
            if wire.has_unread or ready.get(wire.fileno(), 0) & ~select.POLLOUT:
                if not isinstance(piece := wire.receive((Guest, Cancel)), Guest):
                    return
                self._deliver(piece.data)
                heard = time.monotonic()
            elif time.monotonic() - heard > SILENCE_SECONDS:
                raise PeerError(f"{wire.peer} has stopped answering.")
            if self._locals.fileno() in ready:
                for descriptor, events in self._locals.poll(0):
                    self._attend(descriptor, events)
            if ready.get(wire.fileno(), 0) & select.POLLOUT:
                wire.send(Guest(bytes(self._unsent[:_FRAME])))
                del self._unsent[:_FRAME]
                spoke = time.monotonic()
            if self._by_number or self._unsent or not self._listener:
                used = heard
            elif heard - used > _IDLE_SECONDS:
                return wire.send(Cancel())

    def _attend(self, descriptor: int, events: int) -> None:
        if self._listener and descriptor == self._listener.fileno():
            with contextlib.suppress(BlockingIOError):
                local, held = self._listener.accept()[0], contextlib.ExitStack()
                self._accepted += 1
                self._add(_Connection(self._accepted, held.enter_context(local), held))
                self._unsent += _RECORD.pack(self._accepted, _OPENED)
        elif descriptor == self._has_connected:
            os.eventfd_read(self._has_connected)
            for number in [number for number, opening in self._openings.items() if opening.local.done()]:
                self._finish_opening(number)
        elif connection := self._by_descriptor.get(descriptor):
            if events & ~select.EPOLLOUT:
                self._read(connection)
            else:
                self._write(connection)

    def _begin_opening(self, number: int, connect: Connect) -> None:
        held = contextlib.ExitStack()
        local = self._connectors.submit(connect, held)
        self._openings[number] = _Opening(local, held)
        local.add_done_callback(lambda _: os.eventfd_write(self._has_connected, 1))

    def _finish_opening(self, number: int) -> None:
        local = self._openings[number].local.result()  # If this raises, `run` still closes what it held.
        opening = self._openings.pop(number)
        if local:
            connection = _Connection(number, local, opening.held, opening.unwritten, opening.is_closing)
            self._add(connection)
            self._write(connection)
        else:
            opening.held.close()
            self._unsent += _RECORD.pack(number, _CLOSED)

    def _add(self, connection: _Connection) -> None:
        connection.local.setblocking(False)
        self._by_number[connection.number] = self._by_descriptor[connection.local.fileno()] = connection
        self._locals.register(connection.local, select.EPOLLIN)

    def _read(self, connection: _Connection) -> None:
        try:
            data = connection.local.recv(_PIECE)
        except BlockingIOError:
            return None
        except OSError:
            data = b""
        if not data:
            return self._close(connection)
        self._unsent += _RECORD.pack(connection.number, len(data)) + data
        return None

    def _write(self, connection: _Connection) -> None:
        try:
            del connection.unwritten[: connection.local.send(connection.unwritten)]
        except BlockingIOError:
            pass
        except OSError:  # What it said before it hung up is still to be read.
            connection.unwritten.clear()
        if connection.is_closing and not connection.unwritten:
            self._close(connection)
        else:
            self._locals.modify(connection.local, select.EPOLLIN | select.EPOLLOUT * bool(connection.unwritten))

    def _close(self, connection: _Connection) -> None:
        self._locals.unregister(connection.local)
        del self._by_number[connection.number], self._by_descriptor[connection.local.fileno()]
        connection.held.close()
        self._unsent += _RECORD.pack(connection.number, _CLOSED)

    def _deliver(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= _RECORD.size:
            number, size = _RECORD.unpack_from(unread)
            if size > _PIECE:
                raise PeerError(f"{self._wire.peer} sent a piece of {size} bytes, where {_PIECE} are allowed.")
            if len(unread) < (end := _RECORD.size + max(size, 0)):
                return
            if connection := self._by_number.get(number):
                connection.unwritten += unread[_RECORD.size : end]
                connection.is_closing |= size == _CLOSED
                self._write(connection)
            elif opening := self._openings.get(number):
                opening.unwritten += unread[_RECORD.size : end]
                opening.is_closing |= size == _CLOSED
            elif size == _OPENED and self._connect:
                self._begin_opening(number, self._connect)
            del unread[:end]
