"""The coordinator's orders to stand-ins for gateways."""

import asyncio
from types import SimpleNamespace

from snapserve.cluster import errands
from snapserve.cluster.plan import State
from snapserve.fleet.messages import Migrated


def test_the_gateways_share_a_migrations_deadline(monkeypatch):
    given = []

    async def use_all_the_time(order, kind):
        given.append(order.seconds)
        return Migrated("a", "b")

    monkeypatch.setattr(errands, "time", SimpleNamespace(monotonic=lambda: sum(given)))
    gateways = [SimpleNamespace(loads=True, ask=use_all_the_time) for _ in range(3)]
    cluster = SimpleNamespace(members=gateways, routes_now=object)
    asyncio.run(errands.Errand(cluster, None, None, "a", State.LEAVING).move(30, to="b"))
    assert given == [10, 10, 10]
