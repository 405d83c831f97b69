"""Many connections on one wire, over TLS."""

import contextlib
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from snapserve.migration.tunnel import Tunnel
from snapserve.multicast import addresses, trust
from snapserve.multicast.wire import PeerError, Wire
from tests.command import wait_until
from tests.multicast.stores import TRUST


def echo(end):
    with end, contextlib.suppress(OSError):
        while data := end.recv(1 << 16):
            end.sendall(data)


@pytest.fixture
def tunnel(tmp_path_factory):
    """Its far end echoes. `opened` has that end's connections, each of which has first waited for `admits`."""
    path = str(tmp_path_factory.mktemp("t") / "s")
    tunnel = SimpleNamespace(opened=set(), let_in=0, admits=lambda: True)

    def connect(held):
        if not tunnel.admits():
            return None
        ours, theirs = socket.socketpair()
        tunnel.opened.add(ours)
        tunnel.let_in += 1
        held.callback(tunnel.opened.discard, ours)
        threading.Thread(target=echo, args=(theirs,), daemon=True).start()
        return held.enter_context(ours)

    def call():
        (caller := socket.socket(socket.AF_UNIX)).connect(path)
        caller.settimeout(30)
        return caller

    def serve(port):
        with Wire(connection := port.accept()[0], "near") as far:
            trust.Door(TRUST).admit(far, connection)
            Tunnel(far, connect=connect).run()

    tunnel.call = call
    with socket.create_server(("127.0.0.1", 0)) as port, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen(1000)
        listener.setblocking(False)
        threads = ThreadPoolExecutor()
        ends = [threads.submit(serve, port)]
        with trust.connect(addresses.join(*port.getsockname()), TRUST) as tunnel.wire, threads:
            ends.append(threads.submit(Tunnel(tunnel.wire, listener).run))
            yield tunnel
            tunnel.wire.interrupt()
        assert all(isinstance(end.exception(), PeerError) for end in ends) and not tunnel.opened


def echoes(caller, data=b"x"):
    caller.sendall(data)
    return caller.makefile("rb").read(len(data)) == data


@contextlib.contextmanager
def slow_call(tunnel):
    """Gives a connection that the far end lets in only afterwards. Later ones are let in at once."""
    is_waiting, may_go_on = threading.Event(), threading.Event()

    def admits():
        is_waiting.set()
        return may_go_on.wait(60)

    tunnel.admits = admits
    try:
        caller = tunnel.call()
        assert is_waiting.wait(30)
        tunnel.admits = lambda: True
        yield caller
    finally:
        may_go_on.set()


def test_connections_that_all_send_more_than_the_buffers_hold_get_their_own_bytes_back(tunnel):
    def round_trip(_):
        with tunnel.call() as caller:
            return echoes(caller, os.urandom(3 << 20))

    with ThreadPoolExecutor(20) as threads:
        assert all(threads.map(round_trip, range(20)))


def test_a_connection_that_is_refused_is_closed_alone(tunnel):
    with tunnel.call() as running:
        assert echoes(running)
        tunnel.admits = lambda: False
        with tunnel.call() as refused:
            assert refused.recv(1) == b"" and echoes(running)


def test_a_connection_that_is_let_in_slowly_holds_up_no_other_and_loses_no_byte(tunnel):
    with tunnel.call() as running:
        assert echoes(running)
        with slow_call(tunnel) as slow, tunnel.call() as later:
            slow.sendall(b"early")
            assert echoes(running) and echoes(later)
        with slow:
            assert slow.makefile("rb").read(5) == b"early"


@pytest.mark.parametrize("gone", ["caller", "link"])
def test_a_connection_that_is_let_in_too_late_is_closed(tunnel, gone):
    with slow_call(tunnel) as slow, slow:
        if gone == "link":
            tunnel.wire.interrupt()
            assert slow.recv(1) == b""
    wait_until(lambda: tunnel.let_in and not tunnel.opened, 30)


def test_a_broken_link_closes_every_connection(tunnel):
    with tunnel.call() as caller:
        assert echoes(caller) and len(tunnel.opened) == 1
        tunnel.wire.interrupt()
        assert caller.recv(1) == b""
