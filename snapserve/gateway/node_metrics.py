"""The metrics of all of a cluster's nodes, which any gateway can show."""

import asyncio
import contextlib
from dataclasses import dataclass
from pathlib import Path

from snapserve.api.gateway import Queues, ReadQueues
from snapserve.errors import SnapserveError
from snapserve.gateway import exposition, replica_metrics
from snapserve.migration import peers
from snapserve.migration.remote_client import trust_of
from snapserve.migration.session_messages import Reply
from snapserve.rpc import channel, client, handshake
from snapserve.rpc.messages import Tagged

_NODE_SECONDS = 5
_LONGEST_PAGE = 1 << 24
_UP = "# HELP snapserve_node_up Whether the node has answered this scrape.\n# TYPE snapserve_node_up gauge\n"


class ReadMetrics(Tagged):
    """To a node. Answered with a `Reply` that holds its page."""


def own_page(home: Path) -> str:
    """This host's metrics, with its gateway's queues if it has one. Blocks."""
    waiting = None
    with contextlib.suppress(SnapserveError, OSError):
        if gateway := client.connect(home, channel.GATEWAY):
            with gateway:
                gateway.socket.settimeout(_NODE_SECONDS)
                waiting = gateway.ask(ReadQueues(), Queues).waiting
    return exposition.page(home, waiting)


@dataclass(frozen=True)
class ClusterNodes:
    addresses: dict[str, str]
    """By name."""
    token: bytes

    async def page(self) -> str:
        """Every node's page. A `node` label tells their samples apart."""
        pages = await asyncio.gather(*map(self._page_of, self.addresses.values()))
        return await asyncio.to_thread(replica_metrics.merge, zip(self.addresses, pages, strict=True), "node")

    async def _page_of(self, address: str) -> str:
        try:
            page = await asyncio.wait_for(asyncio.to_thread(self._read, address), _NODE_SECONDS)
        except (SnapserveError, OSError):
            return f"{_UP}snapserve_node_up 0\n"
        return f"{page}{_UP}snapserve_node_up 1\n"

    def _read(self, address: str) -> str:
        with handshake.connect(address, trust_of(peers.of_cluster(self.token)), ReadMetrics()) as connection:
            connection.longest_message = _LONGEST_PAGE
            return connection.receive(Reply, _NODE_SECONDS).data.decode()
