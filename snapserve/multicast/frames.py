"""A frame: the body's length, a tag that proves who sent it and in what place, and the message. No I/O."""

import hmac
import struct

import msgspec
from blake3 import blake3

from snapserve.multicast.messages import Message

HEADER = struct.Struct("<I16s")
LONGEST, LONGEST_UNPROVED = 1 << 20, 1 << 10
_encoder, _decoder = msgspec.msgpack.Encoder(), msgspec.msgpack.Decoder(Message)


class BadFrame(Exception):
    pass


class Direction:
    """The frames that go one way on a connection. Until it has a key, they are short and prove nothing."""

    def __init__(self, key: bytes | None = None) -> None:
        self._key, self._number = key, 0

    def _tag(self, body: bytes) -> bytes:
        self._number += 1
        return blake3(self._number.to_bytes(8, "little") + body, key=self._key).digest(16) if self._key else bytes(16)

    def encode(self, message: Message) -> bytes:
        body = _encoder.encode(message)
        return HEADER.pack(len(body), self._tag(body)) + body

    def length(self, header: bytes) -> int:
        length, longest = int(HEADER.unpack(header)[0]), LONGEST if self._key else LONGEST_UNPROVED
        if length > longest:
            raise BadFrame(f"a frame of {length} bytes, where {longest} are allowed")
        return length

    def decode(self, header: bytes, body: bytes) -> Message:
        if not hmac.compare_digest(HEADER.unpack(header)[1], self._tag(body)):
            raise BadFrame("a frame that was changed on its way")
        try:
            message: Message = _decoder.decode(body)
        except (ValueError, RecursionError, OverflowError) as error:
            raise BadFrame(f"a frame that cannot be read ({error})") from None
        return message
