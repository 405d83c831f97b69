"""The messages that move images. `docs/multicast.md` gives their order.

A change here needs a new `rpc.handshake.VERSION`.
"""

from typing import Annotated, Final, Literal

import msgspec

from snapserve.multicast import compression
from snapserve.rpc.messages import Tagged

Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
Word = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
Digest = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
ImageId = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}\\Z")]
ImageIds = Annotated[list[ImageId], msgspec.Meta(min_length=1, max_length=256)]
Gid = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]
Link = Literal["InfiniBand", "RoCE v1", "RoCE v2"]
INFINIBAND: Final = "InfiniBand"
ROCE_V1: Final = "RoCE v1"
ROCE_V2: Final = "RoCE v2"
MOST_PORTS = 64
LONGEST_RUN = 32
"""A run is a few chunks that are asked for, sent and stored together."""


# Finding images.


class Entry(msgspec.Struct, frozen=True):
    """An image, and the name that it travels under."""

    image: ImageId
    name: str
    origin: str | None
    manifest_size: Count


Entries = Annotated[list[Entry], msgspec.Meta(min_length=1, max_length=256)]


class Find(Tagged):
    reference: str
    with_engines: bool


class Found(Tagged):
    """The manifests follow as raw bytes."""

    entries: Entries
    addresses: list[str]


# Between a push and each of its hosts.


class PreparePush(Tagged):
    """The manifests follow as raw bytes."""

    transfer: str
    entries: Entries
    parts: list[str] | None


class PushPrepared(Tagged):
    addresses: list[str]
    rack: str
    rate: Annotated[float, msgspec.Meta(gt=0)]
    busy: bool
    missing: Count


class SetUpstreams(Tagged):
    """The hosts to fetch from, best first, each with all its addresses. The first such message starts the fetch."""

    upstreams: list[Annotated[list[str], msgspec.Meta(min_length=1, max_length=16)]]
    transport: str


class Rejoin(Tagged):
    """Continues a push on a new connection, when the link of the first one is lost."""

    transfer: str


class Cancel(Tagged):
    pass


class Progress(Tagged):
    missing: Count
    received: Count
    upstream: str | None
    transport: str | None
    notes: list[str]
    done: bool = False


# On a lane, which carries chunks one way.


class Open(Tagged):
    transfer: str
    images: ImageIds
    lane: Word
    rdma: bool = False


class RdmaPort(msgspec.Struct, frozen=True):
    """What the other end needs to know of a port, to pair it with one of its own."""

    name: Annotated[str, msgspec.Meta(max_length=80)]
    link: Link
    gigabits: Annotated[float, msgspec.Meta(ge=0, le=1e6)]
    gid: Gid
    prefix_length: Annotated[int, msgspec.Meta(ge=0, le=128)]
    """How many bits of the GID name its subnet."""
    pkey: Annotated[int, msgspec.Meta(ge=0, lt=1 << 16)]


class RdmaPorts(Tagged):
    """The sender's ports, in PCIe order."""

    ports: Annotated[list[RdmaPort], msgspec.Meta(min_length=1, max_length=MOST_PORTS)]


class RdmaEndpoint(Tagged):
    """One end of a reliable RDMA connection, with a few bytes that the other end can try to read."""

    gid: Gid
    lid: Annotated[int, msgspec.Meta(ge=0, lt=1 << 16)]
    mtu: Annotated[int, msgspec.Meta(ge=1, le=5)]
    queue_pair: Word
    sequence: Word
    depth: Annotated[int, msgspec.Meta(ge=1, le=64)]
    probe: tuple[Count, Word]


class TryRail(Tagged):
    """Asks the sender to connect the port at this place in its list. It ends the trial before it."""

    port: Count
    endpoint: RdmaEndpoint


class Reopen(Tagged):
    """The lane's rail has failed. The sender drops every `Want`, and answers as it does an `Open`."""


class Opened(Tagged):
    no_rdma: str | None = None
    """Why the lane uses TCP, if RDMA was asked for."""


class Want(Tagged):
    """Asks for a run."""

    digests: Annotated[list[Digest], msgspec.Meta(min_length=1, max_length=LONGEST_RUN)]


class Have(Tagged):
    """Answers for the next chunks of the oldest `Want`. Over TCP their bytes follow."""

    count: Annotated[int, msgspec.Meta(ge=1, le=LONGEST_RUN)]
    places: list[tuple[Count, Word]] = []
    """Over RDMA, each chunk's address and key. It can be read there until the receiver says `Got`."""
    compressed_sizes: list[Annotated[int, msgspec.Meta(ge=1, le=compression.LARGEST)]] = []
    """Each chunk's size on the wire, if they are compressed."""


class Got(Tagged):
    """The chunks of the oldest `Have` have been read."""


class Waiting(Tagged):
    """The sender is alive, and does not have the chunk yet."""


class Lacking(Tagged):
    """Answers for the next chunk of the oldest `Want`."""
