"""An engine on another host, as a migration reaches it: through that host's node."""

import secrets
from typing import Any

import msgspec

from snapserve.errors import SnapserveError
from snapserve.migration import messages, rank_messages, session_messages
from snapserve.migration.engine_client import EngineClient, SerialExecutor
from snapserve.migration.kv_buffer import KVBuffer
from snapserve.migration.kv_lanes import KVSender
from snapserve.migration.messages import Decoded, Description
from snapserve.migration.offers import FindReplicas, ReplicaOffer
from snapserve.migration.peers import Peers
from snapserve.migration.rank_messages import BufferContents
from snapserve.migration.session_messages import JoinSession, Reply, Session
from snapserve.rpc import handshake
from snapserve.rpc.peer_connection import PeerConnection, PeerError
from snapserve.rpc.trust import Trust

_ANSWER_SECONDS = 60
_MAIN, _URGENT = 0, 1


def trust_of(peers: Peers) -> Trust:
    return Trust(peers.token, trusts_network=peers.trusts_network)


def seek(address: str, peers: Peers, request: FindReplicas, seconds: float) -> list[ReplicaOffer]:
    """Ask a peer's node which of its replicas can take requests. It blocks, and gives the node `seconds` to answer."""
    with handshake.connect(address, trust_of(peers), request) as connection:
        return messages.decode(connection.receive(Reply, seconds).data, list[ReplicaOffer])


class RemoteEngineClient:
    """It has a main connection for orders, a second one for urgent orders, and lanes for KV blocks."""

    is_remote = True

    def __init__(self, address: str, peers: Peers, session: Session) -> None:
        self.network_paths: list[str] = []
        self._address = address
        self._trust = trust_of(peers)
        self._transport = peers.transport
        self._session = msgspec.structs.replace(session, id=secrets.token_hex(16))
        self._connections: list[PeerConnection] = []
        self._sender = KVSender(address, self._trust, self._session.id, peers.transport)
        self._main_thread = SerialExecutor()
        self._urgent_thread = SerialExecutor()
        self._is_closed = False

    def close(self) -> None:
        def close_connections() -> None:
            self._sender.close()
            for connection in self._connections:
                connection.close()

        self._is_closed = True
        self._sender.interrupt()
        for connection in list(self._connections):
            connection.interrupt()
        # The connections are closed once both threads are done with them.
        self._urgent_thread.close(lambda: self._main_thread.close(close_connections))

    def _connect(self, request: Session | JoinSession) -> None:
        connection = handshake.connect(self._address, self._trust, request)
        connection.longest_message = session_messages.LONGEST_ORDER
        self._connections.append(connection)
        if self._is_closed:
            raise PeerError("The session has ended.")

    def _exchange(self, order: msgspec.Struct, number: int = _MAIN) -> bytes:
        if not self._connections:
            self._connect(self._session)
        connection = self._connections[number]
        connection.send(order)
        return connection.receive(Reply, _ANSWER_SECONDS).data

    async def ask(self, order: messages.EngineCommand | session_messages.Forward, kind: type[Decoded] | Any) -> Decoded:
        if isinstance(order, messages.UrgentOrder) and len(self._connections) > _URGENT:
            return messages.decode(await self._urgent_thread(self._exchange, order, _URGENT), kind)
        return messages.decode(await self._main_thread(self._exchange, order), kind)

    async def describe(self) -> Description:
        description: Description = await self.ask(messages.Describe(), Description)
        # Only now does the node let other connections join the session.
        await self._main_thread(self._connect, JoinSession(self._session.id, for_orders=True))
        return description

    async def scatter(self, buffers: list[KVBuffer], blocks: list[int]) -> None:
        def send_and_deliver() -> None:
            self._sender.send(buffers)
            self._deliver([buffer.contents for buffer in buffers], blocks)

        await self._main_thread(send_and_deliver)

    def _deliver(self, contents: list[BufferContents], blocks: list[int]) -> None:
        self.network_paths = messages.decode(self._exchange(session_messages.Deliver(contents, blocks)), list[str])

    async def send(self, gather: rank_messages.Gather, destination: EngineClient, blocks: list[int]) -> int:
        if not isinstance(destination, RemoteEngineClient):
            raise SnapserveError("blocks cannot be fetched from another host")
        order = session_messages.Forward(gather, destination._address, destination._session.id, destination._transport)
        contents: list[BufferContents] = await self.ask(order, list[BufferContents])
        await destination._main_thread(destination._deliver, contents, blocks)
        return sum(each.size for each in contents)

    async def release(self, cold: bool) -> None:
        await self.ask(messages.Release(cold), None)
