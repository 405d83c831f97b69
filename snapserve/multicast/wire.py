"""A connection to a peer, on which every wait has a deadline."""

import contextlib
import select
import socket
import ssl
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Self, TypeVar, cast

from snapserve.errors import SnapserveError, error_for
from snapserve.multicast import frames
from snapserve.multicast.messages import Message, Plain, Refusal

Expected = TypeVar("Expected")
SILENCE_SECONDS = 5.0
"""A peer that sends or takes nothing for this long counts as hung."""
_CALL_MICROSECONDS = 250_000
_AHEAD = 4096  # Each call into the kernel costs a handover of the GIL, so frames are read several at a time.
_TLS_RECORD = 17 << 10  # No record is longer.
_TLS_BATCH = 1 << 18  # Bytes of TLS records in one call into the kernel.
_SLOWEST = 16 << 10  # Bytes a second, so that a trickle ends too.


class PeerError(SnapserveError):
    """The connection is of no more use."""


class Wire:
    """One thread uses it at a time. Any thread may `interrupt`.

    TLS runs on buffers beside the socket. So the socket keeps its timeouts, and plain bulk bytes can follow a record.
    """

    def __init__(self, connection: socket.socket, peer: str) -> None:
        self.peer, self.local_host = peer, str(connection.getsockname()[0])
        self.outgoing, self.incoming = frames.Direction(), frames.Direction()
        self.plain = Plain.NOTHING
        """What both ends allow."""
        self._socket = connection
        self._tls: ssl.SSLObject | None = None
        self._from_socket, self._to_socket = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._decrypted = bytearray()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The kernel's own timeouts let one call move a whole chunk, where Python's would return every few kB.
        connection.settimeout(None)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, _CALL_MICROSECONDS))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def start_tls(self, context: ssl.SSLContext, server_side: bool) -> bytes:
        """Returns the peer's certificate, if it has one."""
        self._tls = tls = context.wrap_bio(self._from_socket, self._to_socket, server_side)
        deadline = time.monotonic() + SILENCE_SECONDS
        with self._failures():
            while True:
                with contextlib.suppress(ssl.SSLWantReadError):
                    tls.do_handshake()
                if self._to_socket.pending:
                    self._move(memoryview(self._to_socket.read()), self._socket.send)
                    deadline = time.monotonic() + SILENCE_SECONDS
                if tls.version():
                    return tls.getpeercert(binary_form=True) or b""
                if time.monotonic() > deadline:
                    raise TimeoutError
                with contextlib.suppress(BlockingIOError):
                    self._read_ahead(0)

    def fileno(self) -> int:
        return self._socket.fileno()

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def send(self, message: Message, payload: bytes | memoryview = b"") -> None:
        self._send(self.outgoing.encode(message))
        self._send(payload)

    def send_all(self, messages: Iterable[Message]) -> None:
        self._send(b"".join(map(self.outgoing.encode, messages)))

    def send_bulk(self, message: Message, payload: memoryview) -> None:
        """Send weights or KV blocks, for `read_bulk`. On a trusted network only their message is encrypted."""
        if self.plain is not Plain.BULK:
            return self.send(message, payload)
        frame, sent = self._encrypt(memoryview(self.outgoing.encode(message))), 0
        with self._failures(), contextlib.suppress(BlockingIOError):
            sent = self._socket.sendmsg([frame, payload])
        for rest in (frame[sent:], payload[max(sent - len(frame), 0) :]):
            self._move(rest, self._socket.send)
        return None

    def _send(self, data: bytes | memoryview) -> None:
        for start in range(0, len(data), _TLS_BATCH):
            self._move(self._encrypt(memoryview(data)[start : start + _TLS_BATCH]), self._socket.send)

    def _encrypt(self, data: memoryview) -> memoryview:
        if self._tls is None:
            return data
        with self._failures():
            while data:
                data = data[self._tls.write(data) :]
        return memoryview(self._to_socket.read())

    @property
    def has_unread(self) -> bool:
        """Bytes that polling its socket does not show."""
        return bool(self._decrypted or self._from_socket.pending or (self._tls and self._tls.pending()))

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
            self._move(memoryview(pieces[-1]), self._receive if self._tls else self._receive_plain)
        return b"".join(pieces)

    def read_bulk(self, buffer: memoryview) -> None:
        self._move(buffer, self._receive_plain if self.plain is Plain.BULK else self._receive)

    def _receive(self, out: memoryview) -> int:
        if not self._decrypted:
            if len(out) >= _AHEAD:
                return self._decrypt_into(out)
            ahead = memoryview(bytearray(_AHEAD))
            self._decrypted += ahead[: self._decrypt_into(ahead)]
        size = min(len(out), len(self._decrypted))
        out[:size] = self._decrypted[:size]
        del self._decrypted[:size]
        return size

    def _decrypt_into(self, out: memoryview) -> int:
        """Decrypt at most one record. Raises BlockingIOError if none has arrived whole."""
        assert self._tls is not None
        if self.has_unread:
            with contextlib.suppress(ssl.SSLWantReadError):
                return cast(int, self._tls.read(len(out), cast(bytearray, out)))
        self._read_ahead(len(out))
        try:
            return cast(int, self._tls.read(len(out), cast(bytearray, out)))
        except ssl.SSLWantReadError:
            raise BlockingIOError from None

    def _receive_plain(self, out: memoryview) -> int:
        if not self._from_socket.pending:
            return self._socket.recv_into(out, len(out), socket.MSG_WAITALL)
        data = self._from_socket.read(min(len(out), self._from_socket.pending))
        out[: len(data)] = data
        return len(data)

    def _read_ahead(self, size: int) -> None:
        if not (data := self._socket.recv(min(size + _TLS_RECORD, _TLS_BATCH))):
            raise PeerError(f"{self.peer} closed the connection.")
        self._from_socket.write(data)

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
