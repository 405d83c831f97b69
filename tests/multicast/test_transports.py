"""One suite for TCP and RDMA. `test_soft_roce.py` runs it again where there are RDMA cards."""

import contextlib
import os
import threading
import time

import pytest

from snapserve.errors import DamagedError, SnapserveError
from snapserve.migration import kv_lanes
from snapserve.migration.kv_buffer import KVBuffer
from snapserve.migration.rank_messages import BufferContents
from snapserve.migration.session_messages import LONGEST_ORDER, Reply
from snapserve.multicast import chunk_cache, pace, pull
from snapserve.multicast.fetch import PeerFetch, _Lane
from snapserve.multicast.messages import LONGEST_RUN
from snapserve.multicast.node import Node
from snapserve.rpc import handshake
from snapserve.snapshot.packs import list_packs, read_index
from snapserve.snapshot.store import Store
from tests.command import wait_until
from tests.multicast.stores import (
    MIB,
    TRUST,
    TRUSTING,
    Start,
    damage,
    forge_image,
    has,
    make_image,
    nodes,
    send,
    stuck_disk,
)

HAS_CARDS = os.path.exists("/sys/class/infiniband/rxe4")
TRANSPORT = "rdma" if HAS_CARDS else "tcp"
HOSTS = [f"192.0.2.{n}" if HAS_CARDS else f"127.0.0.{n}" for n in range(1, 5)]


@pytest.fixture(autouse=True)
def no_rerouting(monkeypatch):
    """In the emulated machine every link crawls."""
    monkeypatch.setattr(pace, "WINDOW_SECONDS", 999)


@pytest.fixture(autouse=True, params=[LONGEST_RUN] if HAS_CARDS else [1, LONGEST_RUN], ids="runs of {}".format)
def run_length(request, monkeypatch):
    """The emulated machine is slow, so `with_cards.py` has its runs of one chunk."""
    monkeypatch.setattr("snapserve.multicast.fetch.run_length", lambda rate: request.param)
    return request.param


@pytest.fixture
def source(tmp_path):
    return make_image(tmp_path / "source")


@pytest.fixture
def empty(tmp_path):
    return [Store(tmp_path / f"empty{number}") for number in range(3)]


def fetch(store, holders):
    offer = pull.find("m", [node.addresses[0] for node in holders], TRUST)
    return pull.pull(store, offer, transport=TRANSPORT)


def open_descriptors():
    found = set()
    for entry in list(os.scandir("/proc/self/fd")):
        with contextlib.suppress(FileNotFoundError):
            found.add((entry.name, os.readlink(entry)))
    return found


def test_chunks_of_every_size_arrive_and_nothing_is_left_open(source, empty):
    with nodes([source], HOSTS) as holders:
        fetch(empty[0], holders)
    # Some of these may belong to an earlier test, and close at any time.
    descriptors, threads = open_descriptors(), set(threading.enumerate())
    with nodes([source], HOSTS) as holders:
        outcome = fetch(empty[1], holders)
    assert has(empty[1], source) and (outcome.transport, outcome.received) == (TRANSPORT, 4 * MIB + 4105)
    wait_until(lambda: open_descriptors() <= descriptors and set(threading.enumerate()) <= threads)


def test_a_four_host_chain_relays_each_chunk_once(source, empty):
    with nodes(empty, HOSTS[1:]) as targets:
        outcomes = send(source, targets, listen=[f"{HOSTS[0]}:0"], transport=TRANSPORT)
    assert all(has(store, source) for store in empty)
    assert [outcome.upstream for outcome in outcomes[1:]] == [node.addresses[0] for node in targets[:2]]
    assert {(outcome.transport, outcome.received, outcome.error) for outcome in outcomes} == {
        (TRANSPORT, 4 * MIB + 4105, None)
    }


def test_buffers_of_kv_blocks_cross_in_shares(empty):
    sizes, transports = (4 * MIB + 4096, 65536), []
    sent, arrived = ([KVBuffer.blank(BufferContents(size, [], True)) for size in sizes] for _ in range(2))
    for buffer in sent:
        buffer.data[:] = bytearray(os.urandom(buffer.contents.size))
    ranges = [part for share in kv_lanes.split_into_ranges(sent, 4, TRANSPORT) for part in share]

    def receive(connection, _):
        transports.extend(kv_lanes.receive_range(connection, arrived, extra_seconds=10) for _ in ranges)
        connection.send(Reply(bytes(MIB + 1)))
        kv_lanes.receive_range(connection, arrived[:1])

    with (
        Node(empty[0], [f"{HOSTS[1]}:0"], TRUSTING, handlers={Start: receive}) as node,
        handshake.connect(node.addresses[0], TRUSTING) as connection,
    ):
        connection.longest_message = LONGEST_ORDER
        connection.send(Start())
        for part in ranges:
            kv_lanes.send_range(connection, sent, part)
        assert connection.receive(Reply, 10).data == bytes(MIB + 1)
        with pytest.raises(SnapserveError, match="outside their buffer"):
            kv_lanes.send_range(connection, sent, ranges[1])
    assert transports == [(TRANSPORT, size) for size in (2 * MIB, 65536, 2 * MIB, 4096)]
    assert all((a.data == b.data).all() for a, b in zip(sent, arrived, strict=True))


def test_only_what_is_missing_moves(source, tmp_path):
    older = make_image(tmp_path / "older", changed=[2])
    with nodes([source], HOSTS) as holders:
        assert [fetch(older, holders).received for _ in range(2)] == [4097, 0]
    assert has(older, source)


def test_a_damaged_chunk_comes_from_another_holder_or_is_named(source, empty, tmp_path):
    damage(source, 3)
    with nodes([source, make_image(tmp_path / "sound")], HOSTS) as holders:
        with pytest.raises(DamagedError, match="sound copy of t3"):
            fetch(empty[0], holders[:1])
        assert not empty[0].names()
        fetch(empty[0], holders)
    assert has(empty[0], source)


def test_bytes_that_change_on_the_way_are_not_passed_on(source, empty, monkeypatch):
    accept, on_landed, spoilt = PeerFetch.accept, _Lane.on_landed, []

    def flip_once(data):
        if len(data) == 4097 and not spoilt:
            spoilt.append(data)
            data[9] ^= 1
        return data

    def after_a_flip(self, lane, chunks, slots, checksums):
        list(map(flip_once, map(self.cache.bytes_in, slots, chunks)))
        accept(self, lane, chunks, slots, checksums)

    # Over TCP a chunk is hashed as it lands, and over RDMA when its run is accepted.
    monkeypatch.setattr(_Lane, "on_landed", lambda lane, data: on_landed(lane, flip_once(data)))
    monkeypatch.setattr(PeerFetch, "accept", after_a_flip)
    with nodes(empty[:2], HOSTS[1:]) as targets:
        first, second = send(source, targets, listen=[f"{HOSTS[0]}:0"], transport=TRANSPORT)
    assert "damaged chunk" in first.notes[0] and first.received - second.received == 4097 and not second.notes
    assert has(empty[0], source) and has(empty[1], source)


def test_a_forged_chunk_is_never_stored(empty, tmp_path):
    """Anybody on the network could forge one over RDMA, so there it is not passed on either."""
    forger, name = forge_image(tmp_path / "forger")
    with nodes([forger], HOSTS) as holders, pytest.raises(DamagedError, match="sound copy" if HAS_CARDS else "forged"):
        fetch(empty[0], holders)
    assert not empty[0].names()
    assert not any(name in read_index(pack)["name"] for pack in list_packs(empty[0]))


def test_a_chunk_that_is_damaged_in_the_receivers_store_is_repaired(source, tmp_path):
    damage(copy := make_image(tmp_path / "copy"), 0)
    with nodes([source], HOSTS) as holders:
        assert fetch(copy, holders).received == MIB
    assert has(copy, source)


@pytest.mark.parametrize(("slots", "gets_through"), [(32, True), (20, False)], ids=["within", "beyond"])
def test_a_stuck_disk_holds_up_the_chain_only_beyond_the_memory_budget(
    empty, tmp_path, monkeypatch, slots, gets_through, run_length
):
    source, latest = make_image(tmp_path / "large", [24 * MIB]), {}
    monkeypatch.setattr(chunk_cache, "FEWEST_SLOTS", 8)
    with nodes(empty[:2], HOSTS[1:], memory=slots * MIB) as targets, stuck_disk(monkeypatch, empty[0]) as free:
        options = {
            "listen": [f"{HOSTS[0]}:0"],
            "transport": TRANSPORT,
            "on_change": lambda o: latest.update({o.host: o}),
        }
        pushing = threading.Thread(target=send, args=(source, targets), kwargs=options)
        pushing.start()
        # The last host of the chain, or else the one whose disk is stuck.
        host, deadline = targets[gets_through].addresses[0], time.monotonic() + 100
        while host not in latest or latest[host].received < (24 if gets_through else slots - 2 * run_length) * MIB:
            assert time.monotonic() < deadline, latest
            time.sleep(0.05)
        time.sleep(0.5)
        assert all(outcome.received <= slots * MIB for outcome in latest.values()) and not empty[0].names()
        free.set()
        pushing.join()
    assert has(empty[0], source) and has(empty[1], source)


def test_a_node_with_two_addresses_sends_on_both(empty, tmp_path, monkeypatch):
    source, used = make_image(tmp_path / "large", [24 * MIB]), set()
    real = Node._answer
    monkeypatch.setattr(
        Node,
        "_answer",
        lambda self, connection, request: used.add(connection.local_host) or real(self, connection, request),
    )
    with Node(source, [f"{host}:0" for host in HOSTS[:2]], TRUST) as node:
        assert not fetch(empty[0], [node]).notes
    assert used == set(HOSTS[:2]) and has(empty[0], source)
