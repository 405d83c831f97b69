"""One answer, put together from the replicas that work on it, with nothing lost or repeated. No I/O.

A replica that replays a journal makes the same events again, choice by choice. So the gateway counts them, and
passes on only those that the client has not had.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import cast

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
        self.is_movable = True
        self.head: ResponseHead | None = None
        self.stored_response: StoredResponse | None = None
        self._events = events or CompletionEvents()
        self._outputs: dict[str, int] = {}
        self._sent: dict[bytes, int] = {}
        self._counted = 0
        """How much of the journal the counts cover. The rest has come by the shortcut."""
        self._shortcut_of: tuple[ReplicaOutput, bytes] | None = None
        """The leg that was last offered the shortcut, and the choice of its events."""

    @property
    def outputs(self) -> dict[str, int]:
        """How many tokens each sequence has in the journal."""
        self._count_shortcut()
        return self._outputs

    @property
    def events_sent(self) -> int:
        self._count_shortcut()
        return sum(self._sent.values())

    def offer_shortcut(self, owner: ReplicaOutput) -> bytes | None:
        """Let the owner's tokens bypass `advance`, if that is possible now. Returns the mark of a token's event.

        For a step that comes with one such event, the caller may then append the step to the journal and send the
        event as it is. The offer ends when the owner's backlog grows, or another leg becomes the owner.
        """
        self._count_shortcut()
        if len(self._outputs) != 1 or owner.backlog or owner.events != self._sent:
            return None
        mark = self._events.token_mark(owner)
        if mark:
            self._shortcut_of = owner, self._events.choice_of(mark)
        return mark

    def _count_shortcut(self) -> None:
        if self._counted == len(self.journal):
            return
        assert self._shortcut_of is not None
        leg, choice = self._shortcut_of
        steps = cast(list[Step], self.journal[self._counted :])
        self._counted = len(self.journal)
        self._outputs[steps[0].sequence] += sum(len(step.tokens) for step in steps)
        self._sent[choice] = self._sent.get(choice, 0) + len(steps)
        leg.events[choice] = self._sent[choice]

    def _record(self, entry: Entry) -> None:
        self.journal.append(entry)
        self._counted += 1

    def advance(self, leg: ReplicaOutput, is_owner: bool, limits: Mapping[str, int] | None = None) -> list[Outgoing]:
        """Consume a leg's backlog, and return the frames to send to the client.

        Frames that the client has had are skipped. New ones are consumed only if the leg `is_owner`. With `limits`,
        the journal grows only until each sequence has so many tokens.
        """
        self._count_shortcut()
        out: list[Outgoing] = []
        backlog = leg.backlog
        while backlog:
            frame = backlog[0]
            if type(frame) is Step:
                before = self._outputs.get(frame.sequence, 0)
                is_beyond = limits is not None and before + max(len(frame.tokens), 1) > limits.get(frame.sequence, 0)
                if is_beyond or not is_owner:
                    break
                self._record(frame)
                self._outputs[frame.sequence] = before + len(frame.tokens)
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
        return isinstance(frame, Began) and frame.sequence in self._outputs

    def _take(self, leg: ReplicaOutput, frame: Frame) -> list[Outgoing]:
        match frame:
            case Began():
                self._record(frame)
                self._outputs[frame.sequence] = 0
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
