"""A node actor's handle on a process of `model_reader`."""

import asyncio
import sys
from typing import Self

from snapserve.api import cluster


class ReaderProcess:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stderr is not None
        self._process = process
        self._stderr = asyncio.ensure_future(process.stderr.read())
        self._lines: list[str] = []

    @classmethod
    async def start(cls, environment: dict[str, str], folder: str) -> Self:
        pipe = asyncio.subprocess.PIPE
        command = [sys.executable, "-P", "-m", "snapserve.node.model_reader"]
        process = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment | {"TQDM_DISABLE": "1"}, cwd=folder
        )
        return cls(process)

    async def ask(self, request: object) -> object:
        """None if the process has ended without an answer."""
        assert self._process.stdin is not None and self._process.stdout is not None
        self._process.stdin.write(cluster.encode(request))
        self._process.stdin.close()
        answer = await self._process.stdout.read()
        return cluster.decode(answer) if answer else None

    async def wait(self) -> list[str]:
        """Wait until it has ended, and return the lines that it has logged."""
        self._lines = (await asyncio.shield(self._stderr)).decode(errors="replace").splitlines()
        await self._process.wait()
        return self._lines

    @property
    def exit_code(self) -> int | None:
        return self._process.returncode

    @property
    def failure(self) -> str:
        return self._lines[-1] if self._lines else f"its process ended with code {self.exit_code}"

    def kill(self) -> None:
        if self.exit_code is None:
            self._process.kill()
