"""What differs between vLLM's APIs in their server-sent events. No I/O.

A replica that replays a journal makes the same events, but for the times and random ids in them. The client must go
on seeing those that it has already been sent.
"""

import json
import re
from typing import Any

import msgspec

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
_CHOICE = re.compile(rb'"choices":\[\{"index":(\d+)')
_CREATED = re.compile(rb'"created":\d+')
_INTRODUCE_IDS = (b"event: response.created\n", b"event: response.output_item.added\n")
_ANTHROPIC_ERRORS = {400: "invalid_request_error", 429: "rate_limit_error", 503: "overloaded_error"}


class Events:
    """The events of one answer. This class is for Messages, which never name an id twice.

    `replica` is any object that stands for one attempt. `number` counts the events of one choice.
    """

    def choice_of(self, event: bytes) -> bytes:
        """Events of one choice come in the same order from every replica."""
        return b""

    def token_mark(self, replica: object) -> bytes | None:
        """Bytes that only a token's event contains. None unless `for_client` leaves this replica's tokens unchanged.

        It holds for an answer with one choice. JSON escapes quotes and line ends, so no text contains a mark.
        """
        return b"event: content_block_delta\n"

    def note_repeated(self, replica: object, number: int, event: bytes) -> None:
        """Take note of an event that the client has had from an earlier replica."""

    def for_client(self, replica: object, number: int, event: bytes) -> bytes:
        """A new event, as the client is to see it."""
        return event


class CompletionEvents(Events):
    """Those of completions and chats. Each has the time at which its replica began."""

    def __init__(self) -> None:
        self._first_replica: object = None
        self._created = b""

    def choice_of(self, event: bytes) -> bytes:
        found = _CHOICE.search(event)
        return found[1] if found else b""

    def token_mark(self, replica: object) -> bytes | None:
        return b'"choices":[{"index":0,' if replica is self._first_replica else None

    def for_client(self, replica: object, number: int, event: bytes) -> bytes:
        if replica is self._first_replica or not (found := _CREATED.search(event)):
            return event
        if self._first_replica is None:
            self._first_replica = replica
            self._created = found[0]
        return event[: found.start()] + self._created + event[found.end() :]


class _Response(msgspec.Struct):
    created_at: int


class _Item(msgspec.Struct):
    id: str | None = None
    call_id: str | None = None


class _Introduction(msgspec.Struct):
    response: _Response | None = None
    item: _Item | None = None


class ResponsesEvents(Events):
    """An output item gets its ids in one event, and later events repeat them."""

    def __init__(self) -> None:
        self._introduced: dict[int, list[bytes]] = {}
        """What the client has seen, by the number of the event."""
        self._replacements: dict[object, dict[bytes, bytes]] = {}

    def token_mark(self, replica: object) -> bytes | None:
        return None if self._replacements.get(replica) else b"_text.delta\n"

    def note_repeated(self, replica: object, number: int, event: bytes) -> None:
        if number in self._introduced and event.startswith(_INTRODUCE_IDS):
            pairs = zip(_introduced_by(event), self._introduced[number], strict=False)
            self._replacements.setdefault(replica, {}).update((new, old) for new, old in pairs if new != old)

    def for_client(self, replica: object, number: int, event: bytes) -> bytes:
        for new, old in self._replacements.get(replica, {}).items():
            event = event.replace(new, old)
        if event.startswith(_INTRODUCE_IDS):
            self._introduced[number] = _introduced_by(event)
        return event


def _introduced_by(event: bytes) -> list[bytes]:
    """The pieces of JSON that another replica would write differently. Their quotes keep them from matching text."""
    found = msgspec.json.decode(event.partition(b"\ndata: ")[2], type=_Introduction)
    if found.response:
        return [b'"created_at":%d,' % found.response.created_at]
    item = found.item or _Item()
    return [b'_id":' + msgspec.json.encode(item.call_id), b'id":' + msgspec.json.encode(item.id)]


def events_of(route: str) -> Events:
    if route == RESPONSES:
        return ResponsesEvents()
    return Events() if route == MESSAGES else CompletionEvents()


def error_event(route: str, error: bytes, sent: int = 0) -> bytes:
    """The route's own event for an error in OpenAI's form, after so many events. It also ends one that was cut."""
    if route != MESSAGES and not route.startswith(RESPONSES):
        return b"\n\ndata: " + error + b"\n\n"
    try:
        details = json.loads(error)["error"]
    except (ValueError, KeyError):
        details = {"message": error.decode(errors="replace")}
    content: dict[str, Any] = {"type": "error"}
    if route == MESSAGES:
        kind = _ANTHROPIC_ERRORS.get(details.get("code"), "api_error")
        content["error"] = {"type": kind, "message": details["message"]}
    else:
        # OpenAI's reference has the fields at the top, and its SDK raises an exception only for `error`.
        content |= {"code": details.get("type"), "message": details["message"], "param": details.get("param")}
        content |= {"sequence_number": sent, "error": details}
    return b"\n\nevent: error\ndata: " + msgspec.json.encode(content) + b"\n\n"
