"""Reaching the controller from a command, and starting the node agent that runs it."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from snapserve.api import daemons
from snapserve.api.commands import ListReplicas, Report
from snapserve.errors import NotFoundError, SnapserveError
from snapserve.rpc import channel
from snapserve.rpc.client import Connection, connect

_START_SECONDS = 60
_starting = threading.Lock()


class OtherVersion(SnapserveError):
    pass


def connect_to_agent(home: Path) -> Connection | None:
    """None if no agent runs."""
    connection = connect(home)
    if connection and (version := daemons.running_version(home, channel.AGENT)) != daemons.own_version():
        connection.socket.close()
        advice = "Run `snapserve up` to replace it."
        if not version:
            advice = "It has not saved its deployments. Run `snapserve stop`, and start them again with `warm`."
        raise OtherVersion(f"The node agent is of another version of snapserve than this command. {advice}")
    return connection


def connect_to_any(home: Path) -> Connection | None:
    """To the cluster, while this host is a node of one that has deployments, and otherwise to the agent."""
    if connection := connect(home, channel.CLUSTER) or connect_to_agent(home):
        return connection
    if gateway := connect(home, channel.GATEWAY):  # It is starting another agent.
        gateway.socket.close()
        return connect_or_start(home)
    return None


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
        raise NotFoundError(
            "No deployment is running. Start one with `snapserve warm`, or bring saved ones back with `snapserve up`."
        )
    return connection


@contextlib.contextmanager
def starting_meanwhile(home: Path) -> Iterator[None]:
    """Start the agent while the caller prepares its request. Without one, the agent exits when this ends."""
    with ThreadPoolExecutor(1) as thread:
        starting = thread.submit(connect_or_start, home)
        # It reads hundreds of files. Beside the threads of a pull, that would take a second in waits for the GIL.
        daemons.own_version()
        try:
            yield
        finally:
            if not starting.exception():  # The caller's own try gives that error.
                starting.result().socket.close()


def connect_or_start(home: Path, detaches: bool = True) -> Connection:
    deadline = time.monotonic() + _START_SECONDS
    agent = None
    with _starting:
        while (connection := connect_to_agent(home)) is None:
            # An agent exits with 0 when another holds the lock. That one may be about to exit, so try again.
            if agent is None or agent.poll() == 0:
                agent = daemons.start(home, channel.AGENT, detaches)
            if agent.returncode or time.monotonic() > deadline:
                log = channel.log_file(home, channel.AGENT)
                raise SnapserveError(f"The node agent did not start. Its log is {log}.")
            time.sleep(0.01)
    return connection
