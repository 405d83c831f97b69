"""What a node does for the gateways of other hosts: it lets them use the replicas of this host.

The node agent admits each request and each migration. The bytes then go straight to the engine.
"""

import asyncio
import contextlib
import functools
import http.client
import socket
import threading
import typing
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

from snapserve import metrics, settings
from snapserve.api import agent_client
from snapserve.api.node import Offers
from snapserve.errors import InputError, NotFoundError, SnapserveError
from snapserve.gateway import node_metrics
from snapserve.migration import gpu_direct, kv_lanes, messages, paths, session_messages
from snapserve.migration.kv_buffer import KVBuffer
from snapserve.migration.messages import MIGRATION_ROUTE, SECRET_HEADER, EngineAddress, Layout
from snapserve.migration.offers import FindReplicas
from snapserve.migration.rank_messages import BufferContents
from snapserve.migration.ranks import Ranks
from snapserve.migration.session_messages import BLOCKS, HTTP, Deliver, Forward, JoinSession, Reply, Session
from snapserve.multicast.node import Handler, Node
from snapserve.rpc import channel, client
from snapserve.rpc.http_pool import JoinPool
from snapserve.rpc.http_relay import HttpRelay
from snapserve.rpc.peer_connection import PeerConnection
from snapserve.rpc.trust import Trust
from snapserve.snapshot.store import Store

_IDLE_SECONDS = 10
_ENGINE_SECONDS = 120
_LANE_SECONDS = 1
_ORDERS = typing.get_args(messages.EngineCommand | Deliver | Forward)
_URGENT_ORDERS = typing.get_args(messages.UrgentOrder)


def open_node(store: Store, listen: list[str], trust: Trust, **options: Any) -> Node:
    """Start a node that serves images, and also the gateways of other hosts. `options` are those of `Node`."""
    handlers = _PeerServer(store.root, trust).handlers()
    return Node(store, listen, trust, is_busy=functools.partial(_is_busy, store.root), handlers=handlers, **options)


def _is_busy(home: Path) -> bool:
    """Whether a replica here is running requests."""
    report = agent_client.glance(home, 1)
    return report is not None and any(replica.running for replica in report.replicas)


class _PeerServer:
    """Its methods run on the thread of the connection that they are given."""

    def __init__(self, home: Path, trust: Trust) -> None:
        self._home = home
        self._trust = trust
        self._relay = HttpRelay()
        self._migrations: dict[str, _Migration] = {}
        """Those that other connections may join, by the id of their session."""

    def handlers(self) -> dict[type, Handler]:
        return {
            FindReplicas: self._offer_replicas,
            Session: self._serve_session,
            JoinSession: self._join_session,
            node_metrics.ReadMetrics: self._send_metrics,
            JoinPool: self._relay.join_pool,
        }

    @contextlib.contextmanager
    def _agent(self) -> Iterator[client.Connection]:
        agent = client.connect(self._home)
        if agent is None:
            raise NotFoundError("No deployment is running there.")
        with agent:
            agent.socket.settimeout(_ENGINE_SECONDS)
            yield agent

    def _offer_replicas(self, connection: PeerConnection, request: FindReplicas) -> None:
        with self._agent() as agent:
            connection.send(Reply(messages.encode(agent.ask(request, Offers).offers)))

    def _send_metrics(self, connection: PeerConnection, _: node_metrics.ReadMetrics) -> None:
        connection.send(Reply(node_metrics.own_page(self._home).encode()))

    def _serve_session(self, connection: PeerConnection, session: Session) -> None:
        if session.purpose == HTTP:
            self._relay.serve_pool(connection, functools.partial(self._admit_request, session))
            return
        connection.longest_message = session_messages.LONGEST_ORDER
        # The agent keeps what the migration has reserved until this connection to it ends.
        with self._agent() as agent:
            migration = _Migration(agent.ask(session, EngineAddress), self._trust)
            try:
                self._handle_orders(connection, session, migration)
            finally:
                self._migrations.pop(session.id, None)
                migration.close()

    @contextlib.asynccontextmanager
    async def _admit_request(self, session: Session) -> AsyncIterator[socket.socket]:
        """Yield a socket to the engine for one request. The agent counts that request as running meanwhile."""
        with (
            client.connected(self._home, channel.AGENT, EngineAddress) as agent,
            socket.socket(socket.AF_UNIX) as engine,
        ):
            engine.setblocking(False)
            async with asyncio.timeout(_ENGINE_SECONDS):
                address = await client.exchange(agent, session, EngineAddress)
                await asyncio.get_running_loop().sock_connect(engine, address.socket)
            yield engine

    def _handle_orders(self, connection: PeerConnection, session: Session, migration: "_Migration") -> None:
        while True:
            order = connection.receive(_ORDERS, _IDLE_SECONDS)
            if session.purpose != BLOCKS and not isinstance(order, messages.OrderWithoutBlocks):
                raise InputError("This session is not for blocks.")
            if isinstance(order, messages.Describe):
                answer = messages.encode(migration.describe())
                self._migrations[session.id] = migration
            elif isinstance(order, Deliver):
                migration.deliver(order)
                answer = messages.encode(migration.paths_taken())
            elif isinstance(order, Forward):
                answer = messages.encode(migration.forward(order))
            else:
                answer = migration.ask_engine(order)
            connection.send(Reply(answer))

    def _join_session(self, connection: PeerConnection, request: JoinSession) -> None:
        """Serve a lane, or urgent orders. Neither writes to a KV cache, so it may safely outlast its session."""
        connection.longest_message = session_messages.LONGEST_ORDER
        received = Counter[tuple[str, ...]]()
        try:
            while migration := self._migrations.get(request.session):
                if not connection.ready(1):
                    continue
                if request.for_orders:
                    connection.send(Reply(migration.ask_engine(connection.receive(_URGENT_ORDERS))))
                else:
                    transport, size = migration.receive_range(connection)
                    received["kv", transport] += size
        finally:
            metrics.RECEIVED_BYTES.add_all(received, self._home)


class _Migration:
    """This host's end of a migration: one engine, which KV blocks enter or leave. Every call blocks."""

    def __init__(self, engine: EngineAddress, trust: Trust) -> None:
        self.buffers: list[KVBuffer] = []
        """One for each rank, which the lanes fill."""
        self.rdma_targets: gpu_direct.RdmaTargets | None = None
        self._engine = engine
        self._trust = trust
        self._ranks: Ranks | None = None
        self._block_sizes: list[int] = []
        self._senders: dict[str, kv_lanes.KVSender] = {}
        """By the id of the session at their destination."""
        self._paths: set[str] = set()
        self._lanes_receiving = 0
        self._lanes_changed = threading.Condition()

    def close(self) -> None:
        for sender in self._senders.values():
            sender.close()

    def describe(self) -> messages.Description:
        self._ranks = Ranks(messages.decode(self.ask_engine(messages.Describe()), Layout))
        description = self._ranks.describe()
        self._block_sizes = description.block_sizes
        self.buffers = [KVBuffer.blank(BufferContents(size, [], True)) for size in self._block_sizes]
        if settings.gpu_direct() and self._trust.trusts_network and not description.unsupported_reason:
            try:
                self.rdma_targets = gpu_direct.RdmaTargets(self._ranks.open_rdma_targets())
            except SnapserveError as error:
                gpu_direct.warn_unused(error)
        return description

    def receive_range(self, connection: PeerConnection) -> tuple[str, int]:
        """Receive one range on a lane. Returns the transport that was used, and the number of bytes."""
        with self._lanes_changed:
            self._lanes_receiving += 1
        try:
            transport, size = kv_lanes.receive_range(connection, self.buffers, rdma_targets=self.rdma_targets)
            self._paths.add(transport)
            return transport, size
        finally:
            with self._lanes_changed:
                self._lanes_receiving -= 1
                self._lanes_changed.notify_all()

    def paths_taken(self) -> list[str]:
        """The paths by which blocks have come so far."""
        # A lane confirms its range before it returns, so the sender's next order may overtake it.
        with self._lanes_changed:
            self._lanes_changed.wait_for(lambda: not self._lanes_receiving, _LANE_SECONDS)
        return sorted(self._paths)

    def deliver(self, order: Deliver) -> None:
        if self._ranks is None or not self._fits(order):
            raise InputError("These blocks are not of the size that the engine has.")
        for rank, contents in enumerate(order.contents):
            contents.in_rdma_target = self.rdma_targets.take_written(rank) if self.rdma_targets else []
            if contents.in_rdma_target:
                self._paths.add(paths.GPU_DIRECT)
        self._ranks.scatter(list(map(KVBuffer.blank, order.contents, self.buffers)), order.blocks)

    def _fits(self, order: Deliver) -> bool:
        if len(order.contents) != len(self._block_sizes):
            return False
        return all(
            contents.on_host and 0 <= contents.size <= block_size * len(order.blocks)
            for contents, block_size in zip(order.contents, self._block_sizes, strict=True)
        )

    def forward(self, order: Forward) -> list[BufferContents]:
        if self._ranks is None or not order.gather.on_host:
            raise InputError("These blocks cannot be sent.")
        if order.session not in self._senders:
            self._senders[order.session] = kv_lanes.KVSender(order.address, self._trust, order.session, order.transport)
        buffers = self._ranks.gather(order.gather)
        self._senders[order.session].send(buffers)
        return [buffer.contents for buffer in buffers]

    def ask_engine(self, order: messages.EngineCommand) -> bytes:
        """Send an order to the engine's API server, and return its encoded answer."""
        with contextlib.closing(http.client.HTTPConnection("replica")) as engine:
            try:
                engine.auto_open = False
                engine.sock = socket.socket(socket.AF_UNIX)
                engine.sock.settimeout(_ENGINE_SECONDS)
                engine.sock.connect(self._engine.socket)
                engine.request("POST", MIGRATION_ROUTE, messages.encode(order), {SECRET_HEADER: self._engine.secret})
                response = engine.getresponse()
                answer = response.read()
            except (OSError, http.client.HTTPException):
                raise SnapserveError("its process does not answer") from None
        if response.status != 200:
            raise SnapserveError(answer.decode(errors="replace"))
        return answer
