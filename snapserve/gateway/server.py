"""The gateway: one OpenAI-compatible address for every deployment."""

import asyncio
import contextvars
import os
import socket
from collections.abc import Callable, Sequence

import msgspec
from aiohttp import web

from snapserve import settings
from snapserve.engine import conditions
from snapserve.engine.server_options import ServerOptions
from snapserve.errors import InputError
from snapserve.gateway import adapter_routes, bodies, cors, forwarding, listings, queue, refusals, routing
from snapserve.gateway.call import Call
from snapserve.gateway.endpoints import Endpoint
from snapserve.gateway.event_writer import EventWriter
from snapserve.gateway.node_metrics import ClusterNodes
from snapserve.gateway.pool import EndpointPool
from snapserve.gateway.refusals import HttpError
from snapserve.gateway.request_metrics import RequestMetrics
from snapserve.gateway.request_record import CLIENT_LEFT, ID_HEADER
from snapserve.memory import limits
from snapserve.units import KIB

UNREAD_SECONDS = 30
"""A client that takes no bytes for so long loses its connection."""
_BACKLOG = 4096
_MAX_HEADER_BYTES = 64 * KIB
_MAX_HEADERS = 256
_FOR_EVERY_REPLICA = (
    *("/reset_prefix_cache", "/reset_mm_cache", "/reset_encoder_cache", "/start_profile", "/stop_profile"),
    *("/pause", "/resume", "/abort_requests", "/inference/v1/abort_requests", "/collective_rpc"),
    *("/init_weight_transfer_engine", "/shutdown_weight_transfer_engine", "/start_weight_update"),
    *("/start_draft_weight_update", "/update_weights", "/finish_weight_update", "/update_weight_version"),
)
_WITHOUT_KEY = ("/version", "/ping", "/health_generate", "/docs", "/redoc", "/openapi.json")
_DOCS_FILES = ("/static/swagger-ui.css", "/static/swagger-ui-bundle.js")
_PROBES = ("/health", "/ready", "/ping", "/metrics")
"""These are neither logged nor counted."""
_current_call = contextvars.ContextVar[Call]("call")


class Gateway:
    def __init__(
        self, deployments: Callable[[], Sequence[EndpointPool]], inherited: Sequence[socket.socket] = ()
    ) -> None:
        """`inherited` are the listening sockets of the gateway that this one replaces."""
        self._deployments = deployments
        self._inherited = list(inherited)
        self._runner: web.AppRunner | None = None
        self._listeners: list[asyncio.Server] = []
        self.address: tuple[str, int] | None = None
        self.is_draining = False
        self.requests = 0
        self._bodies = bodies.Bodies()
        self._request_metrics = RequestMetrics(settings.home())
        self._event_writer = EventWriter()
        self.cluster: ClusterNodes | None = None
        self._scrapes: dict[bool, asyncio.Task[str]] = {}
        """By whether they are of the whole cluster."""

    @property
    def listening_descriptors(self) -> list[int]:
        return [each.fileno() for listener in self._listeners for each in listener.sockets]

    async def listen(self, host: str, port: int) -> None:
        if self.address:
            return
        app = web.Application(client_max_size=bodies.LARGEST_BODY)
        app.router.add_route("*", "/{path:.*}", self._handle)
        app.on_response_prepare.append(self._close_if_not_listening)
        app.on_response_prepare.append(_add_request_id)
        runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            shutdown_timeout=1,
            auto_decompress=False,  # Or a body would be inflated before its sender's key is checked.
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
            max_headers=_MAX_HEADERS,
        )
        await runner.setup()
        try:
            self._listeners = await self._open_listeners(runner, host, port)
        except OSError as error:
            await runner.cleanup()
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise InputError(
                f"The gateway cannot listen on {host}:{port}: {cause}. Choose another --port or --host."
            ) from None
        self._runner = runner
        self.address = host, self._listeners[0].sockets[0].getsockname()[1]

    async def _open_listeners(self, runner: web.AppRunner, host: str, port: int) -> list[asyncio.Server]:
        loop = asyncio.get_running_loop()
        assert runner.server is not None
        if inherited := self._inherited:
            self._inherited = []
            return [await loop.create_server(runner.server, sock=each, backlog=_BACKLOG) for each in inherited]
        return [await loop.create_server(runner.server, host, port, backlog=_BACKLOG)]

    async def _close_if_not_listening(self, request: web.Request, response: web.StreamResponse) -> None:
        if not self._listeners and response.status != 101:
            response.headers["Connection"] = "close"
            response.force_close()

    async def stop_listening(self) -> None:
        """Accept no more connections. Each open one ends with its next response."""
        for descriptor in self.listening_descriptors:
            asyncio.get_running_loop().remove_reader(descriptor)
        # asyncio sets a connection up one turn after it has accepted it, and drops it if the server has closed by then.
        await asyncio.sleep(0)
        while self._listeners:
            self._listeners.pop().close()

    def close_idle_connections(self) -> None:
        if self._runner and self._runner.server:
            self._runner.server.pre_shutdown()

    async def close(self) -> None:
        await self.stop_listening()
        self.address = None
        if runner := self._runner:
            self._runner = None
            await runner.cleanup()
        await self._request_metrics.flush()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        deployments = self._deployments()
        origin = request.headers.get("Origin")
        route = routing.route_of(request.path, (each.options.root_path for each in deployments))
        options = [each.options for each in _for_origin(deployments, origin)] or [ServerOptions()]
        call = Call(request, route, options[0], self._request_metrics, self._event_writer)
        _current_call.set(call)
        _set_unread_timeout(request)
        self.requests += 1
        status = 500
        try:
            response = await self._answer(call)
            status = response.status
        except HttpError as refusal:
            response = refusal.response
            status = response.status
        except asyncio.CancelledError:
            status = CLIENT_LEFT
            raise
        finally:
            self.requests -= 1
            if route not in _PROBES:
                call.finish(status)
        if not response.prepared:
            call.add_own_headers(response)
        return response

    async def _answer(self, call: Call) -> web.StreamResponse:
        """Answer the request here, or forward it. Its body is read only once the key has been checked."""
        request, route = call.request, call.route
        deployments = self._deployments()
        if cors.is_preflight(request):
            return cors.preflight(call.options, request.headers)
        if route in ("/health", "/ready") or (route == "/ping" and not self._serving()):
            return self._readiness(call)
        if route == "/metrics":
            return await self._metrics(call)
        self._check_open_files()
        authorization = request.headers.get("Authorization", "")
        allowed = [deployment for deployment in deployments if deployment.api_keys.accept(authorization)]
        if request.method == "OPTIONS" or route in (*_WITHOUT_KEY, *_DOCS_FILES):
            return await forwarding.forward_to_any(
                call, deployments, stored=False, has_key=allowed == list(deployments)
            )
        if deployments and not allowed:
            raise refusals.unauthorized()
        if route == "/v1/models" and request.method == "GET":
            return web.json_response(await listings.models(_for_origin(allowed, request.headers.get("Origin"))))
        async with self._bodies.read(request) as call.body:
            try:
                return await self._forward(call, allowed)
            except queue.QueueFull as full:
                raise HttpError(429, f"{full} requests for this model are already waiting. Try again later.") from None

    async def _forward(self, call: Call, allowed: Sequence[EndpointPool]) -> web.StreamResponse:
        request, route = call.request, call.route
        if request.content_type == "multipart/form-data":
            fields = routing.Fields(model=await bodies.model_of_form(request, call.body))
        else:
            fields = routing.read_fields(call.body)
        fields.model = fields.model or request.query.get("model")
        chosen = await self._choose(call, allowed, fields.model)
        stored = fields.previous_response_id is not None or route.startswith("/v1/responses/")
        if stored and request.method == "GET" and "stream" not in request.query:
            for deployment in chosen:
                if found := deployment.stored_responses.get(route.removeprefix("/v1/responses/")):
                    call.options = deployment.options
                    call.record.deployment = deployment.name
                    return web.Response(body=found.response, content_type="application/json")
        if len(chosen) != 1:
            return await forwarding.forward_to_any(call, chosen, stored, has_key=True)
        deployment = chosen[0]
        call.options = deployment.options
        call.record.deployment = deployment.name
        if fields.model not in deployment.models:
            fields = msgspec.structs.replace(fields, model=None)
        call.record.model = fields.model
        if adapter_routes.is_change(call):
            return await adapter_routes.change(call, deployment)
        if route in _FOR_EVERY_REPLICA and request.method == "POST":
            return await forwarding.forward_to_all(call, deployment)
        if request.method != "POST" and request.headers.get("Upgrade", "").lower() != "websocket":
            return await forwarding.forward_to_any(call, chosen, stored, has_key=True)
        return await forwarding.forward_queued(call, deployment, fields, stored)

    def _check_open_files(self) -> None:
        """Refuse a request near the limit of open files, at which the gateway could not reach its replicas or agent."""
        clients = len(self._runner.server.connections) if self._runner and self._runner.server else 0
        needed = clients + (conditions.FILES_FOR_A_REQUEST - 1) * self.requests + conditions.RESERVED_FILES
        limit = limits.open_files()
        if needed > limit:
            message = f"The gateway is at its limit of {limit} open files. Try again, or raise its `ulimit -Hn`."
            raise HttpError(503, message, closes=True)

    def _serving(self) -> list[Endpoint]:
        return [replica for deployment in self._deployments() for replica in deployment.serving]

    def _readiness(self, call: Call) -> web.Response:
        """/health: the gateway is alive. /ready: every deployment that should answer has a replica, or wakes one."""
        model = call.request.query.get("model")
        asked = [d for d in self._deployments() if (model in d.models if model else d.routes.should_answer)]
        is_ready = bool(asked) and all(deployment.is_ready for deployment in asked) and not self.is_draining
        return web.Response(status=200 if is_ready or call.route == "/health" else 503)

    async def _metrics(self, call: Call) -> web.Response:
        """Serve /metrics. Overlapping scrapes share one page, because the route needs no key and takes a thread."""
        scope = call.request.query.get("scope", "host")
        if scope not in ("host", "cluster"):
            raise HttpError(400, "`scope` is either `host` or `cluster`.", "scope")
        is_whole = scope == "cluster"
        if is_whole not in self._scrapes or self._scrapes[is_whole].done():
            self._scrapes[is_whole] = asyncio.create_task(self._metrics_page(self.cluster if is_whole else None))
        origin = call.request.headers.get("Origin")
        # The page is about all deployments, so a browser may read it only if they all allow that.
        refusing = (each.options for each in self._deployments() if not cors.allows(each.options, origin))
        call.options = next(refusing, call.options)
        return web.Response(text=await asyncio.shield(self._scrapes[is_whole]))

    async def _metrics_page(self, cluster: ClusterNodes | None) -> str:
        await self._request_metrics.flush()
        return await listings.metrics(self._deployments(), cluster)

    async def _choose(self, call: Call, allowed: Sequence[EndpointPool], model: str | None) -> Sequence[EndpointPool]:
        def served() -> str:
            visible = _for_origin(allowed, call.request.headers.get("Origin"))
            return ", ".join(sorted(name for deployment in visible for name in deployment.models))

        if model is None:
            is_change = call.request.method in ("POST", "DELETE") and not call.route.startswith("/v1/responses/")
            if len(allowed) > 1 and is_change:
                raise HttpError(400, f"Say which model is meant, in `model`: one of {served()}.", "model")
            return allowed
        if chosen := [deployment for deployment in allowed if model in deployment.models]:
            return chosen[:1]
        if any(model in deployment.models for deployment in self._deployments()):
            raise refusals.unauthorized()
        if chosen := [deployment for deployment in allowed if deployment.options.accepts_any_model]:
            return chosen[:1]
        if call.request.method == "POST" and (resolved := await adapter_routes.resolve(model, allowed)):
            return [resolved]
        raise HttpError(404, f"The model `{model[:256]}` does not exist. Served here: {served()}.", "model")


async def _add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    if call := _current_call.get(None):
        response.headers[ID_HEADER] = call.record.id


def _for_origin(deployments: Sequence[EndpointPool], origin: str | None) -> Sequence[EndpointPool]:
    """The deployments that allow this origin. If none does, all of them, since the browser then hides the response."""
    return [each for each in deployments if cors.allows(each.options, origin)] or deployments


def _set_unread_timeout(request: web.Request) -> None:
    """Drop the connection if its client reads nothing for UNREAD_SECONDS.

    The kernel enforces this, because only it sees a slow client take bytes. A write then needs no timer.
    """
    if connection := request.get_extra_info("socket"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * UNREAD_SECONDS)
