"""The gateway's process. It goes on with the routes that it has while no others come."""

import asyncio
import collections
import contextlib
import gc
import logging
import os
import signal
import socket
import sys
import time
from pathlib import Path

from snapserve import settings, tasks
from snapserve.api import daemons
from snapserve.api.gateway import (
    DeploymentRoutes,
    Evacuate,
    GatewayLoad,
    GatewayRequest,
    ListPrefixes,
    MigrateRequests,
    Prefixes,
    Queues,
    ReadQueues,
    RoutingTable,
    StopGateway,
    WatchLoad,
)
from snapserve.errors import SnapserveError
from snapserve.gateway import moves
from snapserve.gateway.endpoints import Endpoint
from snapserve.gateway.node_metrics import ClusterNodes
from snapserve.gateway.pool import EndpointPool
from snapserve.gateway.rebalancer import Rebalancer
from snapserve.gateway.server import Gateway
from snapserve.notifier import Notifier
from snapserve.rpc import channel
from snapserve.rpc.messages import Done
from snapserve.rpc.server import AsyncConnection, UnixServer, listening

logger = logging.getLogger("snapserve")

_NOTICE_SECONDS = 5  # For a load balancer to see that it is not ready.
_HANDOVER_NOTICE_SECONDS = 1  # For clients to learn that their connections are not kept.
_LAST_STREAMS_SECONDS = 300
_ORPHAN_SECONDS = 30
_RESTART_SECONDS = 1
_LOAD_SECONDS, _URGENT_LOAD_SECONDS = 0.1, 0.005
"""Between two reports."""


class GatewayDaemon:
    def __init__(self, home: Path, listeners: list[socket.socket]) -> None:
        """`listeners` come from the gateway that this one replaces."""
        self._home = home
        self._pools: dict[str, EndpointPool] = {}
        self._gateway = Gateway(lambda: list(self._pools.values()), listeners)
        self._is_single_host = bool(listeners)
        self._is_handed_over = False
        self._address: tuple[str, int] | None = None
        self._listen_error: str | None = None
        self._updating = asyncio.Lock()
        self._load_changed = Notifier()
        self._watchers = 0
        self._agent_changed = Notifier()
        self._drain = asyncio.Event()
        self._exit = asyncio.Event()

    async def run(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._on_sigterm)
        with listening(self._home, channel.GATEWAY) as listener, listening(self._home, daemons.HANDOVER) as handover:
            serving = [
                tasks.in_background(UnixServer(self._answer, GatewayRequest).accept(listener)),
                tasks.in_background(self._hand_over(handover)),
                tasks.in_background(self._keep_agent()),
                tasks.in_background(self._retry_listening()),
                tasks.in_background(self._drain_when_told()),
            ]
            await self._exit.wait()
            for pool in self._pools.values():
                await pool.close("The gateway is shutting down.")
            await self._gateway.close()
            for task in serving:
                task.cancel()
            await asyncio.wait(serving)

    def _on_sigterm(self) -> None:
        """The second one cuts the draining short."""
        (self._exit if self._drain.is_set() else self._drain).set()

    async def _drain_when_told(self) -> None:
        await self._drain.wait()
        logger.info("Draining, with %d requests.", self._gateway.requests)
        deadline = time.monotonic() + _LAST_STREAMS_SECONDS
        self._gateway.is_draining = not self._is_handed_over
        self._load_changed.notify()
        await asyncio.sleep(_HANDOVER_NOTICE_SECONDS if self._is_handed_over else _NOTICE_SECONDS)
        await self._gateway.stop_listening()
        self._gateway.close_idle_connections()
        while self._gateway.requests and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        self._exit.set()

    async def _hand_over(self, listener: socket.socket) -> None:
        """Give the listening sockets to `snapserve up`. New connections wait in their backlog from then on."""
        loop = asyncio.get_running_loop()
        while not self._is_handed_over:
            connection, _ = await loop.sock_accept(listener)
            with connection, contextlib.suppress(OSError):
                if channel.peer(connection)[1] != os.getuid():
                    continue
                socket.send_fds(connection, [b"\0"], self._gateway.listening_descriptors)
                self._is_handed_over = bool(await loop.sock_recv(connection, 1))
        await self._gateway.stop_listening()
        self._drain.set()

    async def _keep_agent(self) -> None:
        """On a single host it starts an agent that has died. On a cluster the node actor does."""
        while True:
            await self._agent_changed.wait_until(lambda: not self._watchers)
            deadline = time.monotonic() + _ORPHAN_SECONDS
            while not self._watchers and time.monotonic() < deadline:
                if self._is_single_host and not self._is_handed_over and settings.run_folder(self._home).exists():
                    await self._start_agent()
                    deadline = time.monotonic() + _ORPHAN_SECONDS
                await self._agent_changed.wait(_RESTART_SECONDS)
            if not self._watchers:
                logger.warning("No agent has come for %d s.", _ORPHAN_SECONDS)
                self._exit.set()
                return

    async def _start_agent(self) -> None:
        """Returns when an agent watches the load, or this one has exited."""
        logger.warning("No agent is running, and one is started.")
        agent = daemons.start(self._home, channel.AGENT)
        await self._agent_changed.wait_until(lambda: self._watchers or agent.poll() is not None)

    async def _answer(self, client: AsyncConnection, request: GatewayRequest) -> None:
        pools = list(self._pools.values())
        match request:
            case RoutingTable():
                await tasks.shielded(self._update(request))
                await client.send(self._load())
            case WatchLoad():
                await self._report_load(client)
            case MigrateRequests():
                await client.send(await moves.migrate(pools, request, client.report))
            case Evacuate():
                await client.send(await moves.evacuate(pools, request, client.report))
            case ListPrefixes():
                hashes = [each for replica in _named(pools, request.replica) for each in replica.prefixes]
                await client.send(Prefixes(request.replica, hashes))
            case Prefixes():
                for replica in _named(pools, request.replica):
                    replica.prefixes.add_copied(request.hashes)
                await client.send(Done())
            case ReadQueues():
                await client.send(Queues({pool.name: pool.queue.waiting for pool in pools}))
            case StopGateway():
                await client.send(Done())
                (self._drain if request.drains else self._exit).set()

    async def _update(self, table: RoutingTable) -> None:
        async with self._updating:
            self._is_single_host = table.is_single_host
            self._gateway.cluster = ClusterNodes(table.nodes, table.token) if table.nodes else None
            before = self._pools
            self._pools = {routes.id: before.get(routes.id) or self._new_pool(routes) for routes in table.deployments}
            for routes in table.deployments:
                await self._pools[routes.id].update(routes, table.token)
            for id_ in before.keys() - self._pools.keys():
                await before[id_].close(f"The deployment {before[id_].name} was stopped.")
            self._address = table.listen
            await self._listen(*table.listen)

    def _new_pool(self, routes: DeploymentRoutes) -> EndpointPool:
        pool = EndpointPool(routes, self._load_changed)
        tasks.in_background(Rebalancer(pool).run())
        return pool

    async def _retry_listening(self) -> None:
        """The port may become free, or the address may come up."""
        while True:
            await asyncio.sleep(_RESTART_SECONDS)
            async with self._updating:
                if self._listen_error and self._address:
                    await self._listen(*self._address)
                    self._load_changed.notify()

    async def _listen(self, host: str, port: int) -> None:
        gateway = self._gateway
        if self._drain.is_set():
            return
        if gateway.address and gateway.address != (host, port or gateway.address[1]):
            await gateway.close()
        try:
            await gateway.listen(host, port)
            self._listen_error = None
        except SnapserveError as error:
            self._listen_error = str(error)

    async def _report_load(self, agent: AsyncConnection) -> None:
        self._watchers += 1
        self._agent_changed.notify()
        try:
            while True:
                load = self._load()
                await agent.send(load)
                for pool in list(self._pools.values()):
                    await pool.close_unused()
                await self._wait_for_news(load.taken_at)
        finally:
            self._watchers -= 1
            if self._is_single_host:
                for pool in self._pools.values():
                    pool.forget_routes()
            self._agent_changed.notify()

    async def _wait_for_news(self, since: int) -> None:
        """Busy gateways report seldom, unless somebody waits for the report."""
        await asyncio.sleep(_URGENT_LOAD_SECONDS)
        while True:
            is_urgent = any(pool.has_urgent_load for pool in self._pools.values())
            left = _LOAD_SECONDS - (time.monotonic_ns() - since) / 1e9
            if self._load_changed.notified_at < since:
                await self._load_changed.wait(1)
            elif is_urgent or left <= 0:
                return
            else:
                await self._load_changed.wait(left)

    def _load(self) -> GatewayLoad:
        address = None if self._gateway.is_draining else self._gateway.address
        running = collections.Counter[str]()
        for pool in self._pools.values():
            for endpoint in pool.own_endpoints:
                running[endpoint.id] += endpoint.running
        return GatewayLoad(
            taken_at=time.monotonic_ns(),
            port=address[1] if address else None,
            error=self._listen_error,
            is_single_host=self._is_single_host,
            is_handed_over=self._is_handed_over,
            deployments={id_: pool.load() for id_, pool in self._pools.items()},
            running=dict(running),
        )


def _named(pools: list[EndpointPool], replica: str) -> list[Endpoint]:
    return [endpoint for pool in pools if (endpoint := pool.find(replica))]


def tune_garbage_collector() -> None:
    """Make full collections rare and short, because each stalls every stream. Call it after the imports."""
    gc.freeze()
    # One engine step makes more objects than the default of 700. Those that a collection finds in use count as old.
    gc.set_threshold(5000)


def main(home: Path, descriptors: list[int]) -> None:
    with daemons.running_as(home, channel.GATEWAY):
        tune_garbage_collector()
        asyncio.run(GatewayDaemon(home, [socket.socket(fileno=each) for each in descriptors]).run())


if __name__ == "__main__":
    main(Path(sys.argv[1]), list(map(int, sys.argv[2:])))
