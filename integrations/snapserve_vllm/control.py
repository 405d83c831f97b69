"""The routes by which the node agent and the gateways control an engine. vLLM's development routes stay off."""

import asyncio
import functools
import hmac
import json
import os
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import msgspec

from snapserve.engine import messages
from snapserve.errors import SnapserveError
from snapserve.migration.messages import MIGRATION_ROUTE, SECRET_HEADER, EngineCommand, decode, encode
from snapserve.migration.stream_messages import (
    FEED_HEADER,
    FEED_ROUTE,
    PREVIOUS_RESPONSE_HEADER,
    STREAM_HEADER,
    StoredResponse,
)
from snapserve_vllm import counters, upstream
from snapserve_vllm.adapters import StoredAdapters
from snapserve_vllm.changed_weights import ChangedWeights
from snapserve_vllm.isolation import Admission, Isolation

if TYPE_CHECKING:
    from snapserve_vllm.streams import Streams

Scope = dict[str, Any]
_DEATH_POLL_SECONDS = 0.05
_CLOSED = {"message": "snapserve closes this route, because it would stop a replica.", "type": "NotFoundError"}


class ControlMiddleware:
    """ASGI middleware. To anyone without the engine's secret, its routes do not exist."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._server: _Server | None = None

    async def __call__(self, scope: Scope, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        # vLLM fills the application's state only after it has added the middleware.
        self._server = self._server or _Server(self._app, scope["app"])
        await self._server.serve(scope, receive, send)


class _Server:
    """Dispatches an API server's HTTP requests: commands to the engine, and all else to vLLM's own routes."""

    def __init__(self, inner: Any, application: Any) -> None:
        self._inner = inner
        self._application = application
        self._engine = upstream.Frontend(application)
        self._isolation = Isolation(self._engine.is_dead)
        self._weights = ChangedWeights(self._engine)
        self._adapters = StoredAdapters(application)
        self._streams: Streams | None = None

    async def serve(self, scope: Scope, receive: Any, send: Any) -> None:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        path = scope["path"]
        if self._streams and path.endswith(upstream.ABORT_ROUTE):
            self._streams.expect_aborts()
        if path.endswith(upstream.STOPPING_ROUTES):
            await _respond(send, 404, json.dumps({"error": _CLOSED | {"param": None, "code": 404}}).encode())
        elif path in (messages.CONTROL_ROUTE, messages.SPEECH_ROUTE, MIGRATION_ROUTE) and _has_secret(headers):
            await self._serve_command(scope, receive, send)
        elif path == FEED_ROUTE and FEED_HEADER in headers:
            await self._get_streams().serve_feed(headers[FEED_HEADER], receive, send)
        elif scope["method"] in ("POST", "DELETE"):
            await self._serve_client(scope, receive, send, headers)
        else:
            await self._inner(scope, receive, send)

    async def _serve_client(self, scope: Scope, receive: Any, send: Any, headers: dict[str, str]) -> None:
        seconds = headers.get(messages.ISOLATION_HEADER)
        if PREVIOUS_RESPONSE_HEADER in headers:
            receive = await self._take_previous_response(int(headers[PREVIOUS_RESPONSE_HEADER]), receive)
        if messages.ADAPTERS_HEADER in headers:
            route = self._dry_run_adapters
        elif upstream.updates_weights(scope["path"]):
            route = self._update_weights
        else:
            route = self._inner
        async with self._isolation.admit(None if seconds is None else float(seconds)) as admission:
            if STREAM_HEADER in headers:
                await self._get_streams().serve(headers, admission, route, scope, receive, send)
            else:
                await _BlameReporter(admission, send).run(functools.partial(route, scope, receive))

    async def _take_previous_response(self, size: int, receive: Any) -> Any:
        """Store the response that the body begins with. Returns a `receive` that gives the rest of the body."""
        body = await _read_body(receive)
        if body is None:
            return receive
        if responses := self._get_streams().responses:
            responses.add(decode(body[:size], StoredResponse))
        rest = [{"type": "http.request", "body": body[size:]}]

        async def receive_rest() -> Any:
            return rest.pop() if rest else await receive()

        return receive_rest

    async def _dry_run_adapters(self, scope: Scope, receive: Any, send: Any) -> None:
        route = self._resolve if scope["path"] == messages.RESOLVE_ROUTE else self._inner
        await self._while_alive(self._adapters.dry_run(route, scope, receive, send))

    async def _update_weights(self, scope: Scope, receive: Any, send: Any) -> None:
        self._weights.note_update()
        try:
            await self._while_alive(self._inner(scope, receive, send))
        finally:
            self._weights.note_update()

    def _get_streams(self) -> "Streams":
        # Only here, so that an engine that does not migrate depends on none of the names that this needs in vLLM.
        from snapserve_vllm.streams import Streams

        self._streams = self._streams or Streams(self._application, self._weights)
        return self._streams

    async def _while_alive(self, work: Awaitable[Any]) -> Any:
        """Await `work`, and raise if the engine's core dies first. vLLM would wait for its reply for ever."""
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=_DEATH_POLL_SECONDS))[0]:
                if self._engine.is_dead():
                    raise SnapserveError("its core has died")
            return task.result()
        finally:
            task.cancel()

    async def _serve_command(self, scope: Scope, receive: Any, send: Any) -> None:
        body = await _read_body(receive)
        if body is None:
            return
        status = 200
        reply = b""
        try:
            if scope["path"] == MIGRATION_ROUTE:
                command: EngineCommand = decode(body, EngineCommand)
                reply = encode(await self._while_alive(self._get_streams().handle(command)))
            elif scope["path"] == messages.SPEECH_ROUTE:
                reply = await self._while_alive(self._run_speech_canary(json.loads(body)["input"]))
            else:
                await self._while_alive(self._handle_control(msgspec.json.decode(body, type=messages.Control)))
        except Exception as error:
            status = 500
            reply = (str(error) or repr(error)).encode(errors="replace")
        await _respond(send, status, reply)

    async def _run_speech_canary(self, prompts: list[list[int]]) -> bytes:
        from snapserve_vllm.upstream_speech import first_logprobs

        return msgspec.json.encode(await asyncio.gather(*(first_logprobs(self._application, each) for each in prompts)))

    async def _handle_control(self, command: messages.Control) -> None:
        engine = self._engine
        match command:
            case messages.Ping():
                await engine.ping()
            case messages.Sleep():
                await self._weights.wait_for_hashing()
                await engine.sleep()
            case messages.Wake():
                await engine.wake()
            case messages.Attach():
                for error in await engine.call_workers("snapserve_attach", command.images):
                    if error:
                        raise SnapserveError(error)
                self._weights.invalidate()
                engine.rename(command.served_names)
                if command.changes_deployment:
                    engine.drop_stored_responses()
                    counters.reset()
            case messages.SetAdapters():
                await self._adapters.set(command.adapters)

    async def _resolve(self, scope: Scope, receive: Any, send: Any) -> None:
        asked = json.loads(await _read_body(receive) or b"{}")
        await _respond(send, 200 if await self._adapters.resolve(asked["name"], asked["models"]) else 404, b"")


class _BlameReporter:
    """Serves a request that is not journalled. If the core dies, the gateway gets the blame, not vLLM's error."""

    def __init__(self, admission: Admission, send: Any) -> None:
        self._admission = admission
        self._send = send
        self._has_begun = False
        self._is_event_stream = False

    async def run(self, serve: Callable[[Any], Awaitable[None]]) -> None:
        try:
            await serve(self._send_while_alive)
        except Exception:
            if self._has_begun or not self._admission.blame:
                raise
        if not self._has_begun and (blame := self._admission.blame):
            await _respond(self._send, 503, b"", (messages.BLAME_HEADER.encode(), blame.encode()))

    async def _send_while_alive(self, event: dict[str, Any]) -> None:
        if self._admission.blame and not self._has_begun:
            return
        if self._admission.blame and self._is_event_stream:
            raise SnapserveError("its core has died")  # The connection breaks, so the answer cannot look whole.
        if event["type"] == "http.response.start":
            self._has_begun = True
            self._is_event_stream = dict(event["headers"]).get(b"content-type", b"").startswith(b"text/event-stream")
        self._admission.note_step()
        await self._send(event)


def _has_secret(headers: dict[str, str]) -> bool:
    # Read each time, because a restored engine is given a new one.
    secret = os.environ[messages.SECRET_VARIABLE].encode()
    return hmac.compare_digest(headers.get(SECRET_HEADER, "").encode(), secret)


async def _read_body(receive: Any) -> bytes | None:
    """Read a request's body. None if the caller has gone."""
    body = b""
    more = True
    while more:
        event = await receive()
        if event["type"] != "http.request":
            return None
        body += event.get("body", b"")
        more = event.get("more_body", False)
    return body


async def _respond(send: Any, status: int, body: bytes, *headers: tuple[bytes, bytes]) -> None:
    await send({"type": "http.response.start", "status": status, "headers": list(headers)})
    await send({"type": "http.response.body", "body": body})
