"""Finding out whether this host can dump and restore, by doing it with a small process."""

import contextlib
import os
import platform
import tempfile
from pathlib import Path

from snapserve.errors import SnapserveError
from snapserve.processes import criu, privileges
from snapserve.processes.criu import Criu, Unsupported
from snapserve.processes.sandbox import Sandbox, make_scratch

_ENVIRONMENT = {"PATH": os.defpath}


def run(program: Criu) -> None:
    """Blocks. Raises Unsupported, with the cause."""
    if platform.machine() != "x86_64":
        raise Unsupported(f"process images are for x86-64 only, and this host is {platform.machine()}")
    with tempfile.TemporaryDirectory(prefix="snapserve-") as name:
        folder, log = Path(name), Path(name, "log")
        with _sandbox(["/bin/sleep", "60"]) as first:
            _wait_for_start(first, log)
            if status := first.run_last(program.dump(first.main, folder, log)):
                raise Unsupported(f"CRIU cannot dump here: {criu.first_error(log, status)}")
        with _sandbox(program.restore(folder, log, {}), first.main) as copy:
            _wait_for_start(copy, log)


def _sandbox(command: list[str], restores: int | None = None) -> contextlib.closing[Sandbox]:
    clocks = {"monotonic": 10**9, "boottime": 10**9} if restores else None
    sandbox = Sandbox(command, _ENVIRONMENT, make_scratch(), {}, Path(os.devnull), restores=restores, clocks=clocks)
    return contextlib.closing(sandbox)


def _wait_for_start(sandbox: Sandbox, log: Path) -> None:
    try:
        has_started = sandbox.wait_for_start()
    except SnapserveError as error:
        lacks = "this user lacks CAP_SYS_ADMIN, and " * (privileges.current() == privileges.USER_NAMESPACE)
        raise Unsupported(f"{lacks}namespaces cannot be made here ({error})") from None
    if not has_started:
        raise Unsupported(f"CRIU cannot restore here: {criu.first_error(log, sandbox.status or 0)}")
