"""The node agent's process."""

import asyncio
import gc
import sys
import threading
from pathlib import Path

from snapserve.api import daemons
from snapserve.engine import gpus
from snapserve.memory.pages import use_one_heap
from snapserve.rpc import channel
from snapserve.rpc.server import listening
from snapserve.snapshot.store import Store


def main(home: Path) -> None:
    use_one_heap()
    with daemons.running_as(home, channel.AGENT):
        threading.Thread(target=gpus.start_driver, daemon=True).start()
        gc.disable()  # Imports leave little garbage, and a `warm` waits for them.
        # Only now, so that the driver starts meanwhile.
        from snapserve.controller.host import HostServer

        gc.freeze()
        gc.enable()
        with listening(home, channel.AGENT) as listener:
            asyncio.run(HostServer(Store(home)).run(listener))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
