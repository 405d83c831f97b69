"""One journalled request in an API server. Its answer goes to the gateway as frames."""

import asyncio
import contextvars
from dataclasses import dataclass, field
from typing import Any

from snapserve.migration import stream_messages
from snapserve.migration.stream_messages import Body, Broken, End, Frame, ResponseHead, Unmovable
from snapserve_vllm.changed_weights import ChangedWeights
from snapserve_vllm.feeds import Feed
from snapserve_vllm.isolation import Admission

REPLAYED_AT_ONCE = 16
_FLUSH_SECONDS = 0.02  # Steps that make no event, as when the answer is not streamed, are sent this often.
is_asked_to_abort = contextvars.ContextVar("snapserve abort", default=False)


@dataclass
class Sequence:
    """One choice of one prompt. vLLM's core knows it as a request of its own."""

    request: str
    prompt: bytes
    outputs: list[int] = field(default_factory=list)
    _given: int = 0

    def take_new_outputs(self) -> list[int]:
        """The output tokens that the core has not been given yet. They count as given from now on."""
        outputs = self.outputs[self._given :]
        self._given = len(self.outputs)
        return outputs


class Stream:
    def __init__(
        self, name: str, send: Any, feed: Feed | None, is_held: bool, admission: Admission, weights: ChangedWeights
    ) -> None:
        """Without a `feed`, its frames go to `send`."""
        self.name = name
        self._send = send
        self._feed = feed
        self.is_held = is_held
        self.admission = admission
        self._weights = weights
        self.began_with: tuple[int, bytes] | None = None
        """The count of updates to the weights, and the digest of their changes."""
        self.sequences: dict[str, Sequence] = {}
        self.joining = asyncio.Lock()
        self.is_over = False
        self.is_replaying = is_held
        """Its events are then old ones. They are sent in bulk, or they would crowd the last copy."""
        self._frames: list[Frame] = []
        self._head: ResponseHead | None = None
        self._body = bytearray()
        self._sending = asyncio.Lock()

    def put(self, frame: Frame) -> None:
        if not self.is_over:
            self._frames.append(frame)
            self.is_over = isinstance(frame, End | Broken)

    def on_abort(self) -> None:
        reason = self.admission.blame or "its engine is shutting down"
        self.put(Unmovable() if is_asked_to_abort.get() else Broken(reason))

    async def flush(self) -> None:
        if self._feed and self._frames:
            self._feed.put(self.name, self._take_frames())
        elif self._frames or self._sending.locked():
            async with self._sending:
                if self._frames:
                    body = stream_messages.encode_frames(self._take_frames())
                    await self._send({"type": "http.response.body", "body": body, "more_body": True})

    def _take_frames(self) -> list[Frame]:
        frames = self._frames
        self._frames = []
        return frames

    async def keep_flushing(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            if blame := self.admission.blame:  # It may be waiting for the core's reply to a command.
                self.put(Broken(blame))
            if self.began_with and self.began_with != (self._weights.updates, self._weights.last_digest()):
                self.began_with = None
                self.put(Unmovable())
            if not self.is_held or self.is_over:
                await self.flush()

    async def answer(self, event: dict[str, Any]) -> None:
        """Stands in for the server's `send`. An answer that is not streamed goes whole or not at all."""
        if blame := self.admission.blame:
            self.put(Broken(blame))
        if event["type"] == "http.response.start":
            self._head = ResponseHead(
                event["status"], [(k.decode("latin-1"), v.decode("latin-1")) for k, v in event["headers"]]
            )
            if dict(self._head.headers).get("content-type", "").startswith("text/event-stream"):
                self.put(self._head)
                self._head = None
        else:
            self._body += event.get("body", b"")
            is_last = not event.get("more_body")
            if self._head and is_last:
                self.put(self._head)
            if self._body and (is_last or not self._head):
                self.put(Body(bytes(self._body)))
                self._body.clear()
            if is_last:
                self.put(End())
        if not self.is_replaying or self.is_over or len(self._frames) >= REPLAYED_AT_ONCE:
            await self.flush()
