"""The path that KV blocks take, and how it is reported."""

import asyncio
import contextlib
import threading
from types import SimpleNamespace

import pytest

from snapserve.api.commands import Migrated
from snapserve.errors import DamagedError
from snapserve.migration import block_keys, kv_lanes, messages, session_messages
from snapserve.migration.kv_buffer import KVBuffer, OutOfReach
from snapserve.migration.kv_transfer import KVTransfer
from snapserve.migration.messages import Description, EngineAddress
from snapserve.migration.peers import Peers
from snapserve.migration.rank_messages import BufferContents
from snapserve.migration.remote_client import RemoteEngineClient, trust_of
from snapserve.migration.session_messages import Session
from snapserve.node import peer_server
from snapserve.units import MIB

BLOCKS = {block_keys.unhashed(0, number, ""): number for number in range(3)}


def engine(*gpus):
    return Description([MIB], {}, None, 512 * MIB, gpus=list(gpus))


class Engines:
    """Stands for both engines on one host. It fails with `on_gpu` or `on_host`, by where a buffer is."""

    is_remote = False

    def __init__(self, on_gpu=None, on_host=None):
        self._errors = {False: on_gpu, True: on_host}
        self.tries = []
        """For each batch, whether it was to go through host memory."""

    async def ask(self, command, kind):
        return list(range(len(command.keys)))

    async def send(self, gather, destination, blocks):
        self.tries.append(gather.on_host)
        if error := self._errors[gather.on_host]:
            raise error
        return len(blocks) * MIB

    def copy_twice(self, source, destination):
        transfer = KVTransfer(self, self, source, destination)
        assert transfer.paths_taken == []
        for _ in range(2):
            asyncio.run(transfer.reserve(BLOCKS))
            assert asyncio.run(transfer.copy(float("inf"))) == list(BLOCKS)
        return transfer


@pytest.mark.parametrize(
    ("source", "destination", "path"),
    [("a", "a", "same-gpu"), ("a", "b", "gpu-to-gpu"), ("ab", "ba", "gpu-to-gpu"), ("", "", "host-memory")],
)
def test_on_one_host_the_path_follows_from_the_ranks_gpus(source, destination, path):
    transfer = Engines().copy_twice(engine(*source), engine(*destination))
    assert (transfer.paths_taken, transfer.host_memory_because) == ([path], None)


@pytest.mark.parametrize(
    ("error", "reason"),
    [(OutOfReach("cuMemSetAccess failed."), "(cuMemSetAccess failed)"), (DamagedError("1 of 3"), "arrived damaged")],
    ids=["no peer access", "wrong bytes"],
)
def test_when_peer_access_fails_all_blocks_go_through_host_memory_and_the_report_says_why(error, reason):
    engines = Engines(on_gpu=error)
    transfer = engines.copy_twice(engine("a"), engine("b"))
    assert engines.tries == [False, True, True]
    assert transfer.paths_taken == ["host-memory"] and reason in transfer.host_memory_because


@pytest.mark.parametrize(("destination", "tries"), [("a", [False]), ("b", [False, True])])
def test_damage_that_peer_access_cannot_explain_fails_the_migration(destination, tries):
    engines = Engines(DamagedError("1 of 3"), DamagedError("1 of 3"))
    with pytest.raises(DamagedError):
        engines.copy_twice(engine("a"), engine(destination))
    assert engines.tries == tries


def test_the_other_hosts_node_names_the_transport_although_its_lane_is_late(store, monkeypatch):
    """The lane has confirmed its range, and goes on only once the node has begun to answer `Deliver`."""
    peers = Peers([], b"a token for this test", False, "auto")
    ranks = SimpleNamespace(describe=engine, scatter=lambda *_: is_delivered.set())
    is_delivered = threading.Event()
    receive_range = kv_lanes.receive_range

    def receive_and_linger(*arguments, **named):
        received = receive_range(*arguments, **named)
        is_delivered.wait(30)
        return received

    agent = SimpleNamespace(ask=lambda *_: EngineAddress("", ""))
    monkeypatch.setattr(kv_lanes, "receive_range", receive_and_linger)
    monkeypatch.setattr(peer_server, "Ranks", lambda _: ranks)
    monkeypatch.setattr(peer_server._PeerServer, "_agent", lambda _: contextlib.nullcontext(agent))
    monkeypatch.setattr(peer_server._Migration, "ask_engine", lambda *_: messages.encode(messages.Layout([], {}, None)))
    store.create()
    with peer_server.open_node(store, ["127.0.0.1:0"], trust_of(peers)) as node:
        client = RemoteEngineClient(node.addresses[0], peers, Session("m-0", {}, session_messages.BLOCKS))
        with contextlib.closing(client):
            transfer = KVTransfer(Engines(), client, engine(), asyncio.run(client.describe()))
            asyncio.run(client.scatter([KVBuffer.blank(BufferContents(MIB, [], True))], [0]))
    assert transfer.paths_taken == ["tcp"]


def test_a_report_has_the_paths_of_all_gateways_and_says_them():
    total = Migrated("m-0", "m-1")
    assert "blocks went" not in total.summary
    total.add(Migrated("m-0", "m-1", paths=["tcp"]))
    total.add(Migrated("m-0", "m-1", paths=["rdma", "tcp"]))
    assert total.summary.endswith("The blocks went over RDMA and over TCP.")
    total = Migrated("m-0", "m-1")
    total.add(Migrated("m-0", "m-1", paths=["host-memory"], host_memory_because="of a reason"))
    assert total.summary.endswith("The blocks went through host memory, because of a reason.")
