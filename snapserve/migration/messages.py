"""The orders that a migration gives an engine, and their answers. `block_keys.py` has the keys."""

from typing import Any, TypeVar

import msgspec

from snapserve.migration.stream_messages import Entry
from snapserve.rpc.messages import Compact

Decoded = TypeVar("Decoded")
Keys = list[bytes]
Fingerprint = dict[str, str]
"""What must be equal in two engines, by the name that a refusal gives it."""


class Describe(Compact):
    """Answered with a `Layout`."""


class Layout(msgspec.Struct):
    sockets: list[str]
    """Each rank's own."""
    adapters: dict[int, str]
    unsupported_reason: str | None
    """Why its KV blocks cannot be moved."""
    has_recurrent_state: bool = False


class ReplayJournals(Compact):
    """Replay more of these journals. Answered with the streams that cannot follow."""

    journals: dict[str, list[Entry]]


class ListBlocks(Compact):
    """Hold the blocks that these sequences have filled. Answered with an `Extent` for each."""

    known: dict[str, dict[str, list[int]]]
    """For each sequence of each stream, how many keys of each cache group an earlier one gave."""
    is_last: bool
    """Then the last block too, however full, and the recurrent state."""
    pause: float = 0
    """For so many seconds they get no more steps, which would only be thrown away."""


class Extent(msgspec.Struct):
    outputs: int
    """Its output tokens at that moment. Their steps are on their way to the gateway."""
    tokens: int
    keys: list[Keys]
    """For each cache group, the keys after the known ones. A recurrent group has none."""
    blocks: dict[bytes, int]
    """The block of each of the keys and states."""
    states: Keys = []
    """For each recurrent group, the state after `tokens`. It is right only until the sequence's next step."""
    drafts: dict[bytes, int] = {}
    """The blocks after those, which are not final. In a pause, as they will be once the step under way is done."""
    filled: dict[bytes, int] = {}
    """For each of the keys and drafts whose block is not full, its tokens there."""


class ListUpcomingBlocks(Compact):
    """Answered with the free blocks that the next few steps will begin to fill, by a key for their draft."""


class ListMissingKeys(Compact):
    """Answered with those of the keys that are not in the prefix cache."""

    keys: Keys


class ListCachedKeys(Compact):
    """Answered with the keys of the prefix cache, the last used first."""

    only_shared: bool = False
    """Then only those of the blocks that several requests are using, the most used first."""


class Freeze(Compact):
    """Hold every full block as it is now.

    Answered with their keys, the next to be overwritten first, or with None by an engine that has no prefix cache.
    """


class Hold(Compact):
    """Answered with each key's block, or None."""

    keys: Keys


class Reserve(Compact):
    """Answered with a block for each key, or None where it is there. With `without_evicting`, it may end early."""

    keys: Keys
    without_evicting: bool = False
    over: dict[bytes, bytes] = {}
    """Keys that take over the block of their draft."""


class Publish(Compact):
    """These reserved blocks have been copied and are verified."""

    keys: Keys


class Kv(msgspec.Struct):
    tokens: int = 0
    keys: list[Keys] = []
    """For each cache group."""
    first: list[int] = []
    """For each cache group, how many keys came before these, with a rehearsal."""
    states: Keys = []


class Adopt(Compact):
    """Go on with these held streams. Answered with how many tokens each must compute again."""

    streams: dict[str, dict[str, Kv]]
    copied: Keys = []
    """Reserved blocks to publish first."""
    is_dry_run: bool = False
    """Then they stay held. It does beforehand what would lengthen the pause."""
    journals: dict[str, list[Entry]] = {}
    """The rest of them. A stream that cannot follow is left out of the answer."""


class Release(Compact):
    """Let go of blocks that are held or reserved, and end a pause. If `cold`, they are the first to be evicted."""

    cold: bool = False
    keys: Keys | None = None
    """None means all."""


class ResetPrefixCache(Compact):
    """Empty the prefix cache."""


class FindResponse(Compact):
    """Answered with a `StoredResponse`, or with None."""

    id: str


class ReadLoad(Compact):
    """Answered with an `EngineLoad`."""


class StreamLoad(msgspec.Struct):
    requests: int = 0
    """Its sequences that have not ended."""
    blocks: int = 0
    is_waiting: bool = False


class EngineLoad(msgspec.Struct):
    requests: int
    """Running or waiting."""
    most_requests: int
    """That it runs at once."""
    needed_blocks: int
    """Those that are in use, and those that the waiting requests need."""
    total_blocks: int
    copies_blocks: bool
    streams: dict[str, StreamLoad]


_OnBlocks = (
    Describe
    | ReadLoad
    | ListUpcomingBlocks
    | ListMissingKeys
    | ListCachedKeys
    | Freeze
    | Hold
    | Reserve
    | Publish
    | Release
    | ResetPrefixCache
)
EngineCommand = _OnBlocks | ReplayJournals | ListBlocks | Adopt | FindResponse
OrderWithoutBlocks = ReplayJournals | Adopt | FindResponse | ReadLoad
UrgentOrder = ReplayJournals | ListBlocks | ListUpcomingBlocks
"""Those that must not wait behind KV blocks on their way to another host."""


class Description(msgspec.Struct):
    """An engine and its ranks."""

    block_sizes: list[int]
    fingerprint: Fingerprint
    unsupported_reason: str | None
    room: int
    zeroes_unfilled: bool = False
    gpus: list[str] = []
    """Each rank's. Empty on a CPU."""
    has_recurrent_state: bool = False


# From an API server to its scheduler, which knows sequences by request id. The orders above that name none go too.


class Park(Compact):
    request: str


class ListRequestBlocks(Compact):
    """Answered with an `Extent` for each request, or with None if a step must end first."""

    known: dict[str, list[int]]
    is_last: bool
    pause: float


class AdoptRequests(Compact):
    requests: dict[str, tuple[list[int], Kv | None]]
    """With the output that each has not been given."""
    copied: Keys
    is_dry_run: bool


SchedulerCommand = _OnBlocks | Park | ListRequestBlocks | AdoptRequests


encode = msgspec.msgpack.encode


def decode(data: bytes, kind: type[Decoded] | Any) -> Decoded:
    decoded: Decoded = msgspec.msgpack.decode(data, type=kind)
    return decoded


class EngineAddress(Compact):
    """Where an engine listens on its host, and the secret that its private routes need."""

    socket: str
    secret: str


MIGRATION_ROUTE = "/snapserve/migration"
SECRET_HEADER = "x-snapserve-control"
