"""A deployment's endpoints as one request uses them: it is routed by its prompt, and its progress is recorded."""

import time
from collections.abc import Sequence

from snapserve import metrics
from snapserve.gateway import cache_routing
from snapserve.gateway.call import Call
from snapserve.gateway.endpoints import Endpoint, EndpointFilter, RevisionId
from snapserve.gateway.pool import EndpointPool
from snapserve.gateway.prompts import Prompt
from snapserve.gateway.queue import least_busy
from snapserve.migration.stream_messages import StoredResponse


class RequestEndpoints:
    """An `EndpointSource` and a `StreamObserver`."""

    def __init__(self, call: Call, pool: EndpointPool, prompt: Prompt | None) -> None:
        self._call = call
        self._record = call.record
        self._pool = pool
        self._prompt = prompt
        self.streams = pool.streams

    @property
    def stop_reason(self) -> str | None:
        return self._pool.stop_reason

    async def acquire(self, is_eligible: EndpointFilter) -> Endpoint | None:
        started = time.monotonic()
        try:
            return await self._pool.acquire(is_eligible, self._choose)
        finally:
            waited = time.monotonic() - started
            self._record.queue_seconds = round((self._record.queue_seconds or 0) + waited, 4)
            self._call.metrics.count(metrics.QUEUE_SECONDS, waited, self._pool.name)

    def _choose(self, by_load: Sequence[Endpoint]) -> Endpoint:
        if self._prompt is None:
            return least_busy(by_load)
        endpoint, outcome = cache_routing.choose(by_load, self._prompt)
        # At once, because the queue may route the next request before this one is sent.
        endpoint.prefixes.add(self._prompt)
        self._record.routing = outcome.value
        self._call.metrics.count(metrics.ROUTED_REQUESTS, 1, self._pool.name, outcome.value)
        return endpoint

    async def failover(self, revision: RevisionId, is_eligible: EndpointFilter, since: float) -> Endpoint | None:
        return await self._pool.failover(revision, is_eligible, since)

    def release(self, endpoint: Endpoint) -> None:
        self._pool.release(endpoint)

    def on_replica(self, endpoint: Endpoint, has_moved: bool) -> None:
        self._record.replicas.append(endpoint.id)
        if has_moved and self._prompt:
            endpoint.prefixes.add(self._prompt)

    def on_first_token(self) -> None:
        if self._record.first_token_seconds is None:
            self._record.first_token_seconds = seconds = self._call.seconds
            self._call.metrics.count(metrics.FIRST_TOKEN_SECONDS, seconds, self._pool.name)

    def on_stored_response(self, endpoint: Endpoint, stored: StoredResponse) -> None:
        self._pool.stored_responses.add(stored)
        if self._prompt:
            endpoint.prefixes.add(self._prompt.with_key(stored.id))
