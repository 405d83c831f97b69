"""The ceiling of a transfer over loopback: plain sockets, which verify nothing and use their buffers again."""

import multiprocessing
import socket
import time
from collections.abc import Iterator

from snapserve.memory.pages import Mapping, view
from snapserve.memory.threads import share_out

PIECE = 4 << 20
BUFFER = 256 << 20
processes = multiprocessing.get_context("forkserver")


def buffer() -> Mapping:
    memory = Mapping(BUFFER)
    memory.populate(0, BUFFER)
    return memory


def _pieces(memory: Mapping, size: int) -> Iterator[memoryview]:
    return (view(memory.address + at % BUFFER, PIECE) for at in range(0, size, PIECE))


def _relay(upstream: socket.socket | None, port: int, streams: int, size: int) -> None:
    """Send to a port. With a listener as `upstream`, send what arrives there."""
    ends = [
        (buffer(), upstream.accept()[0] if upstream else None, socket.create_connection(("127.0.0.1", port)))
        for _ in range(streams)
    ]

    def send(numbers: Iterator[int]) -> None:
        memory, source, sink = ends[next(numbers)]
        start = sink.recv(1)
        if source:
            source.send(start)
        for piece in _pieces(memory, size):
            if source:
                source.recv_into(piece, PIECE, socket.MSG_WAITALL)
            sink.sendall(piece)

    share_out(streams, streams, send)


def rate(streams: int, size: int, receivers: int = 1) -> float:
    """Bytes a second that reach the last process of a chain, which is this one."""
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(receivers)]
    senders = [
        processes.Process(target=_relay, args=(upstream, listener.getsockname()[1], streams, size // streams))
        for upstream, listener in zip([None, *listeners], listeners, strict=False)
    ]
    for sender in senders:
        sender.start()
    ends = [(buffer(), listeners[-1].accept()[0]) for _ in range(streams)]
    received: list[int] = []

    def receive(numbers: Iterator[int]) -> None:
        memory, connection = ends[next(numbers)]
        pieces = _pieces(memory, size // streams)
        with connection:
            connection.send(b"!")
            received.extend(connection.recv_into(piece, PIECE, socket.MSG_WAITALL) for piece in pieces)

    started = time.perf_counter()
    share_out(streams, streams, receive)
    seconds = time.perf_counter() - started
    for sender, listener in zip(senders, listeners, strict=True):
        sender.join()
        listener.close()
    return sum(received) / seconds
