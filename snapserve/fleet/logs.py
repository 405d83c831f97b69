"""The logs in a host's run folder."""

import collections
import logging
from pathlib import Path

from snapserve.fleet import channel
from snapserve.fleet.messages import Logs, ReadLogs
from snapserve.units import MIB

NOT_OF_REPLICAS = ("agent", "coordinator", "gateway", "keeper")
_MOST = MIB


def write_to(home: Path, name: str) -> None:
    """Send snapserve's own messages there, in a process that others log from too."""
    channel.run_folder(home).mkdir(parents=True, exist_ok=True, mode=0o700)
    (path := channel.log_file(home, name)).parent.mkdir(exist_ok=True)
    (handler := logging.FileHandler(path)).setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("snapserve")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


def stored(home: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(channel.log_file(home, "agent").parent.glob("*.log"))}


def read(home: Path, request: ReadLogs) -> Logs:
    """Of the named logs that there are, or of all replicas'. A long one takes several calls."""
    paths = stored(home)
    names = [name for name in paths if (name in request.names if request.names else name not in NOT_OF_REPLICAS)]
    most = max(_MOST // max(len(names), 1), 1)
    return Logs({name: _lines(paths[name], request.starts.get(name), request.last, most) for name in names})


def _lines(path: Path, start: int | None, last: int | None, most: int) -> tuple[int, bytes]:
    with path.open("rb") as log:
        if start is None and last is not None:
            starts = collections.deque([0], maxlen=last + 1)
            starts.extend(log.tell() for line in iter(log.readline, b"") if line.endswith(b"\n"))
            start = starts[0]
        start = start if start and start <= path.stat().st_size else 0
        log.seek(start)
        text = log.read(most) + log.readline()
    text = text[: text.rfind(b"\n") + 1]
    return start + len(text), text
