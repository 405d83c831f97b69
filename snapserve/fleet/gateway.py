"""The gateway: one OpenAI-compatible address for every deployment."""

import asyncio
import contextlib
import json
import os
from collections.abc import Callable, Sequence

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from snapserve import metrics, settings
from snapserve.errors import InputError
from snapserve.fleet import conditions, exposition, line, naming, relay, routing
from snapserve.fleet.messages import LOAD_ADAPTER, UNLOAD_ADAPTER
from snapserve.fleet.places import Place, Service
from snapserve.fleet.stream import Stream
from snapserve.memory import limits
from snapserve.migration.messages import Body, Head
from snapserve.units import MIB

_LARGEST_BODY = 256 * MIB
_ADAPTER_ROUTES = (LOAD_ADAPTER, UNLOAD_ADAPTER)
_FOR_EVERY_REPLICA = (*_ADAPTER_ROUTES, "/reset_prefix_cache", "/start_profile", "/stop_profile")
_WITHOUT_KEY = ("/version", "/ping", "/docs", "/openapi.json")


class _Refusal(Exception):
    def __init__(self, status: int, kind: str, message: str) -> None:
        error = {"message": message, "type": kind, "param": None, "code": status}
        self.response = web.json_response(
            {"error": error}, status=status, headers={"Retry-After": "5"} if status in (429, 503) else {}
        )


def url_of(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


class Gateway:
    def __init__(self, deployments: Callable[[], Sequence[Service]]) -> None:
        self._deployments = deployments
        self._runner: web.AppRunner | None = None
        self.address: tuple[str, int] | None = None
        self.is_draining, self.requests = False, 0

    @property
    def url(self) -> str | None:
        return self.address and url_of(*self.address)

    async def listen(self, host: str | None, port: int | None) -> None:
        if self.address:
            naming.check_address(self.address, host, port)
            return
        host, port = host or "127.0.0.1", 8000 if port is None else port
        app = web.Application(client_max_size=_LARGEST_BODY)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port, backlog=2048).start()
        except OSError as error:
            await runner.cleanup()
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise InputError(
                f"The gateway cannot listen on {host}:{port}: {cause}. Choose another --port or --host."
            ) from None
        self._runner, self.address = runner, (host, runner.addresses[0][1])

    async def stop_listening(self) -> None:
        """Each connection ends with the request that it has."""
        if self._runner and self._runner.server:
            for site in self._runner.sites:
                await site.stop()
            self._runner.server.pre_shutdown()

    async def close(self) -> None:
        runner, self._runner, self.address = self._runner, None, None
        if runner:
            await runner.cleanup()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        self.requests += 1
        try:
            if request.path in ("/health", "/ready") or (request.path == "/ping" and not self._serving()):
                return self._readiness(request)
            if request.path == "/metrics":
                return await self._metrics()
            self._check_room()
            allowed = self._allowed(request)
            if request.path == "/v1/models" and request.method == "GET":
                return await self._models(allowed)
            body = await request.read()
            model, continues = routing.read_body(body, request.content_type)
            model = model or request.query.get("model")
            chosen = self._choose(request, allowed, model)
            if request.path in _FOR_EVERY_REPLICA and request.method == "POST":
                return await self._ask_all(request, body, chosen[0])
            stored = continues or request.path.startswith("/v1/responses/")
            is_work = request.method == "POST" or "Upgrade" in request.headers
            if len(chosen) != 1 or not is_work or request.path == "/ping":
                return await self._ask_any(request, body, chosen, stored)
            return await self._ask_in_turn(request, body, chosen[0], model, stored)
        except _Refusal as refusal:
            return refusal.response
        finally:
            self.requests -= 1

    def _check_room(self) -> None:
        """Out of descriptors, the agent could no longer check or start its replicas."""
        clients = len(self._runner.server.connections) if self._runner and self._runner.server else 0
        needed = clients + (conditions.FILES_FOR_A_REQUEST - 1) * self.requests + conditions.FILES_KEPT_BACK
        if needed > (most := limits.open_files()):
            message = f"The gateway is at its limit of {most} open files. Try again, or raise its `ulimit -Hn`."
            (refusal := _Refusal(503, "ServiceUnavailableError", message)).response.force_close()
            raise refusal

    def _serving(self) -> list[Place]:
        return [replica for deployment in self._deployments() for replica in deployment.serving]

    def _readiness(self, request: web.Request) -> web.Response:
        """/health: the gateway is alive. /ready: every deployment that should answer has a replica, or wakes one."""
        model = request.query.get("model")
        asked = [d for d in self._deployments() if (model in d.models if model else d.should_answer)]
        is_ready = bool(asked) and all(deployment.is_ready for deployment in asked) and not self.is_draining
        return web.Response(status=200 if is_ready or request.path == "/health" else 503)

    def _allowed(self, request: web.Request) -> Sequence[Service]:
        deployments = self._deployments()
        if request.method == "OPTIONS" or request.path in _WITHOUT_KEY:
            return deployments
        authorization = request.headers.get("Authorization", "")
        allowed = [deployment for deployment in deployments if routing.opens(deployment.api_keys, authorization)]
        if deployments and not allowed:
            raise _unauthorized()
        return allowed

    def _choose(self, request: web.Request, allowed: Sequence[Service], model: str | None) -> Sequence[Service]:
        served = ", ".join(sorted(name for deployment in allowed for name in deployment.models))
        if model is None:
            stored = request.path.startswith("/v1/responses/")
            if len(allowed) > 1 and request.method == "POST" and not stored and request.path not in _WITHOUT_KEY:
                raise _Refusal(400, "BadRequestError", f"Say which model is meant, in `model`: one of {served}.")
            return allowed
        if chosen := [deployment for deployment in allowed if model in deployment.models]:
            return chosen[:1]
        if any(model in deployment.models for deployment in self._deployments()):
            raise _unauthorized()
        raise _Refusal(404, "NotFoundError", f"The model `{model}` does not exist. Served here: {served}.")

    async def _ask_in_turn(
        self, request: web.Request, body: bytes, deployment: Service, model: str | None, stored: bool
    ) -> web.StreamResponse:
        tried: list[object] = []

        def suits(replica: Place) -> bool:
            return replica.session not in tried and (model is None or model in replica.models)

        try:
            is_ours = request.method == "POST" and deployment.migrates
            if is_ours and (generation := routing.read_generation(request.path, body)):
                stream = Stream(relay.Question.of(request, body), model, generation, deployment)
                if (response := await _pass_on(request, stream)) is None:
                    raise _no_replica([deployment])
                return response
            while replica := await deployment.take(suits):
                tried.append(replica.session)
                try:
                    looks_on = stored and any(map(suits, deployment.serving))
                    if (response := await _ask(replica, request, body, looks_on)) is not None:
                        return response
                finally:
                    deployment.give_back(replica)
        except line.Full:
            message = f"{deployment.max_queue} requests for {deployment.name} are already waiting. Try again later."
            raise _Refusal(429, "RateLimitError", message) from None
        raise _no_replica([deployment])

    async def _ask_any(
        self, request: web.Request, body: bytes, deployments: Sequence[Service], stored: bool
    ) -> web.StreamResponse:
        """For what neither waits nor wakes a replica."""
        lines = {replica: deployment.line for deployment in deployments for replica in deployment.serving}
        replicas = routing.by_load(list(lines), 0)
        for replica in (replica for replica in replicas if replica.state == "serving"):
            with lines[replica].bypass(replica):
                if (response := await _ask(replica, request, body, stored and replica is not replicas[-1])) is not None:
                    return response
        raise _no_replica(deployments)

    async def _ask_all(self, request: web.Request, body: bytes, deployment: Service) -> web.StreamResponse:
        async def ask(replica: Place) -> web.Response | None:
            with contextlib.suppress(relay.NoAnswer, aiohttp.ClientError), deployment.line.bypass(replica):
                answer = await relay.send(replica.session, relay.Question.of(request, body))
                response = web.Response(
                    status=answer.status, body=await answer.read(), content_type=answer.content_type
                )
                await replica.refresh_models()
                return response
            return None

        async def ask_and_record() -> web.Response:
            asked = deployment.serving
            responses = [r for r in await asyncio.gather(*map(ask, asked)) if r is not None]
            if not responses:
                return _no_replica([deployment]).response
            worst = max(responses, key=lambda response: response.status)
            if worst.status == 200 and request.path in _ADAPTER_ROUTES:
                deployment.note_adapter(request.path, body, asked)
            return worst

        # Replicas must not be left disagreeing because the client went away.
        return await asyncio.shield(ask_and_record())

    async def _models(self, deployments: Sequence[Service]) -> web.Response:
        models = []
        for deployment in deployments:
            listed = [
                {"id": name, "object": "model", "created": 0, "owned_by": "vllm"} for name in sorted(deployment.models)
            ]
            for replica in deployment.serving[:1]:
                if answer := await _get(replica, "/v1/models", routing.bearer(deployment.api_keys)):
                    listed = json.loads(answer)["data"]
            models += listed
        return web.json_response({"object": "list", "data": models})

    async def _metrics(self) -> web.Response:
        async def page(replica: Place) -> tuple[str, str]:
            return replica.id, replica.relabel(await _get(replica, "/metrics", {}))

        theirs = routing.merge_metrics(await asyncio.gather(*map(page, self._serving())))
        return web.Response(text=theirs + await asyncio.to_thread(exposition.page, settings.home()))


async def _pass_on(request: web.Request, stream: Stream) -> web.StreamResponse | None:
    """None if nobody answered."""
    response: web.StreamResponse | None = None
    try:
        async with contextlib.aclosing(stream.frames()) as frames:
            async for frame in frames:
                if isinstance(frame, Head):
                    response = relay.response_for(frame.status, CIMultiDict(frame.headers), stream.speaker.id)
                    await response.prepare(request)
                elif response is not None:
                    await (response.write(frame.data) if isinstance(frame, Body) else response.write_eof())
        if response is not None and not stream.has_ended:
            metrics.FAILURES.add(1, "stream")
            await relay.cut(request, response)
        return response
    except ConnectionError:
        return web.Response() if response is None else response


async def _ask(replica: Place, request: web.Request, body: bytes, looks_on: bool) -> web.StreamResponse | None:
    """None if another replica is to be asked. A stored response lives in one, so who `looks_on` does after a 404."""
    with contextlib.suppress(relay.NoAnswer):
        if request.headers.get("Upgrade", "").lower() == "websocket":
            return await relay.join_websockets(replica.session, request)
        answer = await relay.send(replica.session, relay.Question.of(request, body))
        if not (looks_on and answer.status == 404):
            return await relay.pass_back(request, answer, replica.id)
        answer.release()
    return None


async def _get(replica: Place, route: str, headers: dict[str, str]) -> str:
    """Empty if the replica does not answer."""
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        if replica.session and not replica.session.closed:
            async with replica.session.get(route, headers=headers, timeout=aiohttp.ClientTimeout(10)) as answer:
                return await answer.text() if answer.ok else ""
    return ""


def _unauthorized() -> _Refusal:
    return _Refusal(401, "AuthenticationError", "The API key is missing or wrong.")


def _no_replica(deployments: Sequence[Service]) -> _Refusal:
    names = ", ".join(deployment.name for deployment in deployments) or "any model"
    return _Refusal(503, "ServiceUnavailableError", f"No replica of {names} is serving now.")
