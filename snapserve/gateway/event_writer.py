"""Writing the events of many streams to their clients, past aiohttp's writer, which costs several times as much."""

import asyncio
import functools
import logging
from collections.abc import Callable

from snapserve.gateway.socket_writes import WORTH_A_THREAD, SocketWrites
from snapserve.memory.threads import core_count

logger = logging.getLogger("snapserve")

MANY_CLIENTS = 2 * WORTH_A_THREAD
"""Fewer are written one by one. A batch takes more CPU time than that, and gains only on several cores."""
_CORES_FOR_A_THREAD = 4


class _Client:
    __slots__ = ("descriptor", "transport")

    def __init__(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self.descriptor: int = transport.get_extra_info("socket").fileno()
        """Valid only until the transport is closing."""


class EventWriter:
    """The events of one turn of the loop are written together, in the next turn.

    Python's work then does not alternate with the kernel's, and a client that is due several events gets one write.
    """

    def __init__(self) -> None:
        self._pending: dict[_Client, bytes] = {}

    def writer_for(self, transport: asyncio.Transport) -> Callable[[bytes], None]:
        """Return a function that writes an event. It leaves before any task that is woken after the call has run.

        The response must be chunked, and the connection must not be encrypted.
        """
        client = _Client(transport)

        def write(event: bytes) -> None:
            pending = self._pending
            if not pending:
                asyncio.get_running_loop().call_soon(self._flush)
            pending[client] = b"%b%x\r\n%b\r\n" % (pending.get(client, b""), len(event), event)

        return write

    def _flush(self) -> None:
        pending = self._pending
        self._pending = {}
        if len(pending) >= MANY_CLIENTS and self._socket_writes:
            pending = _write_together(self._socket_writes, pending)
        for client, data in pending.items():
            if not client.transport.is_closing():
                client.transport.write(data)

    @functools.cached_property
    def _socket_writes(self) -> SocketWrites | None:
        threads = core_count() // _CORES_FOR_A_THREAD
        try:
            return SocketWrites(threads) if threads > 1 else None
        except OSError as error:
            logger.info("The gateway writes to its clients on one core, because io_submit cannot be used: %s", error)
            return None


def _write_together(writes: SocketWrites, pending: dict[_Client, bytes]) -> dict[_Client, bytes]:
    """Write straight to the sockets, and return what is left for their transports.

    The loop waits meanwhile, so no socket is closed or written to by anyone else.
    """
    busy = [client for client in pending if client.transport.is_closing() or client.transport.get_write_buffer_size()]
    left = {client: pending.pop(client) for client in busy}
    pieces = list(pending.values())
    sizes = writes.write([client.descriptor for client in pending], pieces)
    if sum(sizes) < sum(map(len, pieces)):
        left |= {client: piece[size:] for client, piece, size in zip(pending, pieces, sizes, strict=True)}
    return left
