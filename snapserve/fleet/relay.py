"""Passing one request to one replica, and its answer back as it comes."""

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from snapserve.fleet.messages import SECRET_HEADER
from snapserve.migration.messages import STREAM_HEADER

REPLICA_HEADER = "X-Snapserve-Replica"
_OF_ONE_HOP = frozenset(
    ["connection", "keep-alive", "proxy-authorization", "te", "trailer", "transfer-encoding", "upgrade", "expect"]
)
# The body is passed on as the server has decoded it, and only the agent may send the last two.
_OF_THE_REQUEST = _OF_ONE_HOP | {"content-length", "content-encoding", SECRET_HEADER, STREAM_HEADER}
STREAM_CUT = b'\n\ndata: {"error": {"message": "The replica died.", "type": "ReplicaError", "code": 502}}\n\n'


class NoAnswer(Exception):
    """Nothing has reached the client, so another replica can be asked."""


@dataclass(frozen=True)
class Question:
    """A client's request, as it can be put to any replica."""

    method: str
    target: URL
    headers: Mapping[str, str]
    body: bytes

    @classmethod
    def of(cls, request: web.BaseRequest, body: bytes) -> "Question":
        # Built from parts, so that a path such as //host/ cannot name another server.
        target = request.rel_url.with_path("/" + request.rel_url.raw_path.lstrip("/"), encoded=True, keep_query=True)
        return cls(request.method, target, request.headers, body)


def _end_to_end(headers: Mapping[str, str], dropped: frozenset[str]) -> CIMultiDict[str]:
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in dropped)


async def send(
    session: aiohttp.ClientSession | None, question: Question, ours: Mapping[str, str] = {}
) -> aiohttp.ClientResponse:
    if session is None or session.closed:
        raise NoAnswer
    headers = _end_to_end(question.headers, _OF_THE_REQUEST)
    headers.update(ours)
    try:
        return await session.request(
            question.method,
            question.target,
            headers=headers,
            data=question.body or None,
            allow_redirects=False,
            skip_auto_headers=["Content-Type"],
        )
    except aiohttp.ClientError as error:
        raise NoAnswer from error


async def pass_back(request: web.BaseRequest, answer: aiohttp.ClientResponse, replica: str) -> web.StreamResponse:
    """When the client goes, this is cancelled. That closes the replica's connection, and vLLM aborts the request."""
    response = response_for(answer.status, answer.headers, replica)
    try:
        await response.prepare(request)
        async for data in answer.content.iter_any():
            await response.write(data)
        await response.write_eof()
    except (aiohttp.ClientError, ConnectionError):
        await cut(request, response)
    finally:
        answer.release()
    return response


def response_for(status: int, headers: Mapping[str, str], replica: str) -> web.StreamResponse:
    response = web.StreamResponse(status=status, headers=_end_to_end(headers, _OF_ONE_HOP))
    response.headers[REPLICA_HEADER] = replica
    return response


async def cut(request: web.BaseRequest, response: web.StreamResponse) -> None:
    """Whichever side broke off, a cut answer must never look complete."""
    if response.content_type == "text/event-stream":
        with contextlib.suppress(ConnectionError):
            await response.write(STREAM_CUT)
    if request.transport:
        request.transport.close()


async def join_websockets(session: aiohttp.ClientSession | None, request: web.BaseRequest) -> web.StreamResponse:
    if session is None or session.closed:
        raise NoAnswer
    headers = {name: value for name, value in request.headers.items() if name.lower() == "authorization"}
    try:
        inner = await session.ws_connect(request.rel_url, headers=headers, max_msg_size=0)
    except aiohttp.WSServerHandshakeError as error:
        return web.Response(status=error.status)
    except aiohttp.ClientError as error:
        raise NoAnswer from error
    outer = web.WebSocketResponse(max_msg_size=request.client_max_size)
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
