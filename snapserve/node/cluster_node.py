"""What a node actor does. It holds the store's port, starts the node's agent, and passes requests on to it."""

import asyncio
import contextlib
import dataclasses
import math
import socket
import sys
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

from snapserve import tasks
from snapserve.api import agent_client, cluster
from snapserve.api.commands import Answer, Command, ReadLogs
from snapserve.api.node import (
    ClusterSettings,
    GetState,
    JoinCluster,
    NodeState,
    NoRoomAnswer,
    PrepareRevision,
    StartEngine,
    Sync,
)
from snapserve.engine import gpus
from snapserve.errors import InputError
from snapserve.multicast.node import Node
from snapserve.node import cluster_environment, logs, peer_server
from snapserve.node.local_images import LocalImages
from snapserve.notifier import Notifier
from snapserve.rpc import addresses, channel, client
from snapserve.rpc.messages import Done, Failure
from snapserve.rpc.server import AsyncConnection, UnixServer, failure_of, listening
from snapserve.rpc.trust import Trust
from snapserve.snapshot import pins
from snapserve.snapshot.store import Store

AskController = Callable[[bytes], AsyncGenerator[bytes, None]]
"""Puts a request to the controller, and gives its events and its answer."""
_LISTING_SECONDS = 2
_WATCH_SECONDS = 1
_FROM_THE_AGENT: Any = NodeState | NoRoomAnswer | Answer


class ClusterNode:
    def __init__(self, ip: str, ask_controller: AskController) -> None:
        self._ip = ip
        self._ask_controller = ask_controller
        self._store = Store()
        self._store.create()
        self._home = self._store.root
        logs.write_to(self._home, logs.OF_NODE_ACTOR)
        self.heard_at = time.monotonic()
        self._sync = Sync(version=-1)
        """The last one. An agent that starts later gets it too."""
        self._images = LocalImages(self._store)
        self._listed_at = -math.inf
        self._listing = asyncio.Lock()
        self._pinned: list[str] | None = None
        self._port: Node | None = None
        self._serving_commands: asyncio.Task[object] | None = None
        self._agent: asyncio.Task[object] | None = None
        """Holds the connection with which the agent ends."""
        self._starting_agent = asyncio.Lock()
        self._agent_started = Notifier()

    @property
    def settings(self) -> ClusterSettings | None:
        return self._sync.cluster

    async def answer(self, data: bytes) -> bytes:
        self.heard_at = time.monotonic()
        try:
            answer = await self._answer(cluster.decode(data))
        except OSError as error:
            answer = Failure(f"On {socket.gethostname()}: {error}", 1)
        except Exception as error:
            answer = failure_of(error, logs.OF_NODE_ACTOR)
        return cluster.encode(answer)

    async def _answer(self, request: object) -> object:
        match request:
            case cluster.ResolveModel() | cluster.StoreFiles():
                return await self._images.read(request, cluster_environment.on_this_node(request.environment))
            case cluster.AwaitImage():
                await self._images.wait_until_fetched(request.image)
                return Done()
            case cluster.SendImage():
                return await asyncio.to_thread(self._images.send, request, self._trust)
            case cluster.ExpectImage():
                return await asyncio.to_thread(self._images.expect, request)
            case ReadLogs():
                return await asyncio.to_thread(logs.read, self._home, request)
            case cluster.StopNode():
                await self._stop()
                return Done()
            case GetState():
                return await self._get_state(request)
            case Sync():
                return await self._apply(request)
            case PrepareRevision():
                request.spec.environment = cluster_environment.on_this_node(request.spec.environment)
                request.spec.python = sys.executable
                request.spec.gpus = await asyncio.to_thread(gpus.usable_gpus)
                await self._start_agent()
            case StartEngine():
                request.gpus = await asyncio.to_thread(cluster_environment.uuids_of, request.reservation.slots)
        answer = await self._ask_agent(request)
        if isinstance(request, StartEngine):  # It may have built images.
            return await self._get_state(GetState(is_fresh=True), earlier=answer)
        return self._completed(answer) if isinstance(answer, NodeState) else answer

    @property
    def _trust(self) -> Trust:
        assert self.settings is not None
        return dataclasses.replace(Trust.configured(), token=self.settings.token)

    async def _apply(self, request: Sync) -> NodeState:
        if request.version > self._sync.version:
            self._sync = request
        assert self.settings is not None
        self._port = self._port or self._open_port()
        await self._pin_images()
        if self.settings.has_deployments:
            self._serving_commands = self._serving_commands or tasks.in_background(self._serve_commands())
        elif self._serving_commands:
            self._serving_commands.cancel()
            self._serving_commands = None
        if self._sync.runs_gateway:
            await self._start_agent()
        return await self._agent_state(self._sync)

    async def _get_state(self, request: GetState, earlier: object = None) -> object:
        """`earlier` is the agent's answer to the request before, which this one replaces if it is a state."""
        if earlier is not None and not isinstance(earlier, NodeState):
            return earlier
        await self._list_images(request.is_fresh)
        if request.changed_after is not None and not self._has_agent:
            await self._agent_started.wait(_WATCH_SECONDS)
        if self._sync.runs_gateway:
            await self._start_agent()
        state = await self._agent_state(request)
        if earlier:
            state.events = earlier.events + state.events
        if request.with_desired_state and self.settings:
            state.desired_state = self.settings.desired_state
        return state

    async def _agent_state(self, request: Sync | GetState) -> NodeState:
        with contextlib.suppress(client.AgentGone):
            if self._has_agent:
                return self._completed(await self._ask_agent(request))
        return self._completed(NodeState(taken_at=time.monotonic_ns()))

    def _completed(self, state: NodeState) -> NodeState:
        """With what only the node actor knows."""
        if state.version < 0:
            state.version = self._sync.version
        state.address = self._port.addresses[0] if self._port else ""
        state.home = str(self._home)
        state.images = self._images.images
        state.names = self._images.names
        return state

    async def _list_images(self, is_due: bool) -> None:
        async with self._listing:
            if is_due or time.monotonic() > self._listed_at + _LISTING_SECONDS:
                self._listed_at = time.monotonic()
                await asyncio.to_thread(self._images.refresh)
                await asyncio.to_thread(self._images.lease, set(self.settings.images if self.settings else ()))

    async def _pin_images(self) -> None:
        async with self._listing:
            if self.settings and (images := self.settings.saved_images) != self._pinned:
                await asyncio.to_thread(pins.write, self._store, f"{socket.gethostname()}.cluster-node", images)
                self._pinned = images

    def _open_port(self) -> Node:
        with contextlib.suppress(InputError):  # The usual port is taken.
            return peer_server.open_node(self._store, [addresses.join(self._ip, addresses.PORT)], self._trust)
        return peer_server.open_node(self._store, [addresses.join(self._ip, 0)], self._trust)

    async def _serve_commands(self) -> None:
        """Commands on this node reach the controller here, and so need not start Ray."""

        async def pass_on(command: AsyncConnection, request: object) -> None:
            async with contextlib.aclosing(self._ask_controller(cluster.encode(request))) as answers:
                async for answer in answers:
                    await command.send(cluster.decode(answer))

        with listening(self._home, channel.CLUSTER) as listener:
            await UnixServer(pass_on, Command).accept(listener)

    # The agent.

    @property
    def _has_agent(self) -> bool:
        return self._agent is not None and not self._agent.done()

    async def _ask_agent(self, request: object) -> Any:
        return await client.ask(self._home, channel.AGENT, request, _FROM_THE_AGENT)

    async def _start_agent(self) -> None:
        async with self._starting_agent:
            if self._has_agent:
                return
            try:
                await self._join_agent()
            except client.AgentGone:  # An idle agent may have been exiting.
                await self._join_agent()
            await self._ask_agent(self._sync)
            self._agent_started.notify()

    async def _join_agent(self) -> None:
        with contextlib.ExitStack() as held:
            opened = held.enter_context(await asyncio.to_thread(agent_client.connect_or_start, self._home, False))
            opened.socket.setblocking(False)
            connection = AsyncConnection(opened.socket, Done | Failure)
            await client.exchange(connection, JoinCluster(), Done)
            self._agent = tasks.in_background(_hold(connection, held.pop_all()))

    async def _stop(self) -> None:
        running = [task for task in (self._agent, self._serving_commands) if task]
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        self._serving_commands = None
        self._images.stop_fetching()
        self._sync = Sync(version=-1)
        if port := self._port:
            self._port = None
            await asyncio.to_thread(port.__exit__)
        while self._agent and (connection := client.connect(self._home)):
            connection.socket.close()
            await asyncio.sleep(0.05)


async def _hold(connection: AsyncConnection, held: contextlib.ExitStack) -> None:
    with held:
        await connection.receive()
