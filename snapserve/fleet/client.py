"""Talking to the node agent, and starting it."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self, TypeVar, cast

from snapserve.errors import NotFoundError, SnapserveError, error_for
from snapserve.fleet import channel
from snapserve.fleet.messages import Event, Failure, ListReplicas, Message, Report

Reply = TypeVar("Reply")
_START_SECONDS = 60
_starting = threading.Lock()


class AgentGone(SnapserveError):
    pass


class Connection:
    """Carries one request."""

    def __init__(self, connection: socket.socket, home: Path, is_cluster: bool = False) -> None:
        self.socket, self._home, self.is_cluster = connection, home, is_cluster
        self._buffer = bytearray()
        self.descriptors: list[int] = []
        """Those received so far. They are closed with the connection."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)
        self.socket.close()

    def ask(self, request: Message, expected: type[Reply], on_event: Callable[[Event], object] = id) -> Reply:
        try:
            self.socket.sendall(channel.encode(request))
            while isinstance(message := self.receive(), Event):
                on_event(message)
        except ConnectionError:
            raise self._gone() from None
        if isinstance(message, Failure):
            raise error_for(message.exit_code, message.message)
        if not isinstance(message, expected):
            raise SnapserveError(f"The node agent answered with {type(message).__name__}. Restart it.")
        return message

    def receive(self) -> Message:
        while (message := channel.take_message(self._buffer)) is None:
            data, descriptors, _, _ = socket.recv_fds(self.socket, 1 << 16, 1, socket.MSG_CMSG_CLOEXEC)
            self.descriptors += descriptors
            if not data:
                raise self._gone()
            self._buffer += data
        return cast(Message, message)

    def _gone(self) -> AgentGone:
        return AgentGone(f"The node agent went away. Its log is {channel.log_file(self._home, 'agent')}.")


def connect(home: Path, role: str = channel.AGENT) -> Connection | None:
    """None if no agent runs."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        with channel.socket_path(home, role) as path:
            connection.connect(path)
    except (FileNotFoundError, ConnectionRefusedError):
        connection.close()
        return None
    except PermissionError:
        is_own = False
    else:
        is_own = channel.peer(connection)[1] == os.getuid()
    if not is_own:
        connection.close()
        raise channel.foreign(home)
    return Connection(connection, home, role == channel.CLUSTER)


def connect_to_any(home: Path) -> Connection | None:
    """To the cluster, while this host is a node of one that has deployments, and otherwise to the agent."""
    return connect(home, channel.CLUSTER) or connect(home)


def glance(home: Path, seconds: float, reach: Callable[[Path], Connection | None] = connect) -> Report | None:
    """What `ps` shows. None if nobody answers in time."""
    with contextlib.suppress(SnapserveError, OSError):
        if connection := reach(home):
            with connection:
                connection.socket.settimeout(seconds)
                return connection.ask(ListReplicas(), Report)
    return None


def connect_or_fail(home: Path) -> Connection:
    if (connection := connect_to_any(home)) is None:
        raise NotFoundError("No deployment is running. Start one with `snapserve warm`.")
    return connection


@contextlib.contextmanager
def starting_meanwhile(home: Path) -> Iterator[None]:
    """Start the agent while the caller prepares its request. Without one, the agent exits when this ends."""
    with ThreadPoolExecutor(1) as thread:
        starting = thread.submit(connect_or_start, home)
        try:
            yield
        finally:
            if not starting.exception():  # The caller's own try gives that error.
                starting.result().socket.close()


def connect_or_start(home: Path, detaches: bool = True) -> Connection:
    with _starting:
        return _connect_or_start(home, detaches)


def _connect_or_start(home: Path, detaches: bool) -> Connection:
    log = channel.log_file(home, "agent")
    deadline = time.monotonic() + _START_SECONDS
    agent = None
    while (connection := connect(home)) is None:
        # An agent exits with 0 when another holds the lock. That one may be about to exit, so try again.
        if agent is None or agent.poll() == 0:
            agent = _start(home, log, detaches)
        if agent.returncode or time.monotonic() > deadline:
            raise SnapserveError(f"The node agent did not start. Its log is {log}.")
        time.sleep(0.01)
    return connection


def _start(home: Path, log: Path, detaches: bool) -> subprocess.Popen[bytes]:
    channel.make_run_folder(home)
    # Each request names the GPUs it may use, so the agent must see them all.
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    with log.open("ab") as output:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "snapserve.fleet.daemon", str(home)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=detaches,
        )
