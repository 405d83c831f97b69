"""Pulling from several real nodes on loopback, some of which are slow or faulty."""

import contextlib
import json
import threading

import pytest
from click.testing import CliRunner

from snapserve.cli import transfers
from snapserve.errors import NotFoundError
from snapserve.multicast import fetch, lanes, lookup, pull, remote
from snapserve.multicast.messages import Have
from snapserve.multicast.transport import Tcp
from snapserve.rpc import handshake, peer_connection
from snapserve.rpc.peer_connection import PeerConnection
from snapserve.snapshot.store import Store
from tests.migration.link import Link
from tests.multicast.stores import MIB, TRUST, add_engine_image, has, make_image, nodes

SIZES = [4096] * 40
SIZE = sum(SIZES) + 2
HOSTS = ["127.0.0.1", "127.0.0.2", "127.0.0.3"]

pytestmark = pytest.mark.timeout(60)


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """No silent holder is given up on. So a pull that waits for one never ends."""
    monkeypatch.setattr(peer_connection, "SILENCE_SECONDS", 600)
    monkeypatch.setattr(handshake, "SILENCE_SECONDS", 600)


@pytest.fixture
def source(tmp_path):
    return make_image(tmp_path / "source", SIZES)


@pytest.fixture
def holders(source):
    with nodes([source] * 3, HOSTS) as running:
        yield [node.addresses[0] for node in running]


@pytest.fixture
def before_answer(monkeypatch):
    """Maps a holder's host to a function of a lane's connection. The lane answers only when that returns True."""
    hooks = {}
    real = lanes._answer

    def answer(connection, *rest):
        hook = hooks.get(connection.local_host)
        return (hook is None or hook(connection)) and real(connection, *rest)

    monkeypatch.setattr(lanes, "_answer", answer)
    return hooks


@contextlib.contextmanager
def link_to(address):
    with contextlib.closing(Link(address)) as link:
        try:
            yield link
        finally:
            link.is_cut = False


def fetch_from(store, addresses):
    return pull.pull(store, pull.find("m", addresses, TRUST), transport="tcp")


def test_the_command_uses_every_holder_and_reports_their_shares(store, source, holders, before_answer, monkeypatch):
    asked = set()
    all_are_asked = threading.Event()

    def when_all_are_asked(connection):
        asked.add(connection.local_host)
        if len(asked) == len(HOSTS):
            all_are_asked.set()
        return all_are_asked.wait(0.02)

    before_answer.update(dict.fromkeys(HOSTS, when_all_are_asked))
    monkeypatch.setenv("SNAPSERVE_HOME", str(store.root))
    monkeypatch.setenv("SNAPSERVE_TOKEN", TRUST.token.decode())
    result = CliRunner().invoke(transfers.pull, ["m", "--json", "--from", ",".join(holders)], catch_exceptions=False)
    (report,) = json.loads(result.stdout)["hosts"]
    assert has(store, source)
    assert report["served"].keys() <= set(holders)
    assert sum(report["served"].values()) == report["received"] == SIZE
    assert report["served"][report["upstream"]] == max(report["served"].values())


def test_a_miss_leaves_a_slow_holder_that_is_listed_first(store, tmp_path, monkeypatch):
    source = make_image(tmp_path / "large", [12 * MIB])
    with nodes([source] * 2) as (slow, fast), link_to(slow.addresses[0]) as link:
        link.rate = 100e3
        monkeypatch.setenv("SNAPSERVE_REMOTE", f"{link.address},{fast.addresses[0]}")
        monkeypatch.setenv("SNAPSERVE_TOKEN", TRUST.token.decode())
        outcomes = []
        _, running = remote.fetch_model(store, "m", outcomes.append)
        running.wait()
    assert has(store, source)
    assert outcomes[-1].served[fast.addresses[0]] >= 11 * MIB


def test_a_holder_that_never_greets_is_not_waited_for(store, source, holders):
    with link_to(holders[1]) as link:
        link.is_cut = True
        assert fetch_from(store, [holders[0], link.address]).served == {holders[0]: SIZE}
    assert has(store, source)


@pytest.mark.parametrize("fault", ["stalls", "dies", "corrupts"])
def test_the_chunks_of_a_faulty_holder_come_from_another(store, source, holders, before_answer, monkeypatch, fault):
    has_failed = threading.Event()
    real = Tcp.send

    def send(self, slots, chunks):
        if self._connection.local_host != HOSTS[0]:
            return real(self, slots, chunks)
        if fault == "corrupts":
            zeros = [memoryview(bytes(len(piece))) for piece in map(self._slots.bytes_in, slots, chunks)]
            self._connection.send_bulk(Have(len(chunks)), zeros)
            self._slots.release(slots)
        has_failed.set()
        if fault == "dies":
            self._connection.interrupt()
        return len(chunks) if fault == "corrupts" else 0

    monkeypatch.setattr(Tcp, "send", send)
    monkeypatch.setattr(Tcp, "send_from_files", lambda *_: 0)
    before_answer[HOSTS[1]] = lambda _: has_failed.wait(0.02)
    assert fetch_from(store, holders[:2]).served == {holders[1]: SIZE}
    assert has(store, source)


def test_a_holder_that_was_lost_is_used_again(store, source, holders, before_answer, monkeypatch):
    monkeypatch.setattr(fetch, "_RECONNECT_SECONDS", 0)
    was_lost = threading.Event()
    is_back = threading.Event()

    def fail_once(connection):
        if not was_lost.is_set():
            was_lost.set()
            connection.interrupt()
            return False
        is_back.set()
        return True

    before_answer[HOSTS[0]] = fail_once
    before_answer[HOSTS[1]] = lambda _: not is_back.wait(0.1) and was_lost.is_set()
    assert fetch_from(store, holders[:2]).upstream == holders[0]
    assert has(store, source)


def test_a_node_serves_the_images_that_it_has_and_one_with_none_is_no_fault(store, source, tmp_path, before_answer):
    engine = add_engine_image(source, ranks=1)
    source_has_come = threading.Event()
    before_answer[HOSTS[0]] = lambda _: source_has_come.wait(0.02)

    def watch(outcome):
        if outcome.received >= SIZE:
            source_has_come.set()

    with nodes([source, make_image(tmp_path / "plain", SIZES), Store(tmp_path / "empty")], HOSTS) as running:
        addresses = [node.addresses[0] for node in running]
        outcome = pull.pull(store, pull.find("m", addresses, TRUST), transport="tcp", on_change=watch)
    assert outcome.served == {addresses[0]: 2 * MIB, addresses[1]: SIZE}
    assert not outcome.notes
    assert has(store, source) and has(store, source, engine)


def test_the_first_node_says_what_a_name_means_and_another_may_send_the_manifest(source, tmp_path, monkeypatch):
    monkeypatch.setattr(lookup, "_HEAD_START_SECONDS", 0.001)
    real = PeerConnection.send

    def send(self, message, payload=b""):
        if payload and self.local_host == HOSTS[0]:
            real(self, message)
            self.ready(600)
        else:
            real(self, message, payload)

    monkeypatch.setattr(PeerConnection, "send", send)
    with nodes([source, make_image(tmp_path / "other", [5]), source], HOSTS) as running:
        found = pull.find("m", [node.addresses[0] for node in running], TRUST)
    assert found.bundle.images == [source.resolve("m")]


def test_a_name_that_no_node_knows_is_not_found(holders):
    with pytest.raises(NotFoundError) as raised:
        pull.find("unknown", holders, TRUST)
    assert all(address in str(raised.value) for address in holders)
