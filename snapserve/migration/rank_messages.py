"""The messages on a rank's own socket, which move KV blocks and changed weights into and out of its memory.

A `BufferContents` goes with the descriptor of the memory that holds its pieces in order.
"""

from snapserve.migration.messages import Fingerprint
from snapserve.rpc.messages import Compact

Change = tuple[str, int, int]
"""A chunk of changed weights: its tensor, and its offset and size in that tensor's storage."""


class BufferContents(Compact):
    size: int
    checksums: list[bytes]
    on_host: bool
    changes: list[Change] = []
    arena: tuple[str, int] | None = None
    """A name for its memory on a GPU, which later buffers use again, and the size of that."""
    pieces: bytes | None = None
    """If it has only some pieces of its blocks, their numbers, in 32 bits each."""
    in_rdma_target: list[int] = []
    """The chunks that a card has written to the rank's RDMA target, and that the buffer therefore lacks."""
    pci_address: str | None = None
    """Of its GPU, if it is an RDMA target."""


class Examine(Compact):
    pass


class Examined(Compact):
    block_size: int
    """In bytes."""
    fingerprint: Fingerprint
    adapters: dict[int, str]
    """A hash of each one that is in memory."""
    room: int
    """The bytes that it can stage."""
    zeroes_unfilled: bool = False
    """It knows where each token lies in a block, and so can send one that is not full."""
    gpu: str | None = None


class Gather(Compact):
    blocks: list[int]
    on_host: bool
    as_draft: bool = False
    over: list[int] = []
    """The places in `blocks` of those whose draft the destination has."""
    waits: bool = False
    """For the steps that have been started."""
    filled: dict[int, int] = {}
    """By its place in `blocks`, the tokens of each block that is not full. Its other bytes are sent as zeros."""
    groups: list[int] = []
    """The cache group of each block. Empty if all are of the first."""


class Scatter(Compact):
    contents: BufferContents
    blocks: list[int]


class OpenRdmaTarget(Compact):
    """Answered with the dma-buf of an RDMA target: GPU memory into which a card can write any KV buffer."""


class GatherChanges(Compact):
    pass


class ScatterChanges(Compact):
    contents: BufferContents


class Synchronize(Compact):
    """Answered once all earlier requests are done."""

    is_last: bool


class Nothing(Compact):
    pass


class Failed(Compact):
    message: str
    exit_code: int
    is_out_of_reach: bool = False


RankRequest = Examine | Gather | Scatter | OpenRdmaTarget | GatherChanges | ScatterChanges | Synchronize
