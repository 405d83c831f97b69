"""Replicas on other hosts, with stand-ins. `tests/migration/test_hosts.py` has real ones."""

import asyncio
import contextlib
import socket
from types import SimpleNamespace

import aiohttp
import pytest

from snapserve.api.gateway import DeploymentRoutes
from snapserve.errors import SnapserveError
from snapserve.gateway.endpoints import RevisionId
from snapserve.gateway.pool import EndpointPool
from snapserve.migration import peers, remote_client
from snapserve.migration.offers import ReplicaOffer
from snapserve.migration.session_messages import BLOCKS, HTTP, Session
from snapserve.node.agent import Agent
from snapserve.notifier import Notifier


def test_a_peer_that_has_died_gets_no_requests_and_is_forgotten(monkeypatch):
    others = peers.of_cluster(b"")
    with socket.create_server(("127.0.0.1", 0)) as closed:
        others.addresses.append(f"127.0.0.1:{closed.getsockname()[1]}")
    # It still makes its offer, and is gone when the first request is sent.
    monkeypatch.setattr(remote_client, "seek", lambda *_: [ReplicaOffer("m-0", 1, ["m"])])

    async def run():
        routes = DeploymentRoutes(id="m", name="m", models=["m"], current="key", forwards_to=others)
        pool = EndpointPool(routes, Notifier())
        assert await pool.peer_endpoints.seek(others, RevisionId.of("key", {}), {}, 10) == []
        (endpoint,) = pool.endpoints
        with pytest.raises(aiohttp.ClientError):
            await endpoint.session.get("/health")
        assert pool.endpoints == []
        await pool.close_unused()
        assert endpoint.session.closed and not pool.peer_endpoints._known

    asyncio.run(run())


def test_a_replica_without_migration_takes_other_gateways_requests_but_no_blocks(store, monkeypatch):
    config = SimpleNamespace(fingerprint={}, no_migration_reason="--no-migration is given")
    replica = SimpleNamespace(id="m-0", is_open=True, revision=SimpleNamespace(config=config))
    replica.engine_client = replica.counting_session = contextlib.nullcontext
    replica.engine = SimpleNamespace(address="socket")
    agent = Agent(store)
    monkeypatch.setattr(agent.pool, "get", lambda _: replica)

    async def enter(purpose):
        async with agent.open_session(Session("m-0", {}, purpose)) as address:
            return address

    assert asyncio.run(enter(HTTP)) == "socket"
    with pytest.raises(SnapserveError, match="takes no requests"):
        asyncio.run(enter(BLOCKS))
