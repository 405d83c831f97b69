"""A parcel: KV blocks or chunks of weights in one arena, on their way between processes."""

import contextlib
import os
import socket
import weakref
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from snapserve.memory.pages import Mapping, round_up, view
from snapserve.migration.messages import Contents, encode
from snapserve.snapshot.manifest import CHUNK


class Parcel:
    def __init__(self, contents: Contents, descriptor: int) -> None:
        """It takes over the descriptor. A thread may still be using a parcel that its sender has given up."""
        self.contents, self.descriptor = contents, descriptor
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def blank(cls, contents: Contents) -> "Parcel":
        """On the host, and padded to whole chunks, as a lane needs."""
        parcel = cls(contents, os.memfd_create("snapserve-parcel", os.MFD_CLOEXEC))
        os.ftruncate(parcel.descriptor, round_up(max(contents.size, 1), CHUNK))
        return parcel

    @contextlib.contextmanager
    def opened(self) -> Iterator[NDArray[np.uint8]]:
        """The bytes of a parcel on the host. Nothing may use them afterwards."""
        size = self.contents.size
        with contextlib.closing(Mapping(round_up(size, CHUNK), self.descriptor, shared=True)) as mapping:
            yield np.frombuffer(view(mapping.address, size), np.uint8)


def send(connection: socket.socket, message: object, parcel: Parcel | None = None) -> None:
    """Each way, a connection to a rank carries one message."""
    data = encode(message)
    connection.sendall(data[socket.send_fds(connection, [data[:1]], [parcel.descriptor] if parcel else []) :])
    connection.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def receive(connection: socket.socket) -> Iterator[tuple[bytes, list[int]]]:
    """Descriptors that are left in the list are closed."""
    first, descriptors, _, _ = socket.recv_fds(connection, 1, 1, socket.MSG_CMSG_CLOEXEC)
    try:
        if not first:
            raise ConnectionResetError
        yield first + b"".join(iter(lambda: connection.recv(1 << 16), b"")), descriptors
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
