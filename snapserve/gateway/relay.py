"""Proxying one request to one replica, and streaming its response back."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from snapserve.engine.messages import ADAPTERS_HEADER, BLAME_HEADER, ISOLATION_HEADER
from snapserve.migration import events
from snapserve.migration.messages import SECRET_HEADER
from snapserve.migration.stream_messages import FEED_HEADER, PREVIOUS_RESPONSE_HEADER, RESPONSE_ID_HEADER, STREAM_HEADER
from snapserve.units import MIB

REPLICA_HEADER = "X-Snapserve-Replica"
_HOP_BY_HOP = frozenset(
    ["connection", "keep-alive", "proxy-authorization", "te", "trailer", "transfer-encoding", "upgrade", "expect"]
)
_INTERNAL_HEADERS = {SECRET_HEADER, STREAM_HEADER, ISOLATION_HEADER, ADAPTERS_HEADER}
_INTERNAL_HEADERS |= {FEED_HEADER, RESPONSE_ID_HEADER, PREVIOUS_RESPONSE_HEADER}
# The body is passed on as the gateway has decoded it.
_NOT_FORWARDED = _HOP_BY_HOP | {"content-length", "content-encoding"} | _INTERNAL_HEADERS
_HANDSHAKE_HEADERS = frozenset(f"sec-websocket-{name}" for name in ("key", "version", "extensions"))
_MAX_MESSAGE_BYTES = 16 * MIB  # As vLLM's server.
_BUFFERED_HEADERS = frozenset(["content-type", "content-encoding", ADAPTERS_HEADER])
REPLICA_DIED = b'{"error": {"message": "The replica died.", "type": "ReplicaError", "code": 502}}'


def cut_error(stop_reason: str | None) -> bytes:
    """What a client is told whose response ends early."""
    if stop_reason is None:
        return REPLICA_DIED
    return json.dumps({"error": {"message": stop_reason, "type": "ServiceUnavailableError", "code": 503}}).encode()


class NoResponse(Exception):
    """The replica gave no response. Nothing has reached the client, so another replica can be tried."""

    def __init__(self, is_loss: bool = False, blame: str | None = None) -> None:
        self.is_loss = is_loss
        """Whether the replica vanished after it had taken the request."""
        self.blame = blame
        """The request's part in a crash of the engine's core, if the replica reported one."""


class ResponseInterrupted(Exception):
    """The replica broke off in the middle of a response, and the client has been told."""

    def __init__(self, response: web.StreamResponse) -> None:
        self.response = response


@dataclass(frozen=True)
class ProxyRequest:
    """A client's request, in a form that can be sent to any replica."""

    method: str
    target: URL
    headers: Mapping[str, str]
    body: bytes
    internal_headers: Mapping[str, str] = field(default_factory=dict)
    body_prefix: bytes = b""
    """For the engine's middleware, which takes it off."""

    @classmethod
    def of(cls, request: web.BaseRequest, headers: Mapping[str, str], body: bytes) -> "ProxyRequest":
        # Built from parts, so that a path such as //host/ cannot name another server.
        target = request.rel_url.with_path("/" + request.rel_url.raw_path.lstrip("/"), encoded=True, keep_query=True)
        return cls(request.method, target, headers, body)


def _end_to_end(headers: Mapping[str, str], dropped: frozenset[str]) -> CIMultiDict[str]:
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in dropped)


async def send(
    session: aiohttp.ClientSession | None, request: ProxyRequest, extra_headers: Mapping[str, str] = {}
) -> aiohttp.ClientResponse:
    """Send a request to a replica, and return once the response's headers have come. Raises NoAnswer."""
    if session is None or session.closed:
        raise NoResponse
    headers = _end_to_end(request.headers, _NOT_FORWARDED)
    headers.update({**request.internal_headers, **extra_headers})
    try:
        replica_response = await session.request(
            request.method,
            request.target,
            headers=headers,
            data=request.body_prefix + request.body or None,
            allow_redirects=False,
            skip_auto_headers=["Content-Type"],
        )
    except aiohttp.ClientError as error:
        raise NoResponse(is_loss=not isinstance(error, aiohttp.ClientConnectorError)) from error
    if blame := replica_response.headers.get(BLAME_HEADER):
        replica_response.release()
        raise NoResponse(blame=blame)
    return replica_response


async def stream_response(
    request: web.BaseRequest,
    replica_response: aiohttp.ClientResponse,
    route: str,
    replica: str | None,
    error_if_cut: Callable[[], bytes],
) -> web.StreamResponse:
    """Stream a replica's response to the client.

    This is cancelled when the client disconnects. That closes the replica's connection, and vLLM aborts the request.
    """
    response = response_for(replica_response.status, replica_response.headers, replica)
    sent = 0
    try:
        await response.prepare(request)
        async for data in replica_response.content.iter_any():
            sent += data.count(b"\ndata: ")
            await response.write(data)
        await response.write_eof()
    except (aiohttp.ClientError, OSError):
        await abort_response(request, response, events.error_event(route, error_if_cut(), sent))
        if replica_response.content.exception():
            raise ResponseInterrupted(response) from None
    finally:
        replica_response.release()
    return response


async def buffered_response(replica_response: aiohttp.ClientResponse) -> web.Response:
    """Read a replica's whole response, for the gateway to send as its own."""
    headers = {name: value for name, value in replica_response.headers.items() if name.lower() in _BUFFERED_HEADERS}
    return web.Response(status=replica_response.status, body=await replica_response.read(), headers=headers)


def response_for(status: int, headers: Mapping[str, str], replica: str | None) -> web.StreamResponse:
    response = web.StreamResponse(status=status, headers=_end_to_end(headers, _HOP_BY_HOP))
    if replica:
        response.headers[REPLICA_HEADER] = replica
    return response


async def abort_response(request: web.BaseRequest, response: web.StreamResponse, error_event: bytes) -> None:
    """Close the client's connection, so that the response cannot look complete. A stream gets an error event first."""
    if response.content_type == "text/event-stream":
        with contextlib.suppress(OSError):
            await response.write(error_event)
    if request.transport:
        request.transport.close()


async def proxy_websocket(
    session: aiohttp.ClientSession | None, request: web.BaseRequest, proxied: ProxyRequest
) -> web.StreamResponse:
    if session is None or session.closed:
        raise NoResponse
    headers = _end_to_end(proxied.headers, _NOT_FORWARDED | _HANDSHAKE_HEADERS)
    protocols = headers.pop("Sec-WebSocket-Protocol", "").replace(",", " ").split()
    try:
        inner = await session.ws_connect(proxied.target, headers=headers, protocols=protocols, max_msg_size=0)
    except aiohttp.WSServerHandshakeError as error:
        return web.Response(status=error.status)
    except aiohttp.ClientError as error:
        raise NoResponse from error
    outer = web.WebSocketResponse(protocols=[inner.protocol] if inner.protocol else [], max_msg_size=_MAX_MESSAGE_BYTES)
    async with inner:
        await outer.prepare(request)
        await asyncio.gather(_pump(outer, inner), _pump(inner, outer))
    return outer


_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def _pump(source: _Socket, sink: _Socket) -> None:
    with contextlib.suppress(ConnectionError):
        async for message in source:
            if message.type == aiohttp.WSMsgType.TEXT:
                await sink.send_str(message.data)
            elif message.type == aiohttp.WSMsgType.BINARY:
                await sink.send_bytes(message.data)
    await sink.close()
