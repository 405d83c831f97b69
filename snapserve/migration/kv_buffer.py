"""A KV buffer: KV blocks, or chunks of changed weights, in one piece of memory that processes pass to each other."""

import os
import socket
import weakref
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from snapserve.errors import SnapserveError
from snapserve.memory.pages import Mapping, round_up, view
from snapserve.migration.messages import encode
from snapserve.migration.rank_messages import BufferContents
from snapserve.rpc import unix
from snapserve.units import MIB

MOST_STAGED, MOST_ON_HOST = 512 * MIB, 128 * MIB
"""The blocks that a rank handles at once, and how much of them goes through pinned memory. One block always may."""
_mappings: "weakref.WeakValueDictionary[int, Mapping]" = weakref.WeakValueDictionary()


class OutOfReach(SnapserveError):
    """A buffer lies on a GPU that this one cannot read."""


class KVBuffer:
    """Memory on the host or on a GPU, held by a file descriptor.

    Fresh memory costs more than the copy into it. So a buffer on the host can reuse the memory of an earlier one.
    A process maps that memory only once, for as long as it keeps any buffer in it.
    """

    def __init__(self, contents: BufferContents, descriptor: int) -> None:
        """It takes over the descriptor."""
        self.contents = contents
        self.descriptor = descriptor
        # There is no `close`, because a thread may still be using a buffer that its sender has given up.
        weakref.finalize(self, os.close, descriptor)
        if contents.on_host:
            file = os.fstat(descriptor)
            self.mapping = _mappings.get(file.st_ino) or Mapping(file.st_size, descriptor, shared=True)
            _mappings[file.st_ino] = self.mapping

    @classmethod
    def blank(cls, contents: BufferContents, earlier: "KVBuffer | None" = None) -> "KVBuffer":
        """Make a buffer on the host. It uses the memory of `earlier` if that is large enough."""
        if earlier and earlier.mapping.size >= contents.size:
            return cls(contents, os.dup(earlier.descriptor))
        descriptor = os.memfd_create("snapserve-kv-buffer", os.MFD_CLOEXEC)
        os.ftruncate(descriptor, round_up(max(contents.size, 1), MOST_STAGED))
        return cls(contents, descriptor)

    @property
    def data(self) -> NDArray[np.uint8]:
        """The bytes of a buffer on the host. The caller must keep the buffer alive."""
        return np.frombuffer(view(self.mapping.address, self.contents.size), np.uint8)


def split(data: NDArray[np.uint8], sizes: Sequence[int]) -> list[NDArray[np.uint8]]:
    return np.split(data, np.cumsum(sizes, dtype=np.int64))[:-1]


def send(connection: socket.socket, message: object, buffer: KVBuffer | None = None) -> None:
    """Send the one message that a connection to a rank carries each way, with the descriptor of `buffer`."""
    unix.send_frame(connection, encode(message), buffer.descriptor if buffer else None)
