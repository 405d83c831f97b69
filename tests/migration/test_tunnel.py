"""Many connections on one wire."""

import contextlib
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from snapserve.migration.tunnel import Tunnel
from snapserve.multicast.frames import Direction
from snapserve.multicast.wire import PeerError, Wire


def echo(end):
    with end, contextlib.suppress(OSError):
        while data := end.recv(1 << 16):
            end.sendall(data)


@pytest.fixture
def tunnel(tmp_path_factory):
    """Gives a way to connect, the near wire, and the far end's connections that are open. It refuses the third."""
    path, opened, numbers = str(tmp_path_factory.mktemp("t") / "s"), set(), iter(range(1000))

    def connect(held):
        if (number := next(numbers)) == 2:
            return None
        ours, theirs = socket.socketpair()
        opened.add(number)
        held.callback(opened.discard, number)
        threading.Thread(target=echo, args=(theirs,), daemon=True).start()
        return held.enter_context(ours)

    def call():
        (caller := socket.socket(socket.AF_UNIX)).connect(path)
        caller.settimeout(60)
        return caller

    with socket.create_server(("127.0.0.1", 0)) as port, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen(1000)
        listener.setblocking(False)
        near, far = Wire(socket.create_connection(port.getsockname()), "far"), Wire(port.accept()[0], "near")
        near.outgoing, near.incoming, far.outgoing, far.incoming = (Direction(bytes(32)) for _ in range(4))
        with near, far, ThreadPoolExecutor() as threads:
            ends = [threads.submit(Tunnel(near, listener).run), threads.submit(Tunnel(far, connect=connect).run)]
            yield call, near, opened
            near.interrupt()
        assert all(isinstance(end.exception(), PeerError) for end in ends) and not opened


def test_connections_that_all_send_more_than_the_buffers_hold_get_their_own_bytes_back(tunnel):
    def round_trip(caller):
        with caller:
            caller.sendall(data := os.urandom(3 << 20))
            return caller.makefile("rb").read(len(data)) == data

    callers = [tunnel[0]() for _ in range(20)]
    with callers.pop(2) as refused, ThreadPoolExecutor(20) as threads:
        assert refused.recv(1) == b"" and all(threads.map(round_trip, callers))


def test_a_broken_link_closes_every_connection(tunnel):
    call, wire, opened = tunnel
    with call() as caller:
        caller.sendall(b"x")
        assert caller.recv(1) == b"x" and opened == {0}
        wire.interrupt()
        assert caller.recv(1) == b""
