"""Rewriting a dump's open and mapped files, so that several copies can run at once and under any store."""

import os
import socket
import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snapserve.processes import criu_files
from snapserve.processes.criu import Unsupported
from snapserve.processes.description import LOG_PATH, MEMORY_PATH, Opening, Socket
from snapserve.processes.sandbox import ROOT

_ESTABLISHED, _LISTENS = 1, 10
_OF_THE_KERNEL = ("/proc", "/sys")


@dataclass
class OpenFiles:
    memory_ids: dict[int, int]
    """CRIU's id for the memory file, by process id.

    With one id, CRIU would give a child its parent's mapping of the same address, whatever its offset.
    """
    sockets: list[Socket] = field(default_factory=list)
    carried: dict[Path, list[Opening]] = field(default_factory=dict)
    """By the file's path on the host."""
    needed: set[str] = field(default_factory=set)


def rewrite(folder: Path, log: Path, carries: Sequence[Path], on_host: Callable[[Path], Path]) -> OpenFiles:
    """Change the dump in `folder`. The files under `carries` go into the image."""
    files = criu_files.read(folder / "files.img", "File")
    pids = sorted(int(path.stem.removeprefix("mm-")) for path in folder.glob("mm-*.img"))
    found = OpenFiles({pid: number for number, pid in enumerate(pids, max(file.id for file in files) + 1)})
    for file in files:
        if file.kind == criu_files.REGULAR_FILE:
            _sort_out(file.regular, found, log, carries, on_host)
    inet = {file.id: file.inet for file in files if file.kind == criu_files.INET_SOCKET}
    abstract = {file.id: file.unix for file in files if _has_abstract_name(file)}
    found.sockets = [_describe(number, inet) for number in inet]
    for number, own in abstract.items():
        found.sockets.append(Socket(_socket_path(number), socket.AF_UNIX, own.type, own.flags, own.state == _LISTENS))
    sockets = inet.keys() | abstract.keys()
    kept = [_stand_in(file.id, _socket_path(file.id)) if file.id in sockets else file for file in files]
    memory = [_stand_in(number, MEMORY_PATH) for number in found.memory_ids.values()]
    criu_files.replace(folder / "files.img", kept + memory)
    for path in folder.glob("fdinfo-*.img"):
        descriptors = criu_files.read(path, "Descriptor")
        for descriptor in descriptors:
            if descriptor.file in sockets:
                descriptor.kind = criu_files.REGULAR_FILE
        criu_files.replace(path, descriptors)
    return found


def _sort_out(file: Any, found: OpenFiles, log: Path, carries: Sequence[Path], on_host: Callable[[Path], Path]) -> None:
    path = Path(os.fsdecode(file.path))
    if path == log:
        file.path = LOG_PATH.encode()
    elif any(map(path.is_relative_to, carries)):
        if not on_host(path).is_file():
            raise Unsupported(f"it keeps {path} open, which is not a plain file")
        opening = Opening(f"{ROOT}/file-{file.id}", file.flags, file.position)
        found.carried.setdefault(on_host(path), []).append(opening)
        file.path = opening.path.encode()
    elif not any(map(path.is_relative_to, _OF_THE_KERNEL)):
        if not path.exists():
            raise Unsupported(f"it uses {path}, which was deleted")
        if stat.S_ISREG(path.stat().st_mode):
            if file.flags & os.O_ACCMODE != os.O_RDONLY:
                raise Unsupported(f"it keeps {path} open for writing")
            found.needed.add(str(path))


def _has_abstract_name(file: Any) -> bool:
    """Only one socket on a host can have such a name. The CUDA driver listens on one."""
    return bool(file.kind == criu_files.UNIX_SOCKET and file.unix.name.startswith(b"\0") and not file.unix.peer)


def _socket_path(number: int) -> str:
    return f"{ROOT}/socket-{number}"


def _describe(number: int, sockets: dict[int, Any]) -> Socket:
    own, peer = sockets[number], None
    if own.state == _ESTABLISHED:
        ends = (n for n, other in sockets.items() if (other.port, other.peer_port) == (own.peer_port, own.port))
        if (other_end := next(ends, None)) is None:
            raise Unsupported(f"it keeps a connection to another program's port {own.peer_port}")
        peer = _socket_path(other_end)
    return Socket(_socket_path(number), own.family, own.type, own.flags, own.state == _LISTENS, peer)


def _stand_in(number: int, path: str) -> Any:
    owner = {"uid": 0, "euid": 0, "signal": 0, "pid_type": 0, "pid": 0}
    regular = {"id": number, "flags": os.O_RDONLY, "position": 0, "owner": owner, "path": path.encode()}
    return criu_files.kind("File")(kind=criu_files.REGULAR_FILE, id=number, regular=regular)
