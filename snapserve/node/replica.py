"""One replica on this host: its state, its phases, its engine and its requests. `lifecycle.py` runs it."""

import asyncio
import contextlib
import math
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Iterator, Mapping
from dataclasses import dataclass, field

import aiohttp

from snapserve import metrics
from snapserve.api.replicas import TRANSITIONS, ReplicaState, ReplicaStatus
from snapserve.engine.engine import Engine, list_models
from snapserve.engine.fork_server import ForkServers
from snapserve.engine.placement import ArenaKey, Placement, Slot
from snapserve.engine.process_cache import ProcessCache
from snapserve.engine.revision import Revision
from snapserve.errors import SnapserveError
from snapserve.migration.engine_client import LocalEngineClient
from snapserve.migration.session_messages import BLOCKS
from snapserve.node.arenas import Arenas
from snapserve.node.ledger import Ledger
from snapserve.node.workers import Workers
from snapserve.notifier import Notifier
from snapserve.rpc.messages import Event

DRAIN_SECONDS = 30
_HAS_REQUESTS = (ReplicaState.SERVING, ReplicaState.DRAINING)


@dataclass
class HostResources:
    """What every replica on the host has in common."""

    arenas: Arenas
    processes: ProcessCache
    changed: Notifier
    ledger: Ledger = field(default_factory=Ledger)
    fork_servers: ForkServers = field(default_factory=ForkServers)
    unforked: int = 0
    """The ranks of engines that are about to start, and have taken no memory yet."""


@dataclass(frozen=True)
class StartOptions:
    """What the start that is under way is for. `StartEngine` explains the fields that it has too."""

    serves: bool = True
    depth: str | None = None
    leads: bool = False
    in_background: bool = False
    strict: bool = False
    gpus: tuple[str, ...] = ()
    is_restart: bool = False
    """It has served before, and so keeps trying."""

    @property
    def only_builds(self) -> bool:
        return not (self.serves or self.depth)


class Replica:
    def __init__(
        self, name: str, revision: Revision, host: HostResources, placement: Placement | None, options: StartOptions
    ) -> None:
        self.id = name
        self.revision = revision
        self.host = host
        self.placement = placement
        self.options = options
        self.state = ReplicaState.STARTING
        self.in_pool = options.depth is not None
        """It is a standby, or is on its way there."""
        self.depth: str | None = None
        """Set while it is a standby."""
        self.is_closed = False
        """This host's gateway gives it no new requests, so other hosts' gateways may not either."""
        self.direct_requests = 0
        """Those that this host's gateway has sent to its socket, as last reported."""
        self.sessions = 0
        """The requests and migrations that came through this host's node."""
        self.restarts = 0
        self.error: SnapserveError | None = None
        self.models: set[str] = set()
        self.engine: Engine | None = None
        self.workers = Workers(host.arenas, sizes_itself=placement is not None and placement.kv_size is None)
        self.phases: dict[str, float] = {}
        self.building: dict[str, dict[str, float]] = {}
        """For each image that it built, the phases of that."""
        self.is_restored = False
        self.changing = asyncio.Lock()
        """Held while it falls asleep, is checkpointed or wakes, and while blocks are copied to or from it."""
        self.settled = asyncio.Event()
        """Set once its first start has succeeded or failed."""
        self.has_ended = False
        self.task: asyncio.Task[None] | None = None
        self._loading_adapters = asyncio.Lock()
        self._phase: tuple[str, float] | None = None
        self._stopping: asyncio.Future[None] | None = None
        self._stop_deadline = math.inf

    @property
    def running(self) -> int:
        return self.direct_requests + self.sessions

    @property
    def is_stopping(self) -> bool:
        return self._stopping is not None or self.has_ended

    @property
    def is_restarting(self) -> bool:
        return self.state in (ReplicaState.STARTING, ReplicaState.FAILED) and self.options.is_restart

    @property
    def is_open(self) -> bool:
        return self.state is ReplicaState.SERVING and not self.is_closed

    @property
    def capacity(self) -> int:
        """The requests that it runs at once."""
        return next((report.max_requests for report in self.workers.targets), 1)

    @contextlib.contextmanager
    def counting_session(self) -> Iterator[None]:
        self.sessions += 1
        try:
            yield
        finally:
            self.sessions -= 1
            if not self.running:
                self.host.changed.notify()

    @contextlib.asynccontextmanager
    async def engine_client(self, purpose: str) -> AsyncIterator[LocalEngineClient]:
        """Only one client at a time is for blocks. Whatever that one holds in the engine is released at its end."""
        async with self.changing if purpose == BLOCKS else contextlib.nullcontext():
            engine = self.engine
            if engine is None or engine.session is None or self.depth or self.state not in _HAS_REQUESTS:
                raise SnapserveError(f"{self.id} is not serving")
            with contextlib.closing(LocalEngineClient(engine.session, engine.address, engine.kill)) as client:
                try:
                    yield client
                finally:
                    if purpose == BLOCKS:
                        await _to_its_end(client.release(is_last=True))

    def status(self) -> ReplicaStatus:
        targets = self.workers.targets
        restored = {report.restored for report in targets}
        image = restored.pop() if len(restored) == 1 else None
        return ReplicaStatus(
            id=self.id,
            deployment=self.revision.config.spec.name,
            image=image or self.revision.source.id,
            state=self.state,
            node=socket.gethostname(),
            gpus=list(self.placement.gpus) if self.placement else [],
            pid=self.engine.process.pid if self.engine and self.engine.process else None,
            running=self.running,
            restarts=self.restarts,
            weights=("engine image" if image else "source image") if targets else None,
            reason=next((report.reason for report in targets if report.reason), None),
            phases={phase: round(seconds, 3) for phase, seconds in self.phases.items()},
            error=str(self.error) if self.error else None,
            phase=self._phase and self._phase[0],
            depth=self.depth,
            started=("restored" if self.is_restored else "forked") if targets else None,
            building=self.building,
        )

    def enter(self, phase: str | None, when: float | None = None) -> None:
        """End the running phase, and begin another."""
        now = when or time.monotonic()
        if self._phase:
            self.phases[self._phase[0]] = self.phases.get(self._phase[0], 0) + now - self._phase[1]
        self._phase = (phase, now) if phase else None
        if phase:
            self.revision.on_event(Event(phase, self.id))

    @contextlib.contextmanager
    def building_image(self, kind: str) -> Iterator[None]:
        """The phases inside count as one, and are kept apart."""
        self.enter(None)
        outer, self.phases = self.phases, {}
        try:
            yield
        finally:
            self.fold_phases(kind, outer)

    def fold_phases(self, kind: str, outer: dict[str, float]) -> None:
        self.enter(None)
        self.building[kind] = {phase: round(seconds, 3) for phase, seconds in self.phases.items()}
        self.phases = outer | {kind: outer.get(kind, 0) + sum(self.phases.values())}

    def count_phases(self, how: str, earlier: Mapping[str, float] = {}) -> None:
        """`earlier` has those that it took over, as from the engine that built its image."""
        self.enter(None)
        name = self.revision.config.spec.name
        own = {phase: seconds - earlier.get(phase, 0) for phase, seconds in self.phases.items()}
        metrics.LOAD_SECONDS.add_all({(name, how, phase): seconds for phase, seconds in own.items() if seconds})

    def become(self, state: ReplicaState) -> None:
        """One that is stopping stays DRAINING."""
        self.enter(None)
        if self._stopping is None:
            assert state is self.state or state in TRANSITIONS[self.state], f"{self.state} cannot become {state}"
            self.state = state
            if state is not ReplicaState.STARTING:
                self.revision.on_event(Event(state.value, self.id))
        self.host.changed.notify()

    async def drain(self, seconds: float = math.inf) -> None:
        """Wait until no request runs, for at most so long, and not past the deadline of `stop`."""
        deadline = time.monotonic() + seconds
        while self.running and (left := min(deadline, self._stop_deadline) - time.monotonic()) > 0:
            await self.host.changed.wait(min(left, 1))

    async def stop(self, seconds: float = DRAIN_SECONDS) -> None:
        """Let running requests finish, for a while, and end the engine. A second call may shorten the time."""
        self._stop_deadline = min(self._stop_deadline, time.monotonic() + seconds)
        if self._stopping is None:
            self.state = ReplicaState.DRAINING
            self._phase = None
            self._stopping = asyncio.ensure_future(self._drain_and_end())
        self.host.changed.notify()
        await asyncio.shield(self._stopping)

    async def _drain_and_end(self) -> None:
        await self.drain()
        if self.running and self.engine:
            self.engine.kill()  # Asked to stop, vLLM would end its answers as if they were whole.
        if self.task:
            self.task.cancel()
            await asyncio.wait([self.task])
        await self.clean_up()

    async def end_engine(self, at_once: bool = False) -> None:
        if at_once and self.engine:
            self.engine.kill()
        # The engine is forgotten only once it is gone, so a cancelled call can be repeated.
        if self.engine:
            await self.engine.stop()
        self.engine = None

    async def clean_up(self) -> None:
        await self.end_engine()
        await self.workers.drop(*self.workers.held)
        if not self.has_ended:
            self.host.ledger.release(self.id)
        self.has_ended = True
        self.settled.set()
        self.host.changed.notify()

    async def hold_weights(self) -> dict[Slot, ArenaKey]:
        """Have the agent fill the arenas that its revision's engines map."""
        arenas = self.revision.arenas(self.placement)
        for slot, key in arenas.items():
            await self.workers.hold(slot, key)
        return arenas

    async def load_adapters(self) -> None:
        """Returns once its engine has its revision's adapters, also those that were changed meanwhile."""
        async with self._loading_adapters:
            while (engine := self.engine) and engine.session:
                try:
                    await engine.load_adapters(self.revision)
                except SnapserveError as error:
                    raise SnapserveError(f"Replica {self.id} cannot load its LoRA adapters: {error}.") from None
                self.models = await list_models(engine.session)
                if engine.adapters == self.revision.adapters.changes:
                    return

    async def follow_adapters(self) -> SnapserveError | None:
        """For one that serves. If it cannot load an adapter it starts again, and the cause is returned."""
        engine = self.engine
        try:
            await self.load_adapters()
        except (SnapserveError, aiohttp.ClientError) as error:
            fault = SnapserveError(str(error))
            if engine:
                engine.fail(fault)
            return fault
        return None


async def _to_its_end(work: Awaitable[None]) -> None:
    """Even if the caller is cancelled meanwhile."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    finally:
        await asyncio.wait([task])
