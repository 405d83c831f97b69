"""A deployment at a gateway: the endpoints of its routes, those that other hosts offer, and its queue."""

import asyncio
import secrets
import time
from collections.abc import Sequence

from snapserve.api.gateway import AdapterRequest, DeploymentLoad, DeploymentRoutes, Route
from snapserve.api.keys import ApiKeys
from snapserve.engine.server_options import ServerOptions
from snapserve.errors import SnapserveError
from snapserve.gateway import routing
from snapserve.gateway.endpoints import FAILOVER_SECONDS, Endpoint, EndpointFilter, RevisionId
from snapserve.gateway.local_endpoint import LocalEndpoint
from snapserve.gateway.peer_endpoints import PeerEndpoints
from snapserve.gateway.queue import Choice, RequestQueue, least_busy
from snapserve.gateway.remote_endpoint import RemoteEndpoint
from snapserve.gateway.stored_responses import StoredResponses
from snapserve.gateway.stream import Stream
from snapserve.gateway.suspects import Suspects
from snapserve.migration import peers
from snapserve.migration.adapters import AdapterChanges
from snapserve.notifier import Notifier

_ADAPTER_SECONDS = 300
_EndpointKey = tuple[str, str, str]


def remote_endpoint(route: Route, token: bytes) -> RemoteEndpoint:
    revision = RevisionId.of(route.key, route.fingerprint)
    endpoint = RemoteEndpoint(route.node_address, peers.of_cluster(token), route.replica, route.fingerprint, revision)
    endpoint.capacity = route.capacity
    endpoint.models = set(route.models)
    return endpoint


def _key_of(route: Route) -> _EndpointKey:
    return route.replica, route.key, route.engine.secret if route.engine else route.node_address


class EndpointPool:
    def __init__(self, routes: DeploymentRoutes, load_changed: Notifier) -> None:
        self.routes = routes
        self.name = routes.name
        self.streams: set[Stream] = set()
        self.queue = RequestQueue(self)
        self.peer_endpoints = PeerEndpoints(routes.name)
        self.stored_responses = StoredResponses()
        self.suspects = Suspects()
        """Of its current revision, so that a rollout gives every request a new chance."""
        self.adapter_lock = asyncio.Lock()
        """Held from when a replica tries a change of adapters out until all replicas have it."""
        self.routes_changed = Notifier()
        self.is_closed = False
        self._load_changed = load_changed
        self._endpoints: dict[_EndpointKey, Endpoint] = {}
        """Those of its routes, and those on which requests still run."""
        self._routes: dict[_EndpointKey, Route] = {}
        self._adapter_request: AdapterRequest | None = None
        self._failing_over = 0

    async def update(self, routes: DeploymentRoutes, token: bytes) -> None:
        if routes.current != self.routes.current:
            self.suspects = Suspects()
        self.routes = routes
        self._routes = {_key_of(route): route for route in routes.routes}
        for key, route in self._routes.items():
            if key not in self._endpoints and route.engine:
                revision = RevisionId.of(route.key, route.fingerprint)
                self._endpoints[key] = LocalEndpoint(route.replica, route.engine, revision)
            elif key not in self._endpoints:
                self._endpoints[key] = remote_endpoint(route, token)
            self._endpoints[key].capacity = route.capacity - route.running_elsewhere
            self._endpoints[key].models = set(route.models)
        self.queue.advance()
        self.routes_changed.notify()
        await self.close_unused()

    def forget_routes(self) -> None:
        """Its engines have ended with their agent."""
        self._routes = {}

    async def close_unused(self) -> None:
        unused = [key for key, endpoint in self._endpoints.items() if key not in self._routes and not endpoint.running]
        await asyncio.gather(*(self._endpoints.pop(key).close() for key in unused))
        await self.peer_endpoints.close_unused()

    async def close(self, reason: str) -> None:
        self.is_closed = True
        self.routes.stop_reason = self.routes.stop_reason or reason
        self._routes = {}
        self.queue.advance()
        self.routes_changed.notify()
        await asyncio.gather(*(self._endpoints.pop(key).close() for key in list(self._endpoints)))
        await self.peer_endpoints.close()

    # What it reports.

    def load(self) -> DeploymentLoad:
        running = sum(endpoint.running for endpoint in self._endpoints.values()) + self.peer_endpoints.running
        requests = max(self.queue.waiting + running - self.queue.bypassing, len(self.streams))
        return DeploymentLoad(requests, self._failing_over, self._adapter_request)

    @property
    def own_endpoints(self) -> list[Endpoint]:
        """Without those that other hosts offer."""
        return list(self._endpoints.values())

    @property
    def has_urgent_load(self) -> bool:
        """The controller or the agent is waiting for what it reports next."""
        has_waiting = bool(self.queue.waiting or self._failing_over) and not self.serving
        return has_waiting or len(self._endpoints) > len(self.serving) or self._adapter_request is not None

    def on_load(self) -> None:
        self._load_changed.notify()

    # What the gateway asks of it.

    def find(self, replica: str) -> Endpoint | None:
        return next((self._endpoints[key] for key, route in self._routes.items() if route.replica == replica), None)

    def metrics_names(self, endpoint: Endpoint) -> tuple[str, str]:
        return next(route.metrics_names for key, route in self._routes.items() if self._endpoints[key] is endpoint)

    @property
    def serving(self) -> list[Endpoint]:
        """Its own replicas that take requests."""
        opened = (self._endpoints[key] for key, route in self._routes.items() if route.is_open)
        return [endpoint for endpoint in opened if endpoint.is_reachable]

    @property
    def endpoints(self) -> Sequence[Endpoint]:
        """Where new requests go."""
        if serving := self.serving:
            return serving
        if self.routes.forwards_to and not self.stop_reason:
            return [each for each in self.peer_endpoints.reachable if each.revision.key == self.routes.current]
        return []

    @property
    def models(self) -> set[str]:
        return set(self.routes.models).union(*(endpoint.models for endpoint in self.serving))

    @property
    def options(self) -> ServerOptions:
        return self.routes.options

    @property
    def api_keys(self) -> ApiKeys:
        return self.routes.api_keys

    @property
    def migrates(self) -> bool:
        return self.routes.migrates

    @property
    def max_queue(self) -> int:
        return self.routes.max_queue

    @property
    def limits_replicas(self) -> bool:
        return self.routes.limits_replicas

    @property
    def stop_reason(self) -> str | None:
        return self.routes.stop_reason

    @property
    def is_ready(self) -> bool:
        """A request would be answered, at most after a wake."""
        return bool(self.serving) or self.routes.wakes_on_request

    @property
    def expects_replicas(self) -> bool:
        return not self.stop_reason and len(self.serving) < self.routes.expected_replicas

    async def acquire(self, is_eligible: EndpointFilter, choose: Choice = least_busy) -> Endpoint | None:
        endpoint = await self.queue.acquire(is_eligible, choose)
        fingerprint = self.routes.revisions[self.routes.current].fingerprint if self.routes.forwards_to else None
        if endpoint is None and fingerprint and not self.serving:
            # The replicas that other hosts offered have gone, and they may have others by now.
            await self._seek_again(RevisionId.of(self.routes.current, fingerprint))
            return await self.queue.acquire(is_eligible, choose)
        return endpoint

    def release(self, endpoint: Endpoint) -> None:
        self.queue.release(endpoint)

    async def failover(self, revision: RevisionId, is_eligible: EndpointFilter, since: float) -> Endpoint | None:
        self._failing_over += 1
        try:
            while not self.stop_reason and revision.key in self.routes.revisions:
                for candidates in (self.serving, self.peer_endpoints.reachable):
                    if eligible := [each for each in candidates if each.revision == revision and is_eligible(each)]:
                        best = routing.by_load(eligible, 0)[0]
                        best.running += 1
                        return best
                if time.monotonic() > since + FAILOVER_SECONDS:
                    break
                self.on_load()
                await self._seek_again(revision)
                await self.routes_changed.wait(0.02)
            return None
        finally:
            self._failing_over -= 1
            self.on_load()

    async def _seek_again(self, revision: RevisionId) -> None:
        if self.routes.forwards_to and (known := self.routes.revisions.get(revision.key)):
            await self.peer_endpoints.seek_again(self.routes.forwards_to, revision, known.adapters)

    async def change_adapters(self, changes: AdapterChanges) -> None:
        """Returns when its replicas have loaded and unloaded these. The caller holds `adapter_lock`."""
        request = self._adapter_request = AdapterRequest(secrets.token_hex(8), changes)
        self.on_load()
        try:
            async with asyncio.timeout(_ADAPTER_SECONDS):
                await self.routes_changed.wait_until(
                    lambda: request.id in self.routes.adapter_results or self.stop_reason
                )
        except TimeoutError:
            raise SnapserveError(f"Not all replicas have changed their adapters after {_ADAPTER_SECONDS} s.") from None
        finally:
            self._adapter_request = None
            self.on_load()
        if error := self.routes.adapter_results.get(request.id, self.stop_reason):
            raise SnapserveError(error)
