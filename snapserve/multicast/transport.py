"""How chunks cross a lane: the interface that TCP and RDMA share, and TCP's side of it."""

import contextlib
from collections.abc import Callable, Container, Sequence
from typing import Protocol

from snapserve.errors import InputError
from snapserve.multicast import compression
from snapserve.multicast.messages import Got, Have
from snapserve.rpc.peer_connection import FileRange, OnLanded, PeerConnection, PeerError

AUTO = "auto"
TCP = "tcp"
RDMA = "rdma"
_RUNS_AHEAD = 4
FileRanges = Callable[[Sequence[int]], list[FileRange]]
"""As `ChunkCache.file_ranges`."""


class NoRdma(Exception):
    """Why RDMA cannot be used."""


def kv_transport(requested: str, trusts_network: bool) -> str:
    """Return the transport that KV blocks may use, given the one that the user asked for."""
    if requested == RDMA and not trusts_network:
        raise InputError(
            "KV blocks take RDMA only on a trusted network, because RDMA is not encrypted. "
            "Set SNAPSERVE_TRUSTED_NETWORK=1 on both hosts, or leave out `--transport rdma`."
        )
    return requested if trusts_network else TCP


class Slots(Protocol):
    """The memory at one end of a lane. A slot has room for a whole chunk. `ChunkCache` says what each method does."""

    closing: contextlib.ExitStack[bool | None]

    def find(self, digests: list[bytes]) -> list[int | None]: ...

    def digest(self, chunk: int) -> bytes: ...

    def address(self, slot: int) -> int: ...

    def bytes_in(self, slot: int, chunk: int) -> memoryview: ...

    def borrow(self, chunks: Sequence[int], seconds: float) -> list[int]: ...

    def borrow_empty(self, count: int, seconds: float) -> list[int]: ...

    def release(self, slots: Sequence[int]) -> None: ...


class Transport(Protocol):
    """One end of one lane. Chunks cross in the order in which they were asked for."""

    name: str

    def window(self, run_length: int) -> int:
        """How many chunks may be asked for and not yet have arrived."""

    def send(self, slots: list[int], chunks: list[int]) -> int:
        """Send the first of some borrowed slots, and return how many. Those are released when the receiver has them."""

    def on_got(self, message: Got) -> None: ...

    def begin(self, have: Have, slots: list[int], chunks: list[int], on_landed: OnLanded | None) -> bool:
        """Start receiving the chunks of a `Have`. False if that must be tried again.

        TCP calls `on_landed` for each chunk. RDMA does not, because its bytes pass through no core.
        """

    def finish(self) -> None:
        """Wait until the oldest run that was begun has arrived."""

    def close(self) -> None:
        """Afterwards nothing more is written to any slot."""


class Tcp:
    """Encrypted, unless the network is trusted."""

    name = TCP

    def __init__(
        self,
        connection: PeerConnection,
        slots: Slots,
        compressed: Container[int] = (),
        file_ranges: FileRanges | None = None,
    ) -> None:
        """A sender compresses each run whose first chunk is in `compressed`."""
        self._connection = connection
        self._slots = slots
        self._compressed = compressed
        self._file_ranges = file_ranges

    def send_from_files(self, chunks: list[int]) -> int:
        """Send as many of the first chunks as need no slot, and return that number."""
        if not self._file_ranges or chunks[0] in self._compressed:
            return 0
        if ranges := self._file_ranges(chunks):
            self._connection.send_from_files(Have(len(ranges)), ranges)
        return len(ranges)

    def window(self, run_length: int) -> int:
        return _RUNS_AHEAD * run_length

    def send(self, slots: list[int], chunks: list[int]) -> int:
        pieces = list(map(self._slots.bytes_in, slots, chunks))
        have = Have(len(chunks))
        if chunks[0] in self._compressed:
            pieces = list(map(compression.compress, pieces))
            have = Have(len(chunks), compressed_sizes=list(map(len, pieces)))
        self._connection.send_bulk(have, pieces)
        self._slots.release(slots)
        return len(slots)

    def on_got(self, message: Got) -> None:
        pass

    def begin(self, have: Have, slots: list[int], chunks: list[int], on_landed: OnLanded | None) -> bool:
        pieces = list(map(self._slots.bytes_in, slots, chunks))
        if not have.compressed_sizes:
            self._connection.read_bulk(pieces, on_landed)
            return True
        if len(have.compressed_sizes) != len(pieces):
            raise PeerError(f"{self._connection.peer} did not give the size of each compressed chunk.")
        compressed = [memoryview(bytearray(size)) for size in have.compressed_sizes]
        self._connection.read_bulk(compressed)
        for data, piece in zip(compressed, pieces, strict=True):
            compression.decompress_into(data, piece)
            if on_landed:
                on_landed(piece)
        return True

    def finish(self) -> None:
        pass

    def close(self) -> None:
        pass
