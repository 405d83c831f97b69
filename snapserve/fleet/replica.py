"""One replica's life: start, check, serve, and start again when it dies."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Callable

import aiohttp

from snapserve.errors import DamagedError, SnapserveError
from snapserve.fleet import admission, channel
from snapserve.fleet.admission import Shared
from snapserve.fleet.canary import Prober
from snapserve.fleet.ledger import Placement
from snapserve.fleet.messages import ReplicaStatus
from snapserve.fleet.process import EngineProcess
from snapserve.fleet.workers import Workers

logger = logging.getLogger("snapserve")

_POLL_SECONDS = 0.05
_HEALTH_SECONDS = 2
_SILENCE_SECONDS = 60
_DRAIN_SECONDS = 30
_MOST_RESTARTS = 5  # In a row, each within _STABLE_SECONDS of serving.
_STABLE_SECONDS = 60


class _StartAgain(Exception):
    pass


class Replica:
    def __init__(self, name: str, shared: Shared, placement: Placement | None, on_end: Callable[[], None]) -> None:
        self.id, self.placement = name, placement
        self._shared, self._on_end = shared, on_end
        self.state = "starting"
        self.running = self.restarts = 0
        self.error: SnapserveError | None = None
        self.models: set[str] = set()
        self.session: aiohttp.ClientSession | None = None
        self.workers = Workers(shared.arenas, sizes_itself=placement is not None and placement.kv_size is None)
        self.settled = asyncio.Event()
        """Set once it has served or failed."""
        self.cleared = asyncio.Event()
        """Set once it is known that other replicas need not wait for this one to build the image."""
        self._phases: dict[str, float] = {}
        self._process: EngineProcess | None = None
        self._builds = False
        self._task: asyncio.Task[None] | None = None
        self._stopping: asyncio.Future[None] | None = None

    def launch(self, builds: bool = False) -> None:
        """A replica that `builds` and misses writes the engine image, then starts again from it."""
        self._builds = builds
        channel.log_file(self._shared.source.store.root, self.id).write_bytes(b"")
        self._task = asyncio.create_task(self._live())

    def status(self) -> ReplicaStatus:
        targets = self.workers.targets
        restored = {report.restored for report in targets}
        image = restored.pop() if len(restored) == 1 else None
        return ReplicaStatus(
            id=self.id,
            deployment=self._shared.recipe.request.name,
            image=image or self._shared.source.id,
            state=self.state,
            node=socket.gethostname(),
            gpus=list(self.placement.gpus) if self.placement else [],
            pid=self._process.pid if self._process else None,
            running=self.running,
            restarts=self.restarts,
            weights=("engine image" if image else "source image") if targets else None,
            reason=next((report.reason for report in targets if report.reason), None),
            phases={phase: round(seconds, 3) for phase, seconds in self._phases.items()},
            error=str(self.error) if self.error else None,
        )

    async def stop(self) -> None:
        """Let running requests finish, for a while, and end the engine."""
        self._stopping = self._stopping or asyncio.ensure_future(self._drain_and_end())
        await asyncio.shield(self._stopping)

    async def _drain_and_end(self) -> None:
        self.state = "draining"
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self.running and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        await self._clean_up()

    async def _live(self) -> None:
        failures = 0
        while self._stopping is None:
            served_since = None
            try:
                await self._start()
                if self._shared.recipe.request.build_only or self._stopping:
                    break
                self.state, self.error, served_since = "serving", None, time.monotonic()
                self._settle()
                await self._watch()
            except _StartAgain:
                pass
            except SnapserveError as error:
                self.error = error
            except Exception as error:
                logger.exception("Replica %s failed.", self.id)
                self.error = SnapserveError(f"Replica {self.id} failed: {error!r}. See `snapserve logs agent`.")
            if self._stopping:
                return
            self.state = "starting"
            await self._end_engine()
            if self.error:
                failures = 1 if served_since and time.monotonic() - served_since > _STABLE_SECONDS else failures + 1
                if not self.settled.is_set() or failures > _MOST_RESTARTS:
                    logger.error("%s", self.error)
                    await self._clean_up()
                    self.state = "failed"
                    return
                self._shared.say(f"{self.error}\nStarting {self.id} again.")
                await asyncio.sleep(2 ** (failures - 1) - 1)
                self.restarts, self._phases, self.error = self.restarts + 1, {}, None
            elif self._builds and self._shared.recipe.request.build_only:
                break
            self._builds = False
        self._settle()

    def _settle(self) -> None:
        self.cleared.set()
        self.settled.set()

    async def _end_engine(self) -> None:
        # The process is forgotten only once it is gone, so a cancelled call can be repeated.
        if self.session:
            await self.session.close()
        if self._process:
            await self._process.stop()
        self.session = self._process = None

    async def _clean_up(self) -> None:
        await self._end_engine()
        await self.workers.drop(*self.workers.held)
        self._on_end()
        self._settle()

    async def _start(self) -> None:
        shared, recipe, started = self._shared, self._shared.recipe, time.monotonic()
        self.workers.forget_reports()
        if not self._builds:
            self.cleared.set()
        for slot, key in (await asyncio.to_thread(recipe.expected_arenas, self.placement)).items():
            await self.workers.hold(slot, key)
        self._process = EngineProcess(
            lambda path: recipe.command(self.placement, path),
            recipe.environment(self.id, self.placement, shared.wanted),
            recipe.request.folder,
            channel.log_file(shared.source.store.root, self.id),
        )
        self.session = session = aiohttp.ClientSession(
            "http://replica",
            connector=aiohttp.UnixConnector(str(self._process.socket), limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            skip_auto_headers=("Accept-Encoding", "User-Agent"),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        try:
            async with asyncio.timeout(recipe.request.timeout):
                await self._wait_for_engine()
                up = time.monotonic()
                await self._admit(session, started)
        except TimeoutError:
            raise self._failure(f"was not ready after {recipe.request.timeout:g} s. Raise --timeout") from None
        except aiohttp.ClientError as error:
            raise self._failure(f"stopped answering while it was being checked ({error})") from None
        loading, loaded = self.workers.loading_since or up, self.workers.loaded_at or up
        self._phases |= {"imports": loading - started, "weights": loaded - loading, "warm-up": up - loaded}
        self._phases["canary"] = time.monotonic() - up

    def _failure(self, what: str) -> SnapserveError:
        errors = self._process.last_errors() if self._process else ""
        kind = DamagedError if "DamagedError" in errors else SnapserveError
        return kind(f"Replica {self.id} {what}. From its log, which `snapserve logs {self.id}` shows:\n{errors}")

    async def _pause(self) -> None:
        if self._process and (reason := self._process.exit_reason()):
            raise self._failure(reason)
        await asyncio.sleep(_POLL_SECONDS)

    async def _health(self, seconds: float) -> int | None:
        assert self.session is not None
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with self.session.get("/health", timeout=aiohttp.ClientTimeout(seconds)) as response:
                return response.status
        return None

    async def _wait_for_engine(self) -> None:
        announced = False
        while True:
            # The socket is bound long before it is served, so wait briefly each time.
            up = await self._health(0.5) == 200
            if self.workers.all_loaded and not announced:
                announced = True
                self._announce_weights()
            if up:
                break
            await self._pause()
        assert self._process is not None
        self._process.note_shared_memory()
        if not announced:
            raise self._failure("did not load through snapserve. Install snapserve in the Python that runs vLLM")

    def _announce_weights(self) -> None:
        targets = self.workers.targets
        reasons = sorted({report.reason for report in targets if report.reason})
        if not any(report.saving for report in targets):
            self._shared.maps_weights = not reasons
            self.cleared.set()
        origin = f"the source image, because {'; '.join(reasons)}" if reasons else "the engine image"
        self._shared.say(f"{self.id}: loaded from {origin}")

    async def _admit(self, session: aiohttp.ClientSession, started: float) -> None:
        shared, workers = self._shared, self.workers
        if not await admission.passes_canary(shared, self.id, workers, Prober(session, shared.headers)):
            await self._end_engine()
            await workers.drop(*workers.held)
            raise _StartAgain
        if workers.saving:
            shared.say(f"{self.id}: writing the engine image")
        while workers.saving:
            await self._pause()
        if await admission.complete_image(shared, self.id, workers, self.placement) and self._builds:
            self._phases["engine image"] = time.monotonic() - started
            raise _StartAgain
        for route, body in list(shared.adapters):
            headers = shared.headers | {"Content-Type": "application/json"}
            (await session.post(route, data=body, headers=headers)).release()
        await self.refresh_models()

    async def refresh_models(self) -> None:
        """Learn the names that it answers to, which include its LoRA adapters."""
        if self.session:
            async with self.session.get("/v1/models", headers=self._shared.headers) as response:
                response.raise_for_status()
                self.models = {model["id"] for model in (await response.json())["data"]}

    async def _watch(self) -> None:
        """Raises when the engine has died or hangs."""
        answered = time.monotonic()
        while True:
            for _ in range(round(_HEALTH_SECONDS / _POLL_SECONDS)):
                await self._pause()
            status = await self._health(_HEALTH_SECONDS)
            if status == 200:
                answered = time.monotonic()
            elif status is not None:
                raise self._failure("lost its engine")
            elif time.monotonic() - answered > _SILENCE_SECONDS:
                raise self._failure(f"has not answered for {_SILENCE_SECONDS} s")
