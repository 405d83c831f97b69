"""A connection to a peer, on which every wait has a deadline."""

import contextlib
import select
import socket
import ssl
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Self, TypeVar

from snapserve.errors import SnapserveError, error_for
from snapserve.multicast import frames
from snapserve.multicast.messages import Message, Refusal

Expected = TypeVar("Expected")
SILENCE_SECONDS = 5.0
"""A peer that sends or takes nothing for this long counts as hung."""
_CALL_MICROSECONDS = 250_000
_AHEAD = 4096  # Each call into the kernel costs a handover of the GIL, so frames are read several at a time.
_SLOWEST = 16 << 10  # Bytes a second, so that a trickle ends too.


class PeerError(SnapserveError):
    """The connection is of no more use."""


class Wire:
    """One thread sends and one receives, which may be the same; with TLS it must be. Any thread may `interrupt`."""

    def __init__(self, connection: socket.socket, peer: str) -> None:
        self.peer, self.local_host = peer, str(connection.getsockname()[0])
        self.outgoing, self.incoming = frames.Direction(), frames.Direction()
        self._socket, self._ahead = connection, bytearray()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The kernel's own timeouts let one call move a whole chunk, where Python's would return every few kB.
        connection.settimeout(None)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, _CALL_MICROSECONDS))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    @property
    def is_encrypted(self) -> bool:
        return isinstance(self._socket, ssl.SSLSocket)

    def encrypt(self, context: ssl.SSLContext, server_side: bool) -> bytes:
        """Returns the peer's certificate, if it has one."""
        if self._ahead:  # Or those bytes would pass for encrypted ones.
            raise PeerError(f"{self.peer} spoke out of turn.")
        with self._failures():
            self._socket.settimeout(SILENCE_SECONDS)
            self._socket = encrypted = context.wrap_socket(self._socket, server_side)
            return encrypted.getpeercert(binary_form=True) or b""

    def fileno(self) -> int:
        return self._socket.fileno()

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def send(self, message: Message, payload: bytes | memoryview = b"") -> None:
        frame, sent = memoryview(self.outgoing.encode(message)), 0
        if payload and not self.is_encrypted:
            with self._failures(), contextlib.suppress(BlockingIOError):
                sent = self._socket.sendmsg([frame, payload])
        for rest in (frame[sent:], memoryview(payload)[max(sent - len(frame), 0) :]):
            self._move(rest, self._socket.send)

    def send_all(self, messages: Iterable[Message]) -> None:
        self._move(memoryview(b"".join(map(self.outgoing.encode, messages))), self._socket.send)

    @property
    def has_unread(self) -> bool:
        """Bytes that polling its socket does not show."""
        return bool(self._ahead or (isinstance(self._socket, ssl.SSLSocket) and self._socket.pending()))

    def ready(self, seconds: float = 0) -> bool:
        if self.has_unread:
            return True
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(1000 * seconds))

    def receive(self, expected: type[Expected] | tuple[type[Expected], ...], patience: float = 0) -> Expected:
        """`patience` is how much longer than usual the peer may stay silent."""
        if patience:
            self.ready(patience)
        try:
            header = self.read(frames.HEADER.size)
            message = self.incoming.decode(header, self.read(self.incoming.length(header)))
        except frames.BadFrame as error:
            raise PeerError(f"{self.peer} sent {error}.") from None
        if isinstance(message, Refusal):
            raise error_for(message.exit_code, f"{self.peer}: {message.message}")
        if not isinstance(message, expected):
            raise PeerError(f"{self.peer} sent {type(message).__name__} out of turn.")
        return message

    def read(self, size: int) -> bytes:
        """In pieces, so that a length alone takes no memory."""
        pieces = []
        for start in range(0, size, frames.LONGEST):
            pieces.append(bytearray(min(frames.LONGEST, size - start)))
            self.read_into(memoryview(pieces[-1]))
        return b"".join(pieces)

    def read_into(self, buffer: memoryview) -> None:
        self._move(buffer, self._receive)

    def _receive(self, out: memoryview) -> int:
        if not self._ahead:
            if len(out) >= _AHEAD:
                return self._socket.recv_into(out, len(out), 0 if self.is_encrypted else socket.MSG_WAITALL)
            self._ahead += self._socket.recv(_AHEAD)
        size = min(len(out), len(self._ahead))
        out[:size] = self._ahead[:size]
        del self._ahead[:size]
        return size

    def _move(self, rest: memoryview, call: Callable[[memoryview], int]) -> None:
        if not rest:
            return
        moved_at = time.monotonic()
        deadline = moved_at + SILENCE_SECONDS + len(rest) / _SLOWEST
        with self._failures():
            while rest:
                with contextlib.suppress(BlockingIOError):
                    if not (moved := call(rest)):
                        raise PeerError(f"{self.peer} closed the connection.")
                    rest, moved_at = rest[moved:], time.monotonic()
                if rest and time.monotonic() > min(deadline, moved_at + SILENCE_SECONDS):
                    raise TimeoutError

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise PeerError(f"{self.peer} has stopped answering.") from None
        except OSError as error:
            raise PeerError(f"The connection to {self.peer} broke: {error.strerror or error}.") from None
