"""From one node's memory to another's GPU over unshaped loopback TCP, verified, beside plain sockets.

usage: python -m benchmarks.loopback STORE IMAGE FOLDER

STORE has the image, and FOLDER takes the receivers' stores: put both on tmpfs. Without a GPU it fills host memory.
It also measures Mooncake's transfer engine, if that is installed.
"""

import asyncio
import contextlib
import importlib.util
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import mooncake_engine, plain_sockets, servers
from benchmarks.plain_sockets import processes
from snapserve.engine import gpus
from snapserve.engine.placement import ArenaKey
from snapserve.multicast import fetch, pull, push
from snapserve.node.arenas import Arenas
from snapserve.rpc.trust import Trust
from snapserve.snapshot import arrivals
from snapserve.snapshot.store import Store

ROUNDS = 3
CHAIN = 3
RELAY_MEMORY = "--memory=8G"  # All hosts of the chain share one machine's memory with their stores.
processes.set_forkserver_preload(["snapserve.multicast.pull", "snapserve.node.arenas"])


def pull_image(root: str, image: str, address: str, trust: Trust) -> None:
    pull.pull(Store(root), pull.find(image, [address], trust, with_engines=False), transport="tcp")


def push_image(root: str, image: str, addresses: list[str], trust: Trust) -> None:
    with push.prepare(Store(root), image, dict.fromkeys(addresses), trust) as prepared:
        if len(list(prepared.plan.chains())) != 1:
            raise RuntimeError("The plan is not one chain.")
        prepared.send(transport="tcp")


async def fill_as_it_arrives(store: Store, image: str, gpu: str | None) -> tuple[float, int]:
    """Do the node agent's part. Returns the seconds from the start of the transfer, and the bytes."""
    deadline = time.monotonic() + 60
    while image not in (coming := arrivals.names(store)):
        if time.monotonic() > deadline:
            raise RuntimeError("The transfer did not start.")
        time.sleep(0.001)
    started = time.perf_counter()
    arenas = Arenas(store, 1 << 40)
    key = ArenaKey("", gpu, coming[image], "main")
    arenas.hold(key)
    size = (await arenas.filled(key)).size
    seconds = time.perf_counter() - started
    await arenas.release(key)
    arenas.pinned.drop_all_but(set())
    return seconds, size


def transfer(source: str, image: str, folder: Path, gpu: str | None, receivers: int) -> tuple[float, int]:
    """One receiver pulls, as `warm` does. Several get a push. Returns the seconds for the last one, and the bytes."""
    with contextlib.ExitStack() as running:
        roots = [running.enter_context(tempfile.TemporaryDirectory(dir=folder)) for _ in range(receivers)]
        if receivers == 1:
            address = running.enter_context(servers.node(Path(source)))
            mover = processes.Process(target=pull_image, args=(roots[0], image, address, Trust.configured()))
        else:
            addresses = [running.enter_context(servers.node(Path(root), RELAY_MEMORY)) for root in roots]
            mover = processes.Process(target=push_image, args=(source, image, addresses, Trust.configured()))
        mover.start()
        running.callback(mover.join)
        running.callback(mover.kill)  # The clock has stopped, and the stores are not kept.
        return asyncio.run(fill_as_it_arrives(Store(roots[-1]), image, gpu))


def _cell(rates: list[float]) -> str:
    return f"{statistics.median(rates) / 1e9:.2f} GB/s ({min(rates) / 1e9:.2f} to {max(rates) / 1e9:.2f})"


def main(source: str, image: str, folder: str) -> None:
    usable = gpus.usable_gpus()
    gpu = next(iter(usable), None)
    print(*gpus.models(usable), f"{os.cpu_count()} cores")
    for receivers, trusted in ((1, "1"), (1, ""), (CHAIN, "1")):
        os.environ["SNAPSERVE_TRUSTED_NETWORK"] = trusted
        ours = []
        plain = []
        for _ in range(ROUNDS):
            seconds, size = transfer(source, image, Path(folder), gpu, receivers)
            ours.append(size / seconds)
            plain.append(plain_sockets.rate(fetch.MOST_LANES, size, receivers))
        share = statistics.median(ours) / statistics.median(plain)
        label = f"{size / 1e9:.2f} GB to {receivers} in a row, {'trusted' if trusted else 'encrypted'}"
        print(f"{label}: {_cell(ours)}; plain sockets {_cell(plain)}; {share:.0%}", flush=True)
    if importlib.util.find_spec("mooncake"):
        print(f"Mooncake, into host memory: {_cell([mooncake_engine.rate(size) for _ in range(ROUNDS)])}")


if __name__ == "__main__":
    main(*sys.argv[1:])
