"""A worker's side of a migration. It answers on a thread of its own, so that decoding goes on."""

import contextlib
import functools
import logging
import os
import socket
import tempfile
import threading
from typing import Any

import torch
import xxhash

from snapserve.errors import SnapserveError
from snapserve.migration import kv_buffer, messages, rank_messages
from snapserve.migration.changes import WeightDiff
from snapserve.migration.kv_buffer import KVBuffer
from snapserve.migration.pages import KVPages, load_kernels
from snapserve.rpc import unix
from snapserve.snapshot import capture
from snapserve_vllm import mapped_arenas, restore, upstream, upstream_kv_layout

logger = logging.getLogger("snapserve")

_PEER_SECONDS = 10


class RankServer:
    """Reads and writes one worker's KV blocks and changed weights on request."""

    def __init__(self, worker: Any) -> None:
        """Make it once the model is loaded."""
        self._worker = worker
        self._path: str | None = None
        self._unsupported_reason: str | None = None
        self._own_weights: WeightDiff | None = None
        if worker.device.type == "cuda":
            load_kernels(worker.device)
        if not mapped_arenas.target():
            # No image holds these weights as they lie here, so they are compared with how they were loaded.
            with contextlib.suppress(SnapserveError):
                part, storages = capture.describe(restore.take_inventory(upstream.model_of(worker), ""), "")
                self._own_weights = WeightDiff(part, storages, capture.Capture(part, storages).checksums)

    def listen(self) -> tuple[str, str | None]:
        """Start serving. Returns the socket's path, and why blocks cannot be moved, or None if they can."""
        if self._path is None:
            self._unsupported_reason = upstream_kv_layout.unsupported_reason(self._worker)
            # Only the engine's own folder keeps other users out.
            path = os.path.join(tempfile.mkdtemp(), "rank")
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(path)
            listener.listen()
            threading.Thread(target=self._serve, args=(listener,), name="snapserve-rank", daemon=True).start()
            self._path = path
        return self._path, self._unsupported_reason

    @functools.cached_property
    def _pages(self) -> KVPages | None:
        """Made in the server's thread. With a recurrent model's large pages, that takes as long as many steps."""
        return None if self._unsupported_reason else KVPages(upstream_kv_layout.block_layout(self._worker))

    def _serve(self, listener: socket.socket) -> None:
        while True:
            with contextlib.suppress(OSError), listener.accept()[0] as connection:
                connection.settimeout(_PEER_SECONDS)
                self._reply(connection)

    def _reply(self, connection: socket.socket) -> None:
        with unix.receive_frame(connection) as (data, descriptors):
            try:
                reply = self._handle(messages.decode(data, rank_messages.RankRequest), descriptors)
            except Exception as error:
                logger.warning("A migration's request failed: %r", error)
                code = getattr(error, "exit_code", 1)
                is_out_of_reach = isinstance(error, kv_buffer.OutOfReach)
                reply = rank_messages.Failed(str(error) or repr(error), code, is_out_of_reach)
        if isinstance(reply, KVBuffer):
            kv_buffer.send(connection, reply.contents, reply)
        else:
            kv_buffer.send(connection, reply, None)

    def _weights(self) -> WeightDiff | None:
        mapped = mapped_arenas.target()
        return WeightDiff(*mapped) if mapped else self._own_weights

    def _handle(self, request: rank_messages.RankRequest, descriptors: list[int]) -> object:
        match request:
            case rank_messages.Examine():
                weights = self._weights()
                fingerprint = {"KV layout": upstream_kv_layout.kv_layout(self._worker)}
                if weights:
                    fingerprint |= weights.fingerprint()
                adapters = {number: _digest(each) for number, each in upstream_kv_layout.adapters(self._worker).items()}
                block_size = self._pages.block_size if self._pages else 0
                room = self._pages.staging.room if self._pages else 0
                zeroes_unfilled = self._pages is not None and self._pages.zeroes_unfilled
                return rank_messages.Examined(
                    block_size, fingerprint, adapters, room, zeroes_unfilled, _gpu_of(self._worker.device)
                )
            case rank_messages.Gather() if self._pages:
                if request.waits or upstream_kv_layout.writes_after_output(self._worker):
                    self._pages.synchronize()
                return self._pages.gather(
                    request.blocks, request.on_host, request.as_draft, request.over, request.filled, request.groups
                )
            case rank_messages.Scatter() if self._pages:
                self._pages.scatter(KVBuffer(request.contents, descriptors.pop()), request.blocks)
            case rank_messages.OpenRdmaTarget() if self._pages:
                return self._pages.staging.open_rdma_target(self._pages.block_size)
            case rank_messages.GatherChanges() if weights := self._weights():
                return weights.gather()
            case rank_messages.ScatterChanges() if weights := self._weights():
                weights.scatter(KVBuffer(request.contents, descriptors.pop()))
            case rank_messages.Synchronize():
                if request.is_last and self._pages:
                    self._pages.free_buffers()
            case _:
                raise SnapserveError("its memory is not made of plain tensors")
        return rank_messages.Nothing()


def _gpu_of(device: torch.device) -> str | None:
    """The GPU's UUID, as the agent gave it. In a restored engine, `visible_gpus` still has the template's."""
    if device.type != "cuda":
        return None
    visible = dict(enumerate(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    return visible.get(device.index)


def _digest(tensors: list[torch.Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        digest.update(tensor.cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
