"""Opening a connection between hosts.

1. The server sends `Hello`, with the protocol's version.
2. Both ends start TLS. No authority vouches for the server's certificate.
3. The client proves that it holds the token. Only then does the server prove the same.

A proof is an HMAC of this very TLS session, keyed by the token. A man in the middle has another session with each
end, and so cannot pass a proof on. From then on, TLS alone protects the messages.
"""

import asyncio
import contextlib
import hmac
import os
import secrets
import socket
import ssl
from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar

import msgspec

from snapserve.errors import InputError, SnapserveError
from snapserve.rpc import addresses, framing, peer_connection, tls
from snapserve.rpc.messages import Failure, Tagged
from snapserve.rpc.peer_connection import LONGEST_MESSAGE, SILENCE_SECONDS, PeerConnection, PeerError
from snapserve.rpc.trust import TOKEN_ADVICE, Plaintext, Trust

VERSION = 4
"""Of everything that hosts send each other."""
LONGEST_UNAUTHENTICATED = 1 << 10
# Every release must be able to read the version, and the first ones expect 16 bytes between a header and its body.
_HELLO_PADDING = bytes(16)
_HELLO_HEADER_SIZE = framing.HEADER.size + len(_HELLO_PADDING)
_CLIENT = b"client"
_SERVER = b"server"

_Bytes32 = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
_Result = TypeVar("_Result")


class Hello(Tagged):
    """The one message before TLS. Its fields never change, so that every release can read the version."""

    version: int
    nonce: _Bytes32
    tls: bool = True
    """Never read: TLS always follows."""


class Proof(Tagged):
    mac: _Bytes32
    plaintext: Plaintext


def send_hello(connection: PeerConnection, hello: Hello) -> None:
    body = msgspec.msgpack.encode(hello)
    connection.write(framing.HEADER.pack(len(body)) + _HELLO_PADDING + body)


def receive_hello(connection: PeerConnection) -> Hello:
    header = connection.read(_HELLO_HEADER_SIZE)
    body = connection.read(peer_connection.body_length(header, LONGEST_UNAUTHENTICATED, connection.peer))
    return peer_connection.decode(body, Hello, connection.peer)


class _Proofs:
    """The two proofs of one TLS session."""

    def __init__(self, trust: Trust, hello: Hello, session: ssl.SSLObject, certificate: bytes) -> None:
        # This is the client's Finished message, which depends on the session's keys. The certificate would not do
        # alone: somebody in the middle may have a copy of a key that was given with --tls-cert.
        binding = session.get_channel_binding("tls-unique")
        if not binding:
            raise SnapserveError(f"{ssl.OPENSSL_VERSION} gives no channel binding. Use a Python with OpenSSL.")
        self._trust = trust
        self._transcript = hello.nonce + binding + certificate

    def make(self, role: bytes) -> Proof:
        return Proof(hmac.digest(self._trust.token, role + self._transcript, "sha256"), self._trust.plaintext)

    def is_valid(self, proof: Proof, role: bytes) -> bool:
        return hmac.compare_digest(proof.mac, self.make(role).mac)


class Authenticator:
    """The server's side of the handshake."""

    def __init__(self, trust: Trust) -> None:
        self._trust = trust
        self._context, self._certificate = tls.server_context(trust.certificate)

    def authenticate(self, connection: PeerConnection) -> None:
        """Raises a SnapserveError unless the client holds the token."""
        is_allowed = bool(self._trust.token) or addresses.owner(connection.socket) == os.getuid()
        hello = Hello(VERSION, secrets.token_bytes(32))
        connection.longest_message = LONGEST_UNAUTHENTICATED
        send_hello(connection, hello)
        session = connection.start_tls(self._context, server_side=True)
        proofs = _Proofs(self._trust, hello, session, self._certificate)
        proof = connection.receive(Proof)
        if not (is_allowed and proofs.is_valid(proof, _CLIENT)):
            cause = "The token is wrong." if is_allowed else "This node has no token, so only its own user may connect."
            connection.send(Failure(f"{cause} {TOKEN_ADVICE}", InputError.exit_code))
            raise PeerError(f"{connection.peer} was refused: {cause}")
        connection.send(proofs.make(_SERVER))
        connection.plaintext = min(self._trust.plaintext, proof.plaintext)
        connection.longest_message = LONGEST_MESSAGE


class _Client:
    """The client's side of the handshake, without its I/O."""

    def __init__(self, address: str, trust: Trust, hello: Hello) -> None:
        if hello.version != VERSION:
            raise SnapserveError(
                f"{address} speaks protocol {hello.version}, and this release {VERSION}. "
                "Install the same snapserve on both hosts, and restart their nodes."
            )
        self._address = address
        self._trust = trust
        self._hello = hello

    def prove(self, session: ssl.SSLObject) -> Proof:
        certificate = session.getpeercert(binary_form=True) or b""
        self._proofs = _Proofs(self._trust, self._hello, session, certificate)
        return self._proofs.make(_CLIENT)

    def check(self, proof: Proof) -> None:
        if not self._proofs.is_valid(proof, _SERVER):
            raise InputError(f"{self._address} does not hold the token. {TOKEN_ADVICE}")


def _check_same_user(address: str, connected: socket.socket) -> None:
    """This stands in for the token. It blocks for some milliseconds, while the kernel lists all TCP sockets."""
    if addresses.owner(connected) != os.getuid():
        raise InputError(f"The node at {address} belongs to another user, and there is no token. {TOKEN_ADVICE}")


def connect(address: str, trust: Trust, request: msgspec.Struct | None = None) -> PeerConnection:
    """Open a connection to the node at `address`. Send `request` on it, if one is given."""
    with contextlib.ExitStack() as undo:
        try:
            family, endpoint = addresses.resolve(address)
            if not trust.token and not addresses.is_loopback(endpoint[0]):
                raise InputError(f"{address} is another host, and there is no token. {TOKEN_ADVICE}")
            tcp = undo.enter_context(socket.socket(family))
            tcp.settimeout(SILENCE_SECONDS)
            tcp.connect(endpoint)
            connection = PeerConnection(tcp, address)
        except OSError as error:
            raise PeerError(
                f"{address} cannot be reached: {error.strerror or error}. Is `snapserve node` running there?"
            ) from None
        connection.longest_message = LONGEST_UNAUTHENTICATED
        hello = receive_hello(connection)
        if not trust.token:
            _check_same_user(address, tcp)
        client = _Client(address, trust, hello)
        session = connection.start_tls(tls.client_context(), server_side=False)
        connection.send(client.prove(session))
        proof = connection.receive(Proof)
        client.check(proof)
        connection.plaintext = min(trust.plaintext, proof.plaintext)
        connection.longest_message = LONGEST_MESSAGE
        if request is not None:
            connection.send(request)
        undo.pop_all()
    return connection


async def connect_async(host: str, port: int, trust: Trust, request: Tagged) -> asyncio.Transport:
    """As `connect`, for an event loop and a numeric address. The caller sets its own protocol on the transport."""
    address = addresses.join(host, port)
    loop = asyncio.get_running_loop()
    with contextlib.ExitStack() as undo, peer_connection.as_peer_errors(address):
        tcp = undo.enter_context(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))
        tcp.setblocking(False)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await _in_time(loop.sock_connect(tcp, (host, port)))
        body = await _in_time(_read_body(lambda size: loop.sock_recv(tcp, size), _HELLO_HEADER_SIZE, address))
        if not trust.token:
            await asyncio.to_thread(_check_same_user, address, tcp)
        client = _Client(address, trust, peer_connection.decode(body, Hello, address))

        undo.pop_all()  # The transport closes the socket from here on.
        reader = asyncio.StreamReader()
        transport, _ = await loop.create_connection(
            lambda: asyncio.StreamReaderProtocol(reader),
            sock=tcp,
            ssl=tls.client_context(),
            server_hostname="",
            ssl_handshake_timeout=SILENCE_SECONDS,
            ssl_shutdown_timeout=SILENCE_SECONDS,
        )
        undo.callback(transport.abort)
        transport.write(peer_connection.encode(client.prove(transport.get_extra_info("ssl_object"))))
        body = await _in_time(_read_body(reader.read, framing.HEADER.size, address))
        client.check(peer_connection.decode(body, Proof, address))
        if transport.is_closing() or reader.at_eof():
            raise PeerError(f"{address} closed the connection.")
        transport.write(peer_connection.encode(request))
        undo.pop_all()
    return transport


async def _in_time(step: Awaitable[_Result]) -> _Result:
    async with asyncio.timeout(SILENCE_SECONDS):
        return await step


async def _read_body(read: Callable[[int], Awaitable[bytes]], header_size: int, peer: str) -> bytes:
    async def read_exactly(size: int) -> bytes:
        data = b""
        while len(data) < size:
            piece = await read(size - len(data))
            if not piece:
                raise PeerError(f"{peer} closed the connection.")
            data += piece
        return data

    header = await read_exactly(header_size)
    return await read_exactly(peer_connection.body_length(header, LONGEST_UNAUTHENTICATED, peer))
