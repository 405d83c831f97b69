"""A blocking connection to another host, on which every wait has a deadline. `handshake` opens one.

Its messages are MessagePack, one in each frame.
"""

import contextlib
import functools
import operator
import os
import select
import socket
import ssl
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar, cast

import msgspec

from snapserve.buffers import after, neighbours
from snapserve.errors import SnapserveError, error_for
from snapserve.rpc import bulk_cipher, framing
from snapserve.rpc.bulk_cipher import BulkCipher
from snapserve.rpc.messages import Failure
from snapserve.rpc.trust import Plaintext

Expected = TypeVar("Expected")
OnLanded = Callable[[memoryview], None]
"""Is given each piece, of up to one record, while the core's cache still has it."""
SILENCE_SECONDS = 5.0
"""A peer that sends or takes nothing for this long counts as hung."""
LONGEST_MESSAGE = 1 << 20
_SYSCALL_MICROSECONDS = 250_000
_READ_AHEAD = 4096  # Each call into the kernel costs a handover of the GIL, so frames are read several at a time.
_READ_PIECE = 1 << 20
_TLS_RECORD = 17 << 10  # No record is longer.
_TLS_BATCH = 1 << 18  # Bytes of TLS records in one call into the kernel.
_SLOWEST_RATE = 16 << 10  # Bytes a second, so that a trickle ends too.


class PeerError(SnapserveError):
    """The connection is of no more use."""


def encode(message: msgspec.Struct) -> bytes:
    """The frame that holds a message."""
    return framing.frame(msgspec.msgpack.encode(message))


def body_length(header: bytes, longest: int, peer: str) -> int:
    try:
        return framing.body_length(header, longest)
    except framing.FrameTooLong as error:
        raise PeerError(f"{peer} sent {error}.") from None


def decode(body: bytes, expected: type[Expected] | tuple[type[Expected], ...], peer: str) -> Expected:
    """Return the message in a frame's body. If it is a `Failure`, raise the error that it describes."""
    try:
        message = _decoder(cast(Any, expected)).decode(body)
    except (ValueError, RecursionError, OverflowError) as error:
        raise PeerError(f"{peer} sent an unexpected message ({error}).") from None
    if isinstance(message, Failure):
        raise error_for(message.exit_code, f"{peer}: {message.message}")
    return cast(Expected, message)


@functools.cache
def _decoder(expected: Any) -> msgspec.msgpack.Decoder[Any]:
    kinds = expected if isinstance(expected, tuple) else (expected,)
    return msgspec.msgpack.Decoder(functools.reduce(operator.or_, kinds, Failure))


@contextlib.contextmanager
def as_peer_errors(peer: str) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise PeerError(f"{peer} has stopped answering.") from None
    except OSError as error:
        raise PeerError(f"The connection to {peer} broke: {error.strerror or error}.") from None


class FileRange(NamedTuple):
    descriptor: int
    offset: int
    size: int

    def is_followed_by(self, other: "FileRange") -> bool:
        return other.descriptor == self.descriptor and other.offset == self.offset + self.size


@dataclass(frozen=True)
class DetachedConnection:
    """A connection's socket and the state of its TLS session, for an event loop to take over."""

    socket: socket.socket
    tls: ssl.SSLObject
    from_socket: ssl.MemoryBIO
    to_socket: ssl.MemoryBIO
    unread: bytes
    """Already decrypted."""


class PeerConnection:
    """One thread uses it at a time. Any thread may call `interrupt`.

    TLS runs on buffers beside the socket. So the socket keeps its timeouts, and bulk bytes can follow a record.
    """

    def __init__(self, connected: socket.socket, peer: str) -> None:
        self.socket = connected
        self.peer = peer
        self.local_host = str(connected.getsockname()[0])
        self.plaintext = Plaintext.NOTHING
        """What both ends allow."""
        self.longest_message = LONGEST_MESSAGE
        """In bytes, of those that it receives."""
        self._tls: ssl.SSLObject | None = None
        self._from_socket = ssl.MemoryBIO()
        self._to_socket = ssl.MemoryBIO()
        self._decrypted = bytearray()
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The kernel's own timeouts let one call move a whole chunk, where Python's would return every few kB.
        connected.settimeout(None)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connected.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, _SYSCALL_MICROSECONDS))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.socket.close()

    def interrupt(self) -> None:
        """Make the thread that uses the connection raise a PeerError."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def detach(self) -> DetachedConnection:
        """Give the connection away. Closing this object then has no effect on it."""
        assert self._tls is not None
        taken = socket.socket(fileno=self.socket.detach())
        taken.setblocking(False)
        return DetachedConnection(taken, self._tls, self._from_socket, self._to_socket, bytes(self._decrypted))

    def start_tls(self, context: ssl.SSLContext, server_side: bool) -> ssl.SSLObject:
        self._tls = tls = context.wrap_bio(self._from_socket, self._to_socket, server_side)
        deadline = time.monotonic() + SILENCE_SECONDS
        with as_peer_errors(self.peer):
            while True:
                with contextlib.suppress(ssl.SSLWantReadError):
                    tls.do_handshake()
                if self._to_socket.pending:
                    self._transfer(memoryview(self._to_socket.read()), self.socket.send)
                    deadline = time.monotonic() + SILENCE_SECONDS
                if tls.version():
                    return tls
                if time.monotonic() > deadline:
                    raise TimeoutError
                with contextlib.suppress(BlockingIOError):
                    self._read_ahead(0)

    def send(self, message: msgspec.Struct, payload: bytes | memoryview = b"") -> None:
        """Send a message, and then `payload` as raw bytes for `read`."""
        self.write(encode(message))
        self.write(payload)

    def send_all(self, messages: Iterable[msgspec.Struct]) -> None:
        self.write(b"".join(map(encode, messages)))

    def send_bulk(self, message: msgspec.Struct, pieces: Sequence[memoryview]) -> None:
        """Send a message, and then weights or KV blocks for `read_bulk`.

        On a trusted network only the message is encrypted.
        """
        if self.plaintext is Plaintext.BULK:
            self._send_plaintext([self._encrypt(memoryview(encode(message))), *pieces])
            return
        self._send_encrypted(self._begin_encrypted(message), pieces)

    def _begin_encrypted(self, message: msgspec.Struct) -> BulkCipher:
        cipher = BulkCipher()
        self.write(encode(message) + cipher.key)
        return cipher

    def _send_encrypted(self, cipher: BulkCipher, pieces: Sequence[memoryview]) -> None:
        for batch in bulk_cipher.batches(pieces, self._bulk_buffer):
            for plain, encrypted in batch.records:
                cipher.encrypt(plain, encrypted)
            self._transfer(batch.encrypted, self.socket.send)

    def send_from_files(self, message: msgspec.Struct, ranges: Sequence[FileRange]) -> None:
        """As `send_bulk`, for pieces of up to one record each. The files must not change afterwards."""
        if self.plaintext is Plaintext.BULK:
            self.write(encode(message))
            for group in neighbours(ranges, FileRange.is_followed_by):
                whole = group[0]._replace(size=sum(each.size for each in group))
                self._repeat(whole.size, functools.partial(self._send_rest_of, whole))
            return
        cipher = self._begin_encrypted(message)
        for group in neighbours(ranges, FileRange.is_followed_by, bulk_cipher.RECORDS_AT_ONCE):
            pieces = [buffer[: each.size] for buffer, each in zip(self._file_buffers, group, strict=False)]
            with as_peer_errors(self.peer):
                # A short read would leave another chunk's bytes in the buffer.
                if os.preadv(group[0].descriptor, pieces, group[0].offset) < sum(map(len, pieces)):
                    raise OSError("a file has been cut short")
            self._send_encrypted(cipher, pieces)

    def _send_rest_of(self, whole: FileRange, done: int) -> int:
        return os.sendfile(self.socket.fileno(), whole.descriptor, whole.offset + done, whole.size - done)

    @functools.cached_property
    def _file_buffers(self) -> list[memoryview]:
        return [memoryview(bytearray(bulk_cipher.RECORD_SIZE)) for _ in range(bulk_cipher.RECORDS_AT_ONCE)]

    @functools.cached_property
    def _bulk_buffer(self) -> memoryview:
        return memoryview(bytearray(bulk_cipher.BATCH_SIZE))

    def _send_plaintext(self, pieces: Sequence[memoryview]) -> None:
        with as_peer_errors(self.peer), contextlib.suppress(BlockingIOError):
            pieces = after(pieces, self.socket.sendmsg(pieces))
        for piece in pieces:
            self._transfer(piece, self.socket.send)

    def write(self, data: bytes | memoryview) -> None:
        for start in range(0, len(data), _TLS_BATCH):
            batch = memoryview(data)[start : start + _TLS_BATCH]
            self._transfer(self._encrypt(batch), self.socket.send)

    def _encrypt(self, data: memoryview) -> memoryview:
        if self._tls is None:
            return data
        with as_peer_errors(self.peer):
            while data:
                data = data[self._tls.write(data) :]
        return memoryview(self._to_socket.read())

    @property
    def _has_unread(self) -> bool:
        """Whether it holds bytes that polling its socket does not show."""
        return bool(self._decrypted or self._from_socket.pending or (self._tls and self._tls.pending()))

    def ready(self, seconds: float = 0) -> bool:
        """Wait up to `seconds` for something to receive, and say whether there is."""
        if self._has_unread:
            return True
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(1000 * seconds))

    def receive(self, expected: type[Expected] | tuple[type[Expected], ...], extra_seconds: float = 0) -> Expected:
        """Return the next message. The peer may stay silent for `extra_seconds` longer than usual."""
        if extra_seconds:
            self.ready(extra_seconds)
        length = body_length(self.read(framing.HEADER.size), self.longest_message, self.peer)
        return decode(self.read(length), expected, self.peer)

    def read(self, size: int) -> bytes:
        # In pieces, so that a length alone takes no memory.
        pieces = []
        for start in range(0, size, _READ_PIECE):
            piece = bytearray(min(_READ_PIECE, size - start))
            self._transfer(memoryview(piece), self._read_encrypted if self._tls else self._read_plaintext)
            pieces.append(piece)
        return b"".join(pieces)

    def read_bulk(self, pieces: Sequence[memoryview], on_landed: OnLanded | None = None) -> None:
        """Fill buffers of the same sizes as those that `send_bulk` was given. Its message must have been received."""
        if self.plaintext is Plaintext.BULK:
            self._read_unencrypted_bulk(pieces, on_landed)
            return
        cipher = BulkCipher(self.read(bulk_cipher.KEY_SIZE))
        for batch in bulk_cipher.batches(pieces, self._bulk_buffer):
            self._transfer(batch.encrypted, self._read_plaintext)
            for plain, encrypted in batch.records:
                if not cipher.decrypt(encrypted, plain):
                    raise PeerError(f"Bytes from {self.peer} were changed on their way.")
                if on_landed:
                    on_landed(plain)

    def _read_unencrypted_bulk(self, pieces: Sequence[memoryview], on_landed: OnLanded | None) -> None:
        if on_landed is None:
            self._fill_from_socket(pieces)
            return
        for start in range(0, len(pieces), bulk_cipher.RECORDS_AT_ONCE):
            few = pieces[start : start + bulk_cipher.RECORDS_AT_ONCE]
            self._fill_from_socket(few)
            for piece in few:
                on_landed(piece)

    def _fill_from_socket(self, pieces: Sequence[memoryview]) -> None:
        while pieces and self._from_socket.pending:
            pieces = after(pieces, self._read_plaintext(pieces[0]))
        if len(pieces) > 1:
            with as_peer_errors(self.peer), contextlib.suppress(BlockingIOError):
                pieces = after(pieces, self.socket.recvmsg_into(pieces, 0, socket.MSG_WAITALL)[0])
        for piece in pieces:
            self._transfer(piece, self._read_plaintext)

    def _read_encrypted(self, out: memoryview) -> int:
        if not self._decrypted:
            if len(out) >= _READ_AHEAD:
                return self._decrypt_into(out)
            ahead = memoryview(bytearray(_READ_AHEAD))
            self._decrypted += ahead[: self._decrypt_into(ahead)]
        size = min(len(out), len(self._decrypted))
        out[:size] = self._decrypted[:size]
        del self._decrypted[:size]
        return size

    def _decrypt_into(self, out: memoryview) -> int:
        """Decrypt at most one record. Raises BlockingIOError if none has arrived whole."""
        assert self._tls is not None
        if self._has_unread:
            with contextlib.suppress(ssl.SSLWantReadError):
                return cast(int, self._tls.read(len(out), cast(bytearray, out)))
        self._read_ahead(len(out))
        try:
            return cast(int, self._tls.read(len(out), cast(bytearray, out)))
        except ssl.SSLWantReadError:
            raise BlockingIOError from None

    def _read_plaintext(self, out: memoryview) -> int:
        if not self._from_socket.pending:
            return self.socket.recv_into(out, len(out), socket.MSG_WAITALL)
        data = self._from_socket.read(min(len(out), self._from_socket.pending))
        out[: len(data)] = data
        return len(data)

    def _read_ahead(self, size: int) -> None:
        data = self.socket.recv(min(size + _TLS_RECORD, _TLS_BATCH))
        if not data:
            raise PeerError(f"{self.peer} closed the connection.")
        self._from_socket.write(data)

    def _transfer(self, data: memoryview, call: Callable[[memoryview], int]) -> None:
        """Repeat a call that reads or writes some of a buffer, until all of it is done."""
        self._repeat(len(data), lambda done: call(data[done:]))

    def _repeat(self, size: int, move: Callable[[int], int]) -> None:
        """`move` is given how many bytes are done, and returns how many more it has moved."""
        if not size:
            return
        done = 0
        moved_at = time.monotonic()
        deadline = moved_at + SILENCE_SECONDS + size / _SLOWEST_RATE
        with as_peer_errors(self.peer):
            while done < size:
                with contextlib.suppress(BlockingIOError):
                    moved = move(done)
                    if not moved:
                        raise PeerError(f"{self.peer} closed the connection.")
                    done += moved
                    moved_at = time.monotonic()
                if done < size and time.monotonic() > min(deadline, moved_at + SILENCE_SECONDS):
                    raise TimeoutError
