"""One answer, put together from the replicas that work on it, with nothing lost or repeated. No I/O.

A replica that replays a journal makes the same events again, choice by choice. So the gateway counts them, and
passes on only those that the client has not had.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from snapserve.migration.events import CompletionEvents, Events
from snapserve.migration.stream_messages import (
    Began,
    Body,
    End,
    Entry,
    Frame,
    ResponseHead,
    Step,
    StoredResponse,
    Unmovable,
)

Outgoing = ResponseHead | Body | End


class Diverged(Exception):
    """A replica answered otherwise than the one before it."""


@dataclass(eq=False)
class ReplicaOutput:
    """What one replica has sent."""

    backlog: deque[Frame] = field(default_factory=deque)
    events: dict[bytes, int] = field(default_factory=dict)
    """How many of each choice have left the backlog."""

    @property
    def has_ended(self) -> bool:
        return bool(self.backlog) and isinstance(self.backlog[-1], End)


class Transcript:
    """A request's journal, and a count of the events that its client has been sent."""

    def __init__(self, events: Events | None = None) -> None:
        self.journal: list[Entry] = []
        self.outputs: dict[str, int] = {}
        """How many tokens each sequence has in the journal."""
        self.is_movable = True
        self.head: ResponseHead | None = None
        self.stored_response: StoredResponse | None = None
        self._events = events or CompletionEvents()
        self._sent: dict[bytes, int] = {}

    @property
    def events_sent(self) -> int:
        return sum(self._sent.values())

    def advance(self, leg: ReplicaOutput, is_owner: bool, limits: Mapping[str, int] | None = None) -> list[Outgoing]:
        """Consume a leg's backlog, and return the frames to send to the client.

        Frames that the client has had are skipped. New ones are consumed only if the leg `is_owner`. With `limits`,
        the journal grows only until each sequence has so many tokens.
        """
        out: list[Outgoing] = []
        backlog = leg.backlog
        while backlog:
            frame = backlog[0]
            # The first two cases run for every token.
            if type(frame) is Step:
                before = self.outputs.get(frame.sequence, 0)
                is_beyond = limits is not None and before + max(len(frame.tokens), 1) > limits.get(frame.sequence, 0)
                if is_beyond or not is_owner:
                    break
                self.journal.append(frame)
                self.outputs[frame.sequence] = before + len(frame.tokens)
            elif type(frame) is Body:
                if not self._consume_event(leg, frame, is_owner, out):
                    break
            elif not self._is_repeated(frame):
                if not is_owner or (limits is not None and isinstance(frame, Began | Unmovable)):
                    break
                out += self._take(leg, frame)
            backlog.popleft()
        return out

    def _consume_event(self, leg: ReplicaOutput, event: Body, is_owner: bool, out: list[Outgoing]) -> bool:
        """Skip the event, or add it to `out`. False if it must wait until its leg is the owner."""
        data = event.data
        # A comment keeps a connection alive, and comes by the clock.
        if data.startswith(b":"):
            if is_owner:
                out.append(event)
            return is_owner
        choice = self._events.choice_of(data)
        number = leg.events.get(choice, 0)
        if number < self._sent.get(choice, 0):
            self._events.note_repeated(leg, number, data)
        elif is_owner:
            self._sent[choice] = number + 1
            event.data = self._events.for_client(leg, number, data)
            out.append(event)
        else:
            return False
        leg.events[choice] = number + 1
        return True

    def _is_repeated(self, frame: Frame) -> bool:
        if isinstance(frame, ResponseHead) and self.head:
            if frame.status != self.head.status:
                raise Diverged(f"it answered {frame.status}")
            return True
        return isinstance(frame, Began) and frame.sequence in self.outputs

    def _take(self, leg: ReplicaOutput, frame: Frame) -> list[Outgoing]:
        match frame:
            case Began():
                self.journal.append(frame)
                self.outputs[frame.sequence] = 0
            case Unmovable():
                self.is_movable = False
            case StoredResponse():
                as_seen = self._events.for_client(leg, self.events_sent, frame.response)
                self.stored_response = msgspec.structs.replace(frame, response=as_seen)
            case ResponseHead():
                self.head = frame
                return [frame]
            case End():
                return [frame]
        return []
