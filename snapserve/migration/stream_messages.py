"""What a replica sends the gateway in place of an HTTP answer. A sequence is one choice of one prompt."""

import msgspec

from snapserve.rpc import framing
from snapserve.rpc.messages import Compact

STREAM_HEADER = "x-snapserve-stream"
"""The gateway's name for a request. With HELD before it, the engine waits for a journal and an `Adopt`."""
HELD = "held:"
FEED_ROUTE = "/snapserve/feed"
FEED_HEADER = "x-snapserve-feed"
"""The name of a feed: of the one to open, or of the one that is to carry a request's frames."""
RESPONSE_ID_HEADER = "x-snapserve-response-id"
PREVIOUS_RESPONSE_HEADER = "x-snapserve-previous-response"
"""The request's body begins with so many bytes of a `StoredResponse`."""


class _Frame(Compact, array_like=True):
    """It has no field names either, because two are sent for every token."""


class Began(_Frame):
    sequence: str
    prompt: bytes
    """A hash of its tokens."""


class Step(_Frame, gc=False):
    """What the engine gave one sequence in one step. The same steps always make the same events."""

    sequence: str
    tokens: tuple[int, ...]
    """Not a list, so that the gateway's garbage collector need not walk the journals."""
    logprobs: tuple[list[list[int]], list[list[float]], list[int]] | None = None
    finish: int | None = None
    stop: int | str | None = None
    cached: tuple[int, int] | None = None


class ResponseHead(_Frame):
    status: int
    headers: list[tuple[str, str]]


class Body(_Frame, gc=False):
    """One server-sent event, or all of any other answer."""

    data: bytes


class End(_Frame):
    pass


class Broken(_Frame):
    """This replica cannot go on with the request, and another may."""

    reason: str


class Unmovable(_Frame):
    """The engine has given something that the journal does not keep."""


class StoredResponse(_Frame):
    """What vLLM has stored for the Responses API. It comes before the last of the answer."""

    id: str
    response: bytes
    """As JSON."""
    history: bytes
    """The messages that led to it, as JSON."""

    @property
    def size(self) -> int:
        return len(self.response) + len(self.history)


Entry = Began | Step
Frame = Entry | ResponseHead | Body | End | Broken | Unmovable | StoredResponse
Batch = list[tuple[str, list[Frame]]]
"""Frames on a feed, each list with the name of its stream."""
_frames = msgspec.msgpack.Decoder(list[Frame])
_batches = msgspec.msgpack.Decoder(Batch)


def encode_frames(frames: list[Frame]) -> bytes:
    """Encode these as one unit, so that the gateway gets all of them or none."""
    return framing.frame(msgspec.msgpack.encode(frames))


def take_frames(buffer: bytearray) -> list[Frame]:
    """Remove the units that have arrived whole from `buffer`, and return what they hold."""
    frames: list[Frame] = []
    while (body := framing.take_body(buffer)) is not None:
        frames += _frames.decode(body)
    return frames


def encode_batch(batch: Batch) -> bytes:
    return framing.frame(msgspec.msgpack.encode(batch))


def take_batches(buffer: bytearray) -> Batch:
    batch: Batch = []
    while (body := framing.take_body(buffer)) is not None:
        batch += _batches.decode(body)
    return batch
