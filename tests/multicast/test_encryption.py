"""What can be read on a link between two nodes. All of it is set up here, on loopback."""

import contextlib
import dataclasses
import os
import socket
import subprocess

import pytest

from snapserve.errors import InputError, SnapserveError
from snapserve.migration import kv_lanes
from snapserve.migration.kv_buffer import KVBuffer
from snapserve.migration.rank_messages import BufferContents
from snapserve.migration.session_messages import BufferRange, JoinSession, RangeReceived
from snapserve.multicast import pull
from snapserve.multicast.node import Node
from snapserve.rpc import addresses, handshake, tls
from snapserve.rpc.peer_connection import PeerConnection
from snapserve.rpc.trust import Trust
from snapserve.snapshot.image import Image
from snapserve.snapshot.store import Store
from tests.command import Command
from tests.migration.link import Link
from tests.multicast.stores import MIB, TRUST, has, make_image, nodes, send

both_ends = pytest.mark.parametrize(("caller", "node"), [("", ""), ("1", ""), ("", "1"), ("1", "1")])


@pytest.fixture
def source(tmp_path):
    return make_image(tmp_path / "source")


@pytest.fixture
def configured(monkeypatch):
    def with_setting(value):
        monkeypatch.setenv("SNAPSERVE_TOKEN", TRUST.token.decode())
        monkeypatch.setenv("SNAPSERVE_TRUSTED_NETWORK", value)
        return Trust.configured()

    return with_setting


@contextlib.contextmanager
def recorded(node):
    with contextlib.closing(Link(node.addresses[0])) as link:
        link.record()
        yield link


@contextlib.contextmanager
def kv_receiver(folder, trusted):
    """Gives a node that takes one buffer, and that buffer."""
    arrived = KVBuffer.blank(BufferContents(2 * MIB, [], True))
    handlers = {JoinSession: lambda connection, _: kv_lanes.receive_range(connection, [arrived])}
    with Node(Store(folder), ["127.0.0.1:0"], trusted, handlers=handlers) as node:
        yield node, arrived


def random_buffer():
    buffer = KVBuffer.blank(BufferContents(2 * MIB, [], True))
    buffer.data[:] = bytearray(os.urandom(2 * MIB))
    return buffer


@both_ends
def test_weights_are_readable_only_if_both_ends_trust_the_network(source, tmp_path, configured, caller, node):
    with Image.named(source, "m") as image, image.reader(image.header.parts[0]) as reader:
        weights = reader.blob(0)[:32].tobytes()
        control = [TRUST.token, b"config.json", image.id.encode()]
    with nodes([source], trust=configured(node)) as (holder,), recorded(holder) as link:
        pull.pull(Store(tmp_path / "copy"), pull.find("m", [link.address], configured(caller)))
    assert has(Store(tmp_path / "copy"), source)
    assert link.has_carried(weights) == bool(caller and node)
    assert not any(link.has_carried(text) for text in control)


@both_ends
def test_kv_blocks_are_readable_only_if_both_ends_trust_the_network(tmp_path, configured, caller, node):
    sent = random_buffer()
    with (
        kv_receiver(tmp_path, configured(node)) as (receiver, arrived),
        recorded(receiver) as link,
        handshake.connect(link.address, configured(caller), JoinSession("an order")) as lane,
    ):
        assert kv_lanes.send_range(lane, [sent], BufferRange(0, 0, 2 * MIB, 0, "auto")) == "tcp"
    assert (arrived.data == sent.data).all()
    assert link.has_carried(sent.data[:32].tobytes()) == bool(caller and node)
    assert not link.has_carried(b"an order") and not link.has_carried(b"transport")


def test_kv_blocks_that_are_changed_on_the_way_are_refused(tmp_path):
    passed = 0

    def flip_one_bit(data):
        nonlocal passed
        passed += len(data)
        is_due = passed - len(data) < 3 * MIB // 2 <= passed
        return bytes([data[0] ^ 1]) + data[1:] if is_due else data

    with kv_receiver(tmp_path, TRUST) as (receiver, _), recorded(receiver) as link:
        link.change = flip_one_bit
        with handshake.connect(link.address, TRUST, JoinSession("an order")) as lane, pytest.raises(SnapserveError):
            kv_lanes.send_range(lane, [random_buffer()], BufferRange(0, 0, 2 * MIB, 0, "tcp"))
    assert passed > 2 * MIB


@pytest.mark.parametrize(("caller", "node"), [("", ""), ("1", ""), ("", "1")])
def test_neither_end_lets_kv_blocks_take_rdma_unless_both_trust_the_network(tmp_path, configured, caller, node):
    part = BufferRange(0, 0, 2 * MIB, 0, "rdma")
    with (
        kv_receiver(tmp_path, configured(node)) as (receiver, _),
        handshake.connect(receiver.addresses[0], configured(caller), JoinSession("a session")) as lane,
    ):
        with pytest.raises(InputError, match="SNAPSERVE_TRUSTED_NETWORK=1 on both hosts"):
            kv_lanes.send_range(lane, [random_buffer()], part)
        lane.send(part)
        with pytest.raises(InputError, match="SNAPSERVE_TRUSTED_NETWORK=1 on both hosts"):
            lane.receive(RangeReceived)


@pytest.mark.parametrize("words", [["migrate", "m-0"], ["drain"]], ids=["migrate", "drain"])
def test_a_command_that_insists_on_rdma_for_kv_blocks_is_refused_at_once(tmp_path, words):
    said = Command(tmp_path)(*words, "--to", "127.0.0.1:1", "--transport", "rdma", code=3).stderr
    assert "SNAPSERVE_TRUSTED_NETWORK=1 on both hosts" in said


def test_a_given_certificate_is_used_and_keeps_weights_off_rdma(source, tmp_path):
    words = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=given-name", "-keyout", "-", "-out", "-"]
    (tmp_path / "node.pem").write_bytes(subprocess.run(["openssl", *words], capture_output=True, check=True).stdout)
    stores = [Store(tmp_path / name) for name in "xy"]
    with nodes(stores, trust=dataclasses.replace(TRUST, certificate=tmp_path / "node.pem")) as targets:
        outcomes = send(source, targets)
        with PeerConnection(socket.create_connection(addresses.parse(targets[0].addresses[0])), "the node") as peer:
            handshake.receive_hello(peer)
            assert b"given-name" in peer.start_tls(tls.client_context(), server_side=False).getpeercert(True)
    assert all(has(store, source) for store in stores)
    assert all("RDMA is not encrypted" in outcome.notes[0] for outcome in outcomes)
