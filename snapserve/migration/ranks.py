"""Sending a request to all ranks of an engine at once, each on its own socket. Every call blocks."""

import contextlib
import socket
from collections.abc import Sequence
from typing import Any

from snapserve.errors import SnapserveError, error_for
from snapserve.migration import kv_buffer, messages, rank_messages
from snapserve.migration.kv_buffer import KVBuffer
from snapserve.migration.messages import Description, Fingerprint, Layout
from snapserve.migration.rank_messages import BufferContents, Examined, Failed, Nothing
from snapserve.rpc import unix

_TIMEOUT_SECONDS = 60
_ADAPTER = "adapter "


class RankTimeout(SnapserveError):
    """A rank did not reply in time."""


class Ranks:
    """A client for all ranks of one engine."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._last: list[KVBuffer] = []

    def describe(self) -> Description:
        """The engine's block sizes and fingerprint, put together from every rank's."""
        ranks: list[Examined] = self._call_all(rank_messages.Examine())
        facts: Fingerprint = {"parallel layout": f"{len(ranks)} ranks"}
        for rank in ranks:
            loaded = rank.adapters.keys() & self._layout.adapters.keys()
            adapters = {_ADAPTER + self._layout.adapters[number]: rank.adapters[number] for number in loaded}
            for name, value in (rank.fingerprint | adapters).items():
                facts[name] = facts.get(name, "") + value
        room = min(rank.room for rank in ranks)
        zeroes_unfilled = all(rank.zeroes_unfilled for rank in ranks)
        block_sizes = [rank.block_size for rank in ranks]
        gpus = [rank.gpu for rank in ranks if rank.gpu]
        layout = self._layout
        return Description(
            block_sizes, facts, layout.unsupported_reason, room, zeroes_unfilled, gpus, layout.has_recurrent_state
        )

    def gather(self, request: rank_messages.Gather) -> list[KVBuffer]:
        """Read blocks, into one buffer for each rank. The buffers are valid until the next call."""
        self._last = self._call_all(request)  # Kept, so that their memory stays mapped.
        return self._last

    def scatter(self, buffers: list[KVBuffer], blocks: list[int]) -> None:
        self._call([(rank_messages.Scatter(each.contents, blocks), each) for each in buffers])

    def open_rdma_targets(self) -> list[KVBuffer]:
        return self._call_all(rank_messages.OpenRdmaTarget())

    def gather_changes(self) -> list[KVBuffer]:
        return self._call_all(rank_messages.GatherChanges())

    def scatter_changes(self, buffers: list[KVBuffer]) -> None:
        self._call([(rank_messages.ScatterChanges(each.contents), each) for each in buffers])

    def synchronize(self, is_last: bool) -> None:
        """Wait until no earlier request can still write to a block."""
        self._call_all(rank_messages.Synchronize(is_last))

    def _call_all(self, request: rank_messages.RankRequest) -> list[Any]:
        return self._call([(request, None)] * len(self._layout.sockets))

    def _call(self, requests: Sequence[tuple[rank_messages.RankRequest, KVBuffer | None]]) -> list[Any]:
        try:
            with contextlib.ExitStack() as held:
                connections = [held.enter_context(socket.socket(socket.AF_UNIX)) for _ in requests]
                for connection, path, request in zip(connections, self._layout.sockets, requests, strict=True):
                    connection.settimeout(_TIMEOUT_SECONDS)
                    connection.connect(path)
                    kv_buffer.send(connection, *request)
                return list(map(_read_reply, connections))
        except TimeoutError:
            raise RankTimeout("a worker hangs") from None
        except OSError:
            raise SnapserveError("a worker has died") from None


def _read_reply(connection: socket.socket) -> object:
    with unix.receive_frame(connection) as (data, descriptors):
        reply: object = messages.decode(data, Examined | BufferContents | Nothing | Failed)
        if isinstance(reply, Failed):
            if reply.is_out_of_reach:
                raise kv_buffer.OutOfReach(reply.message)
            raise error_for(reply.exit_code, reply.message.rstrip("."))
        return KVBuffer(reply, descriptors.pop()) if isinstance(reply, BufferContents) else reply


def differences(ours: Fingerprint, theirs: Fingerprint) -> list[str]:
    """The names in which two fingerprints differ. An adapter that one side does not have in memory is skipped."""
    names = [name for name in ours | theirs if not name.startswith(_ADAPTER) or (name in ours and name in theirs)]
    return [name for name in names if ours.get(name) != theirs.get(name)]
