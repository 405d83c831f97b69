"""Where a sender takes its bytes from: the store's packs, or the node agent's pinned copy."""

import asyncio
import os
import threading

import pytest

from snapserve.engine.placement import ArenaKey
from snapserve.errors import DamagedError
from snapserve.memory.files import DataFile
from snapserve.memory.pages import view
from snapserve.multicast import pinned_copies, pull
from snapserve.multicast.fetch import PeerFetch
from snapserve.node import agent_server, pinned
from snapserve.node.agent import Agent
from snapserve.rpc import channel, server
from snapserve.snapshot.image import Image
from tests.gpu_hosts import GpuHost
from tests.gpu_topologies import HGX_H100
from tests.multicast.stores import MIB, TRUST, TRUSTING, damage, has, make_image, nodes

SIZES = [20 * MIB + 5, 1, 4097, MIB]
EITHER_TRUST = pytest.mark.parametrize("trust", [TRUST, TRUSTING], ids=["encrypted", "trusted"])


@pytest.fixture
def source(tmp_path):
    return make_image(tmp_path / "source", SIZES)


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def pinned_copy(request, source, tmp_path, monkeypatch):
    """The source's node agent has pinned the image, and answers on its socket. Gives the copy's bytes."""
    monkeypatch.setattr(pinned, "_is_on_tmpfs", lambda _: False)
    if request.param == "real":
        from snapserve.memory.driver import visible_gpus

        gpu = visible_gpus()[0].uuid
    else:
        gpu = GpuHost(monkeypatch, tmp_path / "sys", HGX_H100).uuids[0]
    with Image.named(source, "m") as image:
        key = ArenaKey(image.manifest.digest(image.header.parts[0]), gpu, image.id, "main")
    channel.make_run_folder(source.root)
    agent = Agent(source)
    answering = server.UnixServer(lambda *asked: agent_server.answer(agent, *asked), agent_server.Request)

    async def pin():
        agent.arenas.hold(key)
        await agent.arenas.filled(key)
        await agent.arenas.release(key)

    with asyncio.Runner() as runner, server.listening(source.root, channel.AGENT) as listener:
        runner.run(pin())
        loop = runner.get_loop()
        accepting = loop.create_task(answering.accept(listener))
        thread = threading.Thread(target=loop.run_until_complete, args=(asyncio.wait([accepting]),))
        thread.start()
        (copy,) = agent.arenas.pinned._copies.values()
        yield view(copy.memory.address, copy.size)
        loop.call_soon_threadsafe(accepting.cancel)
        thread.join()
    agent.arenas.pinned.drop_all_but(set())


def fetch(store, source, trust):
    with nodes([source], trust=trust) as (node,):
        return pull.pull(store, pull.find("m", node.addresses, trust), transport="tcp")


@EITHER_TRUST
def test_weights_come_from_the_pinned_copy_and_not_from_the_disk(store, source, pinned_copy, trust):
    for tensor in range(len(SIZES)):
        damage(source, tensor)
    assert fetch(store, source, trust).received == sum(SIZES) + len("{}")
    assert has(store, source)


@EITHER_TRUST
def test_a_damaged_pinned_copy_is_made_up_for_by_the_store(store, source, pinned_copy, trust):
    pinned_copy[77] ^= 1
    fetch(store, source, trust)
    assert has(store, source)


def test_an_agent_that_does_not_answer_is_not_waited_for(store, source, monkeypatch):
    monkeypatch.setattr(pinned_copies, "_PATIENCE_SECONDS", 0.01)
    channel.make_run_folder(source.root)
    with server.listening(source.root, channel.AGENT):
        fetch(store, source, TRUST)
    assert has(store, source)


@pytest.mark.parametrize(
    ("trust", "is_cached", "expected"), [(TRUSTING, True, sum(SIZES)), (TRUSTING, False, 0), (TRUST, True, 0)]
)
def test_only_cached_weights_on_a_trusted_network_go_without_a_copy(
    store, source, monkeypatch, trust, is_cached, expected
):
    sent, real = [], os.sendfile
    monkeypatch.setattr(os, "sendfile", lambda *arguments: sent.append(size := real(*arguments)) or size)
    monkeypatch.setattr(DataFile, "is_in_memory", lambda *_: is_cached)
    fetch(store, source, trust)
    assert has(store, source)
    assert expected <= sum(sent) <= expected + len("{}") * bool(expected)


@EITHER_TRUST
def test_a_damaged_chunk_that_its_sender_did_not_check_is_not_stored(store, source, monkeypatch, trust):
    monkeypatch.setattr(DataFile, "is_in_memory", lambda *_: True)
    damage(source, 2)
    with pytest.raises(DamagedError, match="sound copy of t2"):
        fetch(store, source, trust)
    assert not store.lookup("m")


def test_small_chunks_travel_in_long_runs_and_large_ones_keep_to_the_links_pace(store, tmp_path, monkeypatch):
    source = make_image(tmp_path / "source", [*range(1000, 1300), 6 * MIB])
    runs = []
    accept = PeerFetch.accept

    def note_run(self, lane, chunks, slots, checksums):
        runs.append(self.cache.table.sizes[chunks].tolist())
        accept(self, lane, chunks, slots, checksums)

    monkeypatch.setattr(PeerFetch, "accept", note_run)
    monkeypatch.setattr("snapserve.multicast.fetch.run_length", lambda rate: 1)
    fetch(store, source, TRUST)
    assert len(runs) < 30 and max(map(sum, runs)) == MIB
    assert has(store, source)
