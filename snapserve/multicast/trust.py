"""Opening a connection: inside TLS, both ends prove that they hold the token, and neither sends it.

The proofs cover the node's certificate, so they fail if anybody in the middle shows another.
"""

import contextlib
import hmac
import os
import secrets
import socket
from dataclasses import dataclass, field
from pathlib import Path

from blake3 import blake3

from snapserve import settings
from snapserve.errors import InputError, SnapserveError
from snapserve.multicast import addresses, frames, tls
from snapserve.multicast.messages import VERSION, Hello, Plain, Proof, Refusal
from snapserve.multicast.wire import SILENCE_SECONDS, PeerError, Wire

_SHORTEST_TOKEN = 16  # Whoever sees a handshake can try guesses offline.
HOW = "Set the same SNAPSERVE_TOKEN, or --token-file, on every host."


@dataclass(frozen=True)
class Trust:
    token: bytes = field(default=b"", repr=False)
    certificate: Path | None = None
    """A PEM file with a key and a certificate. Without one, this host's node makes its own."""
    trusts_network: bool = False

    @property
    def plain(self) -> Plain:
        if self.trusts_network:
            return Plain.BULK
        # Whoever gives a certificate has asked for encryption, which RDMA lacks.
        return Plain.NOTHING if self.certificate else Plain.WEIGHTS_OVER_RDMA

    @classmethod
    def configured(cls, token_file: Path | None = None, certificate: Path | None = None) -> "Trust":
        token = (token_file.read_bytes() if token_file else os.environb.get(b"SNAPSERVE_TOKEN", b"")).strip()
        if (token or token_file) and len(token) < _SHORTEST_TOKEN:
            raise InputError(
                f"The token has {len(token)} bytes, and needs {_SHORTEST_TOKEN}. Make one with `openssl rand -hex 32`."
            )
        if not certificate and (path := os.environ.get("SNAPSERVE_TLS_CERT")):
            certificate = Path(path)
        return cls(token.removeprefix(b"\xef\xbb\xbf"), certificate, settings.trusts_network())


class Door:
    """The node's side."""

    def __init__(self, trust: Trust) -> None:
        self._token, self._plain = trust.token, trust.plain
        self._context, self._certificate = tls.server_context(trust.certificate)

    def admit(self, wire: Wire, connection: socket.socket) -> None:
        nonce, is_own = secrets.token_bytes(32), bool(self._token) or addresses.owner(connection) == os.getuid()
        wire.send(Hello(VERSION, nonce))
        wire.start_tls(self._context, server_side=True)
        proof = wire.receive(Proof)
        keys = _Keys(self._token, nonce + proof.nonce + self._certificate)
        if not (hmac.compare_digest(proof.mac, keys["caller's proof"]) and is_own):
            cause = "The token is wrong." if is_own else "This node has no token, so only its own user may connect."
            wire.send(Refusal(f"{cause} {HOW}", InputError.exit_code))
            raise PeerError(f"{wire.peer} was refused: {cause}")
        wire.send(Proof(nonce, keys["node's proof"], self._plain))
        wire.plain = min(self._plain, proof.plain)
        wire.outgoing, wire.incoming = frames.Direction(keys["from the node"]), frames.Direction(keys["to the node"])


def connect(address: str, trust: Trust) -> Wire:
    with contextlib.ExitStack() as undo:
        try:
            family, place = addresses.resolve(address)
            if not trust.token and not addresses.is_loopback(place[0]):
                raise InputError(f"{address} is another host, and there is no token. {HOW}")
            connection = undo.enter_context(socket.socket(family))
            connection.settimeout(SILENCE_SECONDS)
            connection.connect(place)
            wire = undo.enter_context(Wire(connection, address))
        except OSError as error:
            raise PeerError(
                f"{address} cannot be reached: {error.strerror or error}. Is `snapserve node` running there?"
            ) from None
        hello = wire.receive(Hello)
        if not trust.token and addresses.owner(connection) != os.getuid():
            raise InputError(f"The node at {address} belongs to another user, and there is no token. {HOW}")
        if hello.version != VERSION:
            raise SnapserveError(
                f"{address} speaks protocol {hello.version}, and this release {VERSION}. "
                "Install the same snapserve on both hosts, and restart their nodes."
            )
        certificate = wire.start_tls(tls.client_context(), server_side=False)
        nonce = secrets.token_bytes(32)
        keys = _Keys(trust.token, hello.nonce + nonce + certificate)
        wire.send(Proof(nonce, keys["caller's proof"], trust.plain))
        proof = wire.receive(Proof)
        if not hmac.compare_digest(proof.mac, keys["node's proof"]):
            raise InputError(f"{address} does not hold the token. {HOW}")
        wire.plain = min(trust.plain, proof.plain)
        wire.outgoing, wire.incoming = frames.Direction(keys["to the node"]), frames.Direction(keys["from the node"])
        undo.pop_all()
    return wire


class _Keys:
    """A key for each purpose, good for one connection."""

    def __init__(self, token: bytes, transcript: bytes) -> None:
        self._secret = hmac.digest(token, transcript, "sha256")

    def __getitem__(self, purpose: str) -> bytes:
        return blake3(purpose.encode(), key=self._secret).digest()
