"""The responses that clients of the Responses API have stored. The gateway has a copy, which outlives the replica."""

import asyncio
import dataclasses
import secrets
from collections import OrderedDict
from collections.abc import Sequence

from snapserve.gateway.endpoints import Endpoint, ask_engine
from snapserve.gateway.relay import ProxyRequest
from snapserve.migration import messages
from snapserve.migration.stream_messages import PREVIOUS_RESPONSE_HEADER, RESPONSE_ID_HEADER, StoredResponse
from snapserve.units import MIB

MOST_BYTES = 256 * MIB
"""For each deployment. The least recently used are forgotten first."""
_SEARCH_SECONDS = 5


class StoredResponses:
    def __init__(self) -> None:
        self._by_id: OrderedDict[str, StoredResponse] = OrderedDict()
        self._size = 0

    def add(self, stored: StoredResponse) -> None:
        if replaced := self._by_id.pop(stored.id, None):
            self._size -= replaced.size
        self._by_id[stored.id] = stored
        self._size += stored.size
        while self._size > MOST_BYTES:
            self._size -= self._by_id.popitem(last=False)[1].size

    def get(self, response_id: str) -> StoredResponse | None:
        if response_id in self._by_id:
            self._by_id.move_to_end(response_id)
        return self._by_id.get(response_id)

    async def find(self, response_id: str, replicas: Sequence[Endpoint]) -> StoredResponse | None:
        """As `get`, but a replica may have one that ran in the background, or through another gateway."""
        if stored := self.get(response_id):
            return stored
        order = messages.FindResponse(response_id)
        asking = (ask_engine(replica, order, StoredResponse | None, _SEARCH_SECONDS) for replica in replicas)
        for stored in filter(None, await asyncio.gather(*asking)):
            self.add(stored)
        return stored


def for_any_replica(request: ProxyRequest, needs_id: bool, previous: StoredResponse | None) -> ProxyRequest:
    """The request, with what lets every replica go on from `previous`, and give its response the same id."""
    headers = {RESPONSE_ID_HEADER: f"resp_{secrets.token_hex(8)}"} if needs_id else {}
    prefix = b""
    if previous:
        prefix = messages.encode(previous)
        headers[PREVIOUS_RESPONSE_HEADER] = str(len(prefix))
    return dataclasses.replace(request, internal_headers=headers, body_prefix=prefix)
