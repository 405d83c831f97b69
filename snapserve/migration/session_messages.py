"""The messages from a gateway to another host's node. A connection starts with a `Session` or a `JoinSession`."""

from snapserve.migration.messages import Fingerprint
from snapserve.migration.rank_messages import BufferContents, Gather
from snapserve.rpc.messages import Compact

HTTP, ORDERS, BLOCKS = "http", "orders", "blocks"
LONGEST_ORDER = 1 << 28
"""In bytes. An order can hold the journals of all of a replica's streams."""


class Session(Compact):
    """Asks to use a replica. Whatever it reserves there ends with the connection."""

    replica: str
    fingerprint: Fingerprint
    purpose: str
    """HTTP for clients' requests, ORDERS for each `OrderWithoutBlocks`, or BLOCKS for all."""
    id: str = ""


class JoinSession(Compact):
    """Adds a connection to a session: a lane for KV blocks, or else a connection for urgent orders."""

    session: str
    for_orders: bool = False


class Reply(Compact):
    """The node's answer to an order or to a `Seek`. That message says what is encoded in `data`."""

    data: bytes


class BufferRange(Compact):
    """On a lane: these bytes of a rank's KV buffer follow. Answered with `RangeReceived`."""

    rank: int
    start: int
    end: int
    lane: int
    transport: str


class RangeReceived(Compact):
    transport: str


class Forward(Compact):
    """Gather blocks, and send them to a session at another node. Answered with each rank's `BufferContents`."""

    gather: Gather
    address: str
    session: str
    transport: str


class Deliver(Compact):
    """The lanes have filled each rank's KV buffer. Copy the buffers into these blocks.

    Answered with the paths by which the session's blocks have come so far.
    """

    contents: list[BufferContents]
    blocks: list[int]
