"""GPUDirect for KV blocks: at their destination, RDMA cards read them into GPU memory that each rank has set aside."""

import logging

from snapserve.migration.kv_buffer import KVBuffer
from snapserve.migration.session_messages import BufferRange
from snapserve.multicast import direct
from snapserve.multicast.rdma import Rdma
from snapserve.rpc.peer_connection import PeerConnection, PeerError
from snapserve.snapshot.manifest import CHUNK

logger = logging.getLogger("snapserve")


def chunk_name(number: int) -> bytes:
    """What a lane asks for. Chunks are numbered from the start of their `BufferRange`."""
    return number.to_bytes(32)


def warn_unused(cause: object) -> None:
    logger.warning("GPUDirect is not used, and KV blocks go through host memory: %s", cause)


class RdmaTargets:
    """The GPU memory that each rank has set aside, as dma-bufs. All lanes of one session share them."""

    def __init__(self, dma_bufs: list[KVBuffer]) -> None:
        self._dma_bufs = dma_bufs
        self._is_refused = False
        self._written: list[list[int]] = [[] for _ in dma_bufs]

    def pci_address(self, rank: int) -> str | None:
        """Of the GPU that a rank's ranges are read into. None if they go through host memory."""
        return None if self._is_refused else self._dma_bufs[rank].contents.pci_address

    def read(self, connection: PeerConnection, rdma: Rdma, part: BufferRange) -> bool:
        """Read a range into its rank's GPU. Returns False, with nothing read, if it must go through host memory."""
        dma_buf = self._dma_bufs[part.rank]
        size = part.end - part.start
        if self._is_refused or part.end > dma_buf.contents.size:
            return False
        try:
            rdma.register_gpu_memory(dma_buf.descriptor, part.start, size)
        except PeerError as error:
            if not self._is_refused:
                self._is_refused = True
                warn_unused(error)
            return False
        offsets = range(0, size, CHUNK)
        direct.read(connection, rdma, ((chunk_name(at // CHUNK), at, min(CHUNK, size - at)) for at in offsets))
        self._written[part.rank].extend([(part.start + at) // CHUNK for at in offsets])
        return True

    def take_written(self, rank: int) -> list[int]:
        """The chunks that have been written to a rank's GPU since the last call."""
        written = self._written[rank]
        self._written[rank] = []
        return written
