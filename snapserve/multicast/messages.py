"""Everything that crosses a node's socket. `docs/multicast.md` says in what order."""

import enum
from typing import Annotated

import msgspec

VERSION = 2
Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
Word = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
Digest = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
ImageId = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}\\Z")]
ImageIds = Annotated[list[ImageId], msgspec.Meta(min_length=1, max_length=256)]


class _Tagged(msgspec.Struct, tag=True, frozen=True):
    pass


# Opening a connection.


class Plain(enum.IntEnum):
    """What a host lets cross the network unencrypted. A connection takes the lesser of its two ends."""

    NOTHING = 0
    WEIGHTS_OVER_RDMA = 1
    BULK = 2
    """Weights and KV blocks, over RDMA or TCP."""


class Hello(_Tagged, frozen=True):
    """The one message before TLS. Its fields never change, so that every release can read the version."""

    version: int
    nonce: Digest
    tls: bool = True
    """Never read: TLS always follows."""


class Proof(_Tagged, frozen=True):
    nonce: Digest
    mac: Digest
    plain: Plain


class Refusal(_Tagged, frozen=True):
    message: str
    exit_code: int = 1


# Finding images.


class Entry(msgspec.Struct, frozen=True):
    """An image, and the name that it travels under."""

    image: ImageId
    name: str
    origin: str | None
    manifest_size: Count


Entries = Annotated[list[Entry], msgspec.Meta(min_length=1, max_length=256)]


class Find(_Tagged, frozen=True):
    reference: str
    with_engines: bool


class Found(_Tagged, frozen=True):
    """The manifests follow as raw bytes."""

    entries: Entries
    addresses: list[str]


# Between a push and each of its hosts.


class Prepare(_Tagged, frozen=True):
    """The manifests follow as raw bytes."""

    transfer: str
    entries: Entries
    parts: list[str] | None


class Prepared(_Tagged, frozen=True):
    addresses: list[str]
    rack: str
    rate: Annotated[float, msgspec.Meta(gt=0)]
    busy: bool
    missing: Count


class Route(_Tagged, frozen=True):
    """Whom to fetch from, best first, each by all its addresses. The first such message starts the fetch."""

    upstreams: list[Annotated[list[str], msgspec.Meta(min_length=1, max_length=16)]]
    transport: str


class Rejoin(_Tagged, frozen=True):
    """On a new connection, when the link of the first is lost."""

    transfer: str


class Cancel(_Tagged, frozen=True):
    pass


class Progress(_Tagged, frozen=True):
    missing: Count
    received: Count
    upstream: str | None
    transport: str | None
    notes: list[str]
    done: bool = False


# On a lane, which carries chunks one way.


class Open(_Tagged, frozen=True):
    transfer: str
    images: ImageIds
    lane: Word
    rdma: bool = False


class Endpoint(_Tagged, frozen=True):
    """One end of a reliable RDMA connection, with a few bytes that the other end can try to read."""

    gid: Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]
    lid: Annotated[int, msgspec.Meta(ge=0, lt=1 << 16)]
    mtu: Annotated[int, msgspec.Meta(ge=1, le=5)]
    queue_pair: Word
    sequence: Word
    depth: Annotated[int, msgspec.Meta(ge=1, le=64)]
    probe: tuple[Count, Word]


class Opened(_Tagged, frozen=True):
    no_rdma: str | None = None
    """Why the lane uses TCP, if RDMA was asked for."""


class Want(_Tagged, frozen=True):
    digest: Digest


class Have(_Tagged, frozen=True):
    """Over TCP the chunk follows. Over RDMA it can be read at this place until the receiver says `Got`."""

    place: tuple[Count, Word] | None = None


class Got(_Tagged, frozen=True):
    pass


class Waiting(_Tagged, frozen=True):
    """The sender is alive, and does not have the chunk yet."""


class Lacking(_Tagged, frozen=True):
    pass


# Between an agent and another host's node, for a migration.


class Guest(_Tagged, frozen=True):
    """A piece of a message that the layer above reads."""

    data: bytes
    more: bool = False


Message = (
    Hello
    | Proof
    | Refusal
    | Find
    | Found
    | Prepare
    | Prepared
    | Route
    | Rejoin
    | Cancel
    | Progress
    | Open
    | Endpoint
    | Opened
    | Want
    | Have
    | Got
    | Waiting
    | Lacking
    | Guest
)
