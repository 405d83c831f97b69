"""The node agent's way into an engine's API server. vLLM's development routes stay off."""

import hmac
import os
from typing import Any

import msgspec

from snapserve.errors import SnapserveError
from snapserve.fleet import messages
from snapserve_vllm import upstream


class Control:
    """ASGI middleware. To anyone without the engine's secret, its route does not exist."""

    def __init__(self, app: Any) -> None:
        self._app, self._secret = app, os.environ[messages.SECRET_VARIABLE].encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope.get("path") != messages.CONTROL_ROUTE or not hmac.compare_digest(
            dict(scope["headers"]).get(messages.SECRET_HEADER.encode(), b""), self._secret
        ):
            await self._app(scope, receive, send)
            return
        body, more = b"", True
        while more:
            event = await receive()
            body, more = body + event.get("body", b""), event.get("more_body", False)
        status, text = 200, ""
        try:
            await _obey(upstream.Frontend(scope["app"]), msgspec.json.decode(body, type=messages.Control))
        except Exception as error:
            status, text = 500, str(error) or repr(error)
        await send({"type": "http.response.start", "status": status, "headers": []})
        await send({"type": "http.response.body", "body": text.encode(errors="replace")})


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
