"""An engine as a migration reaches it: its API server for commands, and its ranks for blocks."""

import asyncio
import contextlib
import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

import aiohttp

from snapserve.errors import SnapserveError
from snapserve.migration import messages, rank_messages
from snapserve.migration.kv_buffer import KVBuffer
from snapserve.migration.messages import (
    MIGRATION_ROUTE,
    SECRET_HEADER,
    Decoded,
    Description,
    EngineAddress,
    Keys,
    Layout,
)
from snapserve.migration.ranks import Ranks, RankTimeout

Result = TypeVar("Result")
_COMMAND_SECONDS = 120


class EngineClient(Protocol):
    """A client for an engine on this host or another."""

    is_remote: bool
    network_paths: list[str]
    """How blocks have reached it from another host, as `paths.py` names that."""

    async def ask(self, command: messages.EngineCommand, kind: type[Decoded] | Any) -> Decoded: ...

    async def describe(self) -> Description:
        """Describe the engine's KV cache. Call this before any block is moved."""

    async def scatter(self, buffers: list[KVBuffer], blocks: list[int]) -> None: ...

    async def send(self, gather: rank_messages.Gather, destination: "EngineClient", blocks: list[int]) -> int:
        """Gather blocks, and copy them into `blocks` of the destination. Returns the bytes sent."""

    async def release(self, cold: bool) -> None: ...


async def hold(client: EngineClient, keys: Keys) -> dict[bytes, int]:
    """Hold the blocks of those keys that are still cached, and return them by key."""
    found: list[int | None] = await client.ask(messages.Hold(keys), list[int | None])
    return {key: block for key, block in zip(keys, found, strict=True) if block is not None}


class SerialExecutor:
    """Runs blocking calls on one thread. A cancelled call still ends before the next begins."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "snapserve-migration")

    async def __call__(self, call: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, call, *arguments)

    def close(self, last: Callable[[], object] | None = None) -> None:
        if last:
            self._thread.submit(last)
        self._thread.shutdown(wait=False)


class LocalEngineClient:
    is_remote = False

    def __init__(
        self, session: aiohttp.ClientSession, address: EngineAddress, kill_engine: Callable[[], object] | None = None
    ) -> None:
        """Only the agent can `kill_engine`. It has a client of its own whenever blocks are copied."""
        self.network_paths: list[str] = []
        self._session = session
        self._secret = address.secret
        self._kill_engine = kill_engine
        self._executor = SerialExecutor()
        self._ranks: Ranks | None = None

    def close(self) -> None:
        self._executor.close()

    async def ask(self, command: messages.EngineCommand, kind: type[Decoded] | Any) -> Decoded:
        if self._session.closed:
            raise SnapserveError("its process has ended")
        try:
            async with self._session.post(
                MIGRATION_ROUTE,
                data=io.BytesIO(messages.encode(command)),
                headers={SECRET_HEADER: self._secret},
                timeout=aiohttp.ClientTimeout(_COMMAND_SECONDS),
            ) as response:
                if not response.ok:
                    raise SnapserveError((await response.text()).rstrip("."))
                return messages.decode(await response.read(), kind)
        except (aiohttp.ClientError, TimeoutError):
            raise SnapserveError("its process does not answer") from None

    async def describe(self) -> Description:
        return await self.on_ranks(Ranks.describe)

    async def scatter(self, buffers: list[KVBuffer], blocks: list[int]) -> None:
        await self.on_ranks(Ranks.scatter, buffers, blocks)

    async def send(self, gather: rank_messages.Gather, destination: EngineClient, blocks: list[int]) -> int:
        buffers = await self.on_ranks(Ranks.gather, gather)
        await destination.scatter(buffers, blocks)
        return sum(buffer.contents.size for buffer in buffers)

    async def on_ranks(self, call: Callable[..., Result], *arguments: object) -> Result:
        self._ranks = self._ranks or Ranks(await self.ask(messages.Describe(), Layout))
        try:
            return await self._executor(call, self._ranks, *arguments)
        except RankTimeout:
            if self._kill_engine:
                self._kill_engine()  # It might write to those blocks at any later time.
            raise

    async def release(self, cold: bool = False, keys: Keys | None = None, is_last: bool = False) -> None:
        with contextlib.suppress(SnapserveError):  # An engine that has died holds nothing.
            await self.on_ranks(Ranks.synchronize, is_last)
            await self.ask(messages.Release(cold, keys), None)
