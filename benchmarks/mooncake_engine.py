"""Mooncake's transfer engine over loopback TCP, into host memory. It verifies nothing, and uses its buffers again."""

import os
import time
from multiprocessing.connection import Connection

from benchmarks.plain_sockets import BUFFER, PIECE, buffer, processes

# One engine has one thread for TCP, so several engines share the work.
ENGINES = 8
SETTINGS = {"MC_FORCE_TCP": "1", "MC_TCP_ENABLE_CONNECTION_POOL": "1", "MC_TCP_SLICE_SIZE": str(PIECE)}
SETTINGS |= {"MC_TCP_BIND_ADDRESS": "127.0.0.1", "MC_LOG_LEVEL": "ERROR", "GLOG_minloglevel": "2"}


def _engine(pipe: Connection) -> None:
    """Tells its address and its buffer's. It then reads from each peer that it is given, until it gets None."""
    os.environ.update(SETTINGS)
    from mooncake.engine import TransferEngine

    engine = TransferEngine()
    memory = buffer()
    if engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") or engine.register_memory(memory.address, BUFFER):
        raise RuntimeError("Mooncake did not start.")
    pipe.send((f"127.0.0.1:{engine.get_rpc_port()}", memory.address))
    while order := pipe.recv():
        (peer, address), size = order
        offsets = range(0, BUFFER, PIECE)
        own = [memory.address + at for at in offsets]
        theirs = [address + at for at in offsets]
        for _ in range(size // BUFFER):
            if engine.batch_transfer_sync_read(peer, own, theirs, [PIECE] * len(offsets)):
                raise RuntimeError("A transfer by Mooncake failed.")
        pipe.send(size - size % BUFFER)


def rate(size: int) -> float:
    """Bytes a second."""
    pipes = []
    for _ in range(2 * ENGINES):
        near, far = processes.Pipe()
        processes.Process(target=_engine, args=(far,), daemon=True).start()
        far.close()
        pipes.append(near)
    senders = [pipe.recv() for pipe in pipes][:ENGINES]
    receivers = pipes[ENGINES:]

    def read(each: int) -> int:
        for receiver, sender in zip(receivers, senders, strict=True):
            receiver.send((sender, each))
        return sum(receiver.recv() for receiver in receivers)

    read(BUFFER)  # Opens the connections.
    started = time.perf_counter()
    received = read(max(size // ENGINES, BUFFER))
    seconds = time.perf_counter() - started
    for pipe in pipes:
        pipe.send(None)
    return received / seconds
