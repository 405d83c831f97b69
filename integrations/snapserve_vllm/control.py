"""The node agent's way into an engine's API server. vLLM's development routes stay off."""

import hmac
import os
from typing import TYPE_CHECKING, Any

import msgspec

from snapserve.errors import SnapserveError
from snapserve.fleet import messages
from snapserve.migration.messages import STREAM_HEADER, Order, decode, encode
from snapserve_vllm import upstream

if TYPE_CHECKING:
    from snapserve_vllm.streams import Streams


class Control:
    """ASGI middleware. To anyone without the engine's secret, its routes do not exist."""

    def __init__(self, app: Any) -> None:
        self._app, self._secret = app, os.environ[messages.SECRET_VARIABLE].encode()
        self._streams: Streams | None = None

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        headers, path = dict(scope.get("headers", ())), scope.get("path", "")
        if self._streams and path.endswith(upstream.ABORT_ROUTE):
            self._streams.expect_aborts()
        if path.endswith(upstream.STOPPING_ROUTES):
            await _respond(send, 404, b"")
        elif stream := headers.get(STREAM_HEADER.encode()):
            await self._streams_of(scope).serve(stream.decode(), self._app, scope, receive, send)
        elif path in (messages.CONTROL_ROUTE, messages.MIGRATION_ROUTE) and hmac.compare_digest(
            headers.get(messages.SECRET_HEADER.encode(), b""), self._secret
        ):
            await self._answer(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _streams_of(self, scope: dict[str, Any]) -> "Streams":
        # Only here, so that an engine that does not migrate depends on none of the names that this needs in vLLM.
        from snapserve_vllm.streams import Streams

        self._streams = self._streams or Streams(scope["app"])
        return self._streams

    async def _answer(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        body, more = b"", True
        while more:
            event = await receive()
            if event["type"] != "http.request":
                return
            body, more = body + event.get("body", b""), event.get("more_body", False)
        status, answer = 200, b""
        try:
            if scope["path"] == messages.MIGRATION_ROUTE:
                answer = encode(await self._streams_of(scope).obey(decode(body, Order)))
            else:
                await _obey(upstream.Frontend(scope["app"]), msgspec.json.decode(body, type=messages.Control))
        except Exception as error:
            status, answer = 500, (str(error) or repr(error)).encode(errors="replace")
        await _respond(send, status, answer)


async def _respond(send: Any, status: int, body: bytes) -> None:
    await send({"type": "http.response.start", "status": status, "headers": []})
    await send({"type": "http.response.body", "body": body})


async def _obey(engine: upstream.Frontend, order: messages.Control) -> None:
    match order:
        case messages.Sleep():
            await engine.sleep()
        case messages.Wake():
            await engine.wake()
        case messages.Attach():
            if errors := [error for error in await engine.call_workers("snapserve_attach", order.images) if error]:
                raise SnapserveError(errors[0])
            engine.rename(order.served_names)
