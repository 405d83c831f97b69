"""What only RDMA has. `test_soft_roce.py` runs this, as root, in a machine with four cards."""

import contextlib
import ctypes
import os
import resource
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from snapserve.doctor import rdma_checks
from snapserve.errors import InputError
from snapserve.memory.host import HOST
from snapserve.memory.pages import Mapping
from snapserve.migration import kv_lanes
from snapserve.migration.gpu_direct import RdmaTargets
from snapserve.migration.kv_buffer import KVBuffer
from snapserve.migration.rank_messages import BufferContents
from snapserve.migration.session_messages import BufferRange
from snapserve.multicast import cards, direct, lanes, pull, push, rail_trials, rdma
from snapserve.multicast.bundle import ChunkTable
from snapserve.multicast.chunk_cache import ChunkCache
from snapserve.multicast.messages import Have, Open, Want
from snapserve.multicast.node import Node
from snapserve.multicast.rail_history import RailHistory
from snapserve.multicast.verbs import verbs
from snapserve.rpc import handshake, tls
from snapserve.rpc.peer_connection import PeerError
from snapserve.snapshot.arrivals import Sender
from snapserve.snapshot.image import Image
from snapserve.snapshot.store import Store
from tests.multicast.stores import MIB, RATE, TRUST, TRUSTING, Start, has, make_image, nodes
from tests.multicast.test_transports import HOSTS, no_rerouting  # noqa: F401

NOBODY, SET_DUMPABLE = 65534, 4
IPV4_FRAMES, ROCE_PORT = 0x0800, 4791


@pytest.fixture(autouse=True)
def no_history(monkeypatch):
    monkeypatch.setattr(rail_trials, "history", RailHistory())


def close_cards():
    cards._survey.cache_clear()
    cards._context.cache_clear()


@contextlib.contextmanager
def node_process(folder, host, memlock=None, handlers=None, **variables):
    """A node, by default with one card. With `memlock` it runs as an ordinary user, for whom that limit counts."""
    folder.mkdir(exist_ok=True)
    os.chown(folder, NOBODY, NOBODY)
    for parent in folder.parents[:-1]:
        parent.chmod(parent.stat().st_mode | 0o11)
    reading, writing = os.pipe()
    verbs()
    tls.server_context(None)  # It imports what another user may not be able to read.
    if not (pid := os.fork()):
        try:
            os.environ.update({"SNAPSERVE_RDMA_DEVICES": f"rxe{host[-1]}"} | variables)
            close_cards()
            if memlock:
                resource.setrlimit(resource.RLIMIT_MEMLOCK, (memlock, memlock))
                os.setuid(NOBODY)
                ctypes.CDLL(None).prctl(SET_DUMPABLE, 1, 0, 0, 0)  # Or its own /proc/self stays root's.
            node = Node(Store(folder), [f"{host}:0"], TRUSTING if handlers else TRUST, rate=RATE, handlers=handlers)
            os.write(writing, node.addresses[0].encode())
            signal.pause()
        finally:
            os._exit(1)
    os.close(writing)
    try:
        yield pid, os.read(reading, 100).decode()
    finally:
        os.close(reading)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def push_to(source, addresses, transport, on_change=id):
    with push.prepare(source, "m", dict.fromkeys(addresses), TRUST, rate=RATE) as prepared:
        prepared.send([f"{HOSTS[0]}:0"], transport, on_change)
    return prepared.outcomes


def chain(stack, tmp_path, memlock=None):
    started = [stack.enter_context(node_process(tmp_path / host, host, memlock)) for host in HOSTS[1:]]
    return [pid for pid, _ in started], [address for _, address in started]


def test_a_chain_goes_on_when_a_relay_is_killed_midway(tmp_path):
    source = make_image(tmp_path / "source", [48 * MIB])
    with contextlib.ExitStack() as stack:
        pids, addresses = chain(stack, tmp_path)

        def kill_the_middle(outcome):
            if outcome.host == addresses[2] and outcome.received > 8 * MIB:
                os.kill(pids[1], signal.SIGKILL)

        first, killed, last = push_to(source, addresses, "rdma", kill_the_middle)
    assert killed.error and (last.upstream, last.transport) == (first.host, "rdma")
    assert has(Store(tmp_path / HOSTS[1]), source) and has(Store(tmp_path / HOSTS[3]), source)


def test_an_ordinary_user_relays_more_than_the_8_mib_that_may_be_locked(tmp_path):
    source = make_image(tmp_path / "source", [20 * MIB])
    with contextlib.ExitStack() as stack:
        outcomes = push_to(source, chain(stack, tmp_path, 8 * MIB)[1], "rdma")
    assert [(outcome.transport, outcome.error, outcome.notes) for outcome in outcomes] == [("rdma", None, [])] * 3
    assert all(has(Store(tmp_path / host), source) for host in HOSTS[1:])


def test_with_almost_none_a_link_falls_back_to_tcp_and_says_why(tmp_path):
    source = make_image(tmp_path / "source")
    with node_process(tmp_path / "node", HOSTS[1], 64 << 10) as (_, address):
        (insisting,) = push_to(source, [address], "rdma")
        (outcome,) = push_to(source, [address], "auto")
        assert "ulimit -l" in insisting.error and "ulimit -l" in outcome.notes[0] and outcome.transport == "tcp"
        offer = pull.find("m", [address], TRUST)
        with pytest.raises(InputError, match=f"at {address}, `ulimit -l`"):
            pull.pull(Store(tmp_path / "other"), offer, transport="rdma")
        assert pull.pull(Store(tmp_path / "other"), offer).transport == "tcp"


def test_threads_that_ask_at_once_get_the_same_open_cards():
    close_cards()
    with ThreadPoolExecutor(4) as pool:
        assert len({id(found[0].context) for found in pool.map(lambda _: cards.cards(), range(4))}) == 1


def test_a_peer_cannot_read_the_memory_of_another_transfer(tmp_path):
    source = make_image(tmp_path / "source")
    with nodes([source], HOSTS) as (node,), contextlib.ExitStack() as stack:
        found = pull.find("m", node.addresses, TRUST).bundle
        cache = ChunkCache(Store(tmp_path / "empty"), ChunkTable([found.members[0].manifest]), 0)
        stack.enter_context(cache.closing)

        def open_lane(transfer):
            connection = stack.enter_context(handshake.connect(node.addresses[0], TRUST))
            transport, _ = lanes.negotiate_as_receiver(connection, cache, Open(transfer, found.images, 0, True), "rdma")
            stack.callback(transport.close)
            connection.send(Want([cache.table.digest(1)]))
            return transport, connection.receive(Have)

        (own, offered), (other, _), (slot,) = open_lane("one"), open_lane("another"), cache.borrow_empty(1, 0)
        other.begin(offered, [slot], [1], None)
        with pytest.raises(PeerError, match="failed with status"):
            other.finish()
        assert not any(cache.bytes_in(slot, 1)[:4096])
        own.begin(offered, [slot], [1], None)
        own.finish()
        assert cache.matches_name(1, cache.bytes_in(slot, 1))


@pytest.mark.parametrize(("trusted", "for_kv"), [(TRUST, "tcp"), (TRUSTING, "rdma")], ids=["default", "trusted"])
def test_weights_take_rdma_by_default_and_kv_blocks_only_on_a_trusted_network(tmp_path, trusted, for_kv):
    sent, arrived = (KVBuffer.blank(BufferContents(MIB, [], True)) for _ in range(2))
    source = make_image(tmp_path / "source")
    handlers = {Start: lambda connection, _: kv_lanes.receive_range(connection, [arrived], 10)}
    with Node(source, [f"{HOSTS[1]}:0"], trusted, handlers=handlers) as node:
        assert pull.pull(Store(tmp_path / "copy"), pull.find("m", node.addresses, trusted)).transport == "rdma"
        with handshake.connect(node.addresses[0], trusted, Start()) as connection:
            assert kv_lanes.send_range(connection, [sent], BufferRange(0, 0, MIB, 0, "auto")) == for_kv


def stand_in_for_the_gpu(memory, monkeypatch):
    """Soft-RoCE takes no dma-buf, so for the reads each one means this host memory."""

    def host_region(domain, size, access, dma_buf, offset):
        region = v.mr.MR(domain, size, access, address=memory.address + offset)
        return SimpleNamespace(offset=memory.address + offset, lkey=region.lkey, close=region.close)

    v = verbs()
    assert hasattr(v.mr.DmaBufMR, "offset")
    monkeypatch.setattr(v.mr, "DmaBufMR", host_region)


def test_a_card_fills_an_arena_from_the_sender_or_says_that_it_takes_no_dma_buf(tmp_path, monkeypatch):
    source = make_image(tmp_path / "source")
    monkeypatch.setattr(direct, "_pci_address", lambda gpu: "0000:1b:00.0")
    with nodes([source], HOSTS) as (node,), Image.named(source, "m") as image, open(__file__) as not_a_dma_buf:
        (part,) = image.header.parts
        (offsets, size), sender = part.layout(), Sender(node.addresses, "direct", [image.id])
        with pytest.raises(PeerError, match="Failed to register a dma-buf"):
            direct.read_part(image, part, sender, TRUST, not_a_dma_buf.fileno(), 0)
        stand_in_for_the_gpu(arena := Mapping(size), monkeypatch)
        direct.read_part(image, part, sender, TRUST, not_a_dma_buf.fileno(), 0)
        image.check(part, HOST, arena.address + offsets)


@pytest.mark.parametrize("takes_dma_bufs", [True, False])
def test_kv_blocks_land_on_the_gpu_or_else_on_the_host_with_one_warning(tmp_path, monkeypatch, caplog, takes_dma_bufs):
    """The second of three lanes uses TCP."""
    sent, on_host, on_gpu = (KVBuffer.blank(BufferContents(5 * MIB + 4096, [], True)) for _ in range(3))
    sent.data[:] = bytearray(os.urandom(sent.contents.size))
    ranges, rdma_targets = [part for (part,) in kv_lanes.split_into_ranges([sent], 3, "rdma")], RdmaTargets([on_gpu])
    ranges[1].transport = "tcp"
    if takes_dma_bufs:
        stand_in_for_the_gpu(on_gpu.mapping, monkeypatch)

    def receive(connection, _):
        for _ in ranges:
            kv_lanes.receive_range(connection, [on_host], 10, rdma_targets)

    with (
        Node(Store(tmp_path), [f"{HOSTS[1]}:0"], TRUSTING, handlers={Start: receive}) as node,
        handshake.connect(node.addresses[0], TRUSTING) as connection,
    ):
        connection.send(Start())
        assert [kv_lanes.send_range(connection, [sent], part) for part in ranges] == ["rdma", "tcp", "rdma"]
    written = rdma_targets.take_written(0)
    assert written == [0, 1, 4, 5] * takes_dma_bufs and not rdma_targets.take_written(0)
    for chunk in range(6):
        place, (used, unused) = (
            slice(chunk * MIB, (chunk + 1) * MIB),
            (on_gpu, on_host)[:: 1 if chunk in written else -1],
        )
        assert (used.data[place] == sent.data[place]).all() and not unused.data[place].any()
    assert caplog.text.count("GPUDirect is not used") == (not takes_dma_bufs)


@pytest.fixture
def cut(monkeypatch):
    """Unplugs a card from the switch. It stays active, as one behind a broken uplink does."""
    unplugged, real = [], rdma.Rdma._wait

    def wait(self, seconds):
        """Waiting out the real limit would only cost time."""
        is_cut = self.rail.peer.name in [f"rxe{number}:1" for number in unplugged]
        real(self, 0.05 if is_cut else seconds)

    def unplug(number):
        subprocess.run(["ip", "link", "set", f"port{number}", "nomaster"], check=True)
        unplugged.append(number)

    monkeypatch.setattr(rdma.Rdma, "_wait", wait)
    yield unplug
    for number in unplugged:
        subprocess.run(["ip", "link", "set", f"port{number}", "master", "switch"], check=True)


def after_the_first_read(monkeypatch, action):
    real, once = rdma.Rdma.finish, [action]

    def finish(self):
        real(self)
        if once:
            once.pop()()

    monkeypatch.setattr(rdma.Rdma, "finish", finish)
    monkeypatch.setattr(cards, "depth", lambda: 1)  # So that the next read starts after the action.


@contextlib.contextmanager
def kv_sender(tmp_path, monkeypatch, size, lane_count, **variables):
    """A sender with cards 3 and 4, for this process with 1 and 2. Yields a connection, and the bytes that it sends."""
    sent = KVBuffer.blank(BufferContents(size, [], True))
    sent.data[:] = bytearray(os.urandom(size))

    def send(connection, _):
        for (part,) in kv_lanes.split_into_ranges([sent], lane_count, "auto"):
            kv_lanes.send_range(connection, [sent], part)

    monkeypatch.setenv("SNAPSERVE_RDMA_DEVICES", "rxe1,rxe2")
    variables["SNAPSERVE_RDMA_DEVICES"] = "rxe3,rxe4"
    with (
        node_process(tmp_path / "node", HOSTS[2], handlers={Start: send}, **variables) as (_, address),
        handshake.connect(address, TRUSTING, Start()) as connection,
    ):
        yield connection, sent.data


def first_roce_packet(listener):
    """Its traffic class, and the last byte of its source and destination."""
    while True:
        packet = listener.recv(64)
        if packet[12:14] == b"\x08\x00" and int.from_bytes(packet[36:38]) == ROCE_PORT:
            return packet[15], packet[29], packet[33]


def test_lanes_take_a_rail_each_with_the_traffic_class_and_relaxed_ordering(tmp_path, monkeypatch):
    v, arrived, flags = verbs(), KVBuffer.blank(BufferContents(MIB + 4096, [], True)), []
    real = v.mr.MR
    monkeypatch.setattr(v.mr, "MR", lambda *given, **more: flags.append(given[1:]) or real(*given, **more))
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW)) for _ in range(2)]
        for number, listener in enumerate(listeners, 1):
            listener.bind((f"card{number}", IPV4_FRAMES))
            listener.settimeout(10)
        variables = {"NCCL_IB_TC": "104", "NCCL_IB_SL": "3"}
        connection, sent = stack.enter_context(kv_sender(tmp_path, monkeypatch, MIB + 4096, 2, **variables))
        assert [kv_lanes.receive_range(connection, [arrived], 10)[0] for _ in range(2)] == ["rdma"] * 2
        assert [first_roce_packet(listener) for listener in listeners] == [(104, 3, 1), (104, 4, 2)]
        assert (arrived.data == sent).all()
    assert [bool(access & v.IBV_ACCESS_RELAXED_ORDERING) for size, access in flags if size == MIB] == [True] * 2


def test_kv_blocks_go_on_over_tcp_when_one_rail_breaks_and_the_other_fails_its_trial(tmp_path, monkeypatch, cut):
    on_host, on_gpu = (KVBuffer.blank(BufferContents(MIB + 4096, [], True)) for _ in range(2))
    rdma_targets = RdmaTargets([on_gpu])
    stand_in_for_the_gpu(on_gpu.mapping, monkeypatch)
    after_the_first_read(monkeypatch, lambda: (cut(3), cut(4)))
    with kv_sender(tmp_path, monkeypatch, MIB + 4096, 1) as (connection, sent):
        assert kv_lanes.receive_range(connection, [on_host], 10, rdma_targets)[0] == "tcp"
        assert (on_host.data == sent).all() and not rdma_targets.take_written(0)


def test_kv_blocks_go_on_over_the_other_rail_when_theirs_breaks(tmp_path, monkeypatch, cut, caplog):
    arrived = KVBuffer.blank(BufferContents(MIB + 4096, [], True))
    after_the_first_read(monkeypatch, lambda: cut(3))
    with kv_sender(tmp_path, monkeypatch, MIB + 4096, 1) as (connection, sent):
        assert kv_lanes.receive_range(connection, [arrived], 10)[0] == "rdma" and (arrived.data == sent).all()
    assert "has failed on rxe1:1. It goes on over rxe2:1." in caplog.text


def test_a_pull_passes_over_a_rail_that_does_not_reach_the_sender(tmp_path, monkeypatch, cut):
    source, copy = make_image(tmp_path / "source", [4097]), Store(tmp_path / "copy")
    monkeypatch.setenv("SNAPSERVE_RDMA_DEVICES", "rxe1,rxe2")
    with node_process(source.root, HOSTS[2], SNAPSERVE_RDMA_DEVICES="rxe3,rxe4") as (_, address):
        cut(3)
        outcome = pull.pull(copy, pull.find("m", [address], TRUST), transport="rdma")
    assert (outcome.transport, outcome.notes) == ("rdma", []) and has(copy, source)


def test_doctor_names_the_distributions_pyverbs_the_ports_and_the_settings(monkeypatch):
    monkeypatch.setenv("NCCL_IB_HCA", "^rxe3,rxe4")
    monkeypatch.setenv("NCCL_IB_TC", "106")
    _, pyverbs, ports = rdma_checks.examine()
    assert pyverbs.detail == "From /usr/lib/python3/dist-packages/pyverbs." and ports.state == "ok"
    for text in ("RoCE v2 at ", "192.0.2.2)", "class 106 (NCCL_IB_TC)", "rxe3:1, rxe4:1 is ruled out by NCCL_IB_HCA"):
        assert text in ports.detail
