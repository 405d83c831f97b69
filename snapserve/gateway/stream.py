"""A generation request at the gateway. It keeps the client's connection and the journal, so it outlives a replica."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from typing import Protocol

from snapserve import metrics
from snapserve.engine.messages import GUILTY, INNOCENT
from snapserve.errors import SnapserveError
from snapserve.gateway import relay
from snapserve.gateway.attempt import Attempt, Shortcut
from snapserve.gateway.endpoints import Endpoint, EndpointSource
from snapserve.gateway.routing import Fields
from snapserve.gateway.suspects import GUILTY_ERROR, GUILTY_HEADERS, LOSSES_UNTIL_SUSPECT, Suspects
from snapserve.migration import events, messages
from snapserve.migration.session_messages import ORDERS
from snapserve.migration.stream_messages import Body, End, ResponseHead, StoredResponse
from snapserve.migration.transcript import Diverged, Outgoing, Transcript

logger = logging.getLogger("snapserve")

_MAX_LOSSES = 3  # Of replicas that were running the request, and did not clear it of blame.
_MAX_MISSES = 24  # Replicas that were dead before they took the request, or that another request crashed.
_EXCLUSION_SECONDS = 2  # A replica that has died still counts as serving for a moment.


class StreamObserver(Protocol):
    def on_replica(self, endpoint: Endpoint, has_moved: bool) -> None:
        """The client now gets this replica's answer. `has_moved` means that it goes on from another's."""

    def on_first_token(self) -> None: ...

    def on_stored_response(self, endpoint: Endpoint, stored: StoredResponse) -> None: ...


class Stream:
    """One client's request, across the replicas that run it.

    The client gets the output of one attempt, the `owner`. A `shadow` attempt follows the journal, ready to take over.
    """

    def __init__(
        self,
        request: relay.ProxyRequest,
        route: str,
        model: str | None,
        generation: Fields | None,
        endpoints: EndpointSource,
        suspects: Suspects,
        losses: int = 0,
        observer: StreamObserver | None = None,
    ) -> None:
        """Without `generation` it is a suspect of another route, which can start again but not be moved or resumed."""
        self.request = request
        self.route = route
        self.endpoints = endpoints
        self._suspects = suspects
        self._observer = observer
        self._is_generation = generation is not None
        generation = generation or Fields()
        self.request_id = request.headers.get("X-Request-Id") or generation.request_id or secrets.token_hex(8)
        self.replica_id: str | None = None
        """The replica whose answer the client gets."""
        self._is_refused = False
        self._losses = losses
        self._misses = 0
        self.transcript = Transcript()
        self.owner: Attempt | None = None
        self.shadow: Attempt | None = None
        self.moves = 0
        self.moved_at = -math.inf
        self.write_event: Callable[[bytes], None] | None = None
        """If it is set, an event that nothing waits before goes here, and not to `frames`. That saves a task's turn."""
        self._is_waiting = False
        self.has_ended = False
        self._model = model
        self._max_tokens = generation.token_limit or math.inf
        self._failed_at: dict[tuple[Endpoint, object], float] = {}
        """By endpoint and session, so that a replica that has started again counts as another."""
        self._limits: dict[str, int] | None = None
        self._withheld: list[Outgoing] | None = None
        self._advanced = asyncio.Event()
        self._began_at: float | None = None
        self._out: asyncio.Queue[Outgoing | None] = asyncio.Queue()

    @property
    def error(self) -> bytes:
        """What to tell the client, if the answer is cut."""
        return GUILTY_ERROR if self._is_refused else relay.cut_error(self.endpoints.stop_reason)

    @property
    def is_suspect(self) -> bool:
        return self._suspects.isolation_seconds(self.request) is not None

    @property
    def has_begun(self) -> bool:
        return any(self.transcript.outputs.values())

    @property
    def tokens_per_second(self) -> float:
        return sum(self.transcript.outputs.values()) / (time.monotonic() - self._began_at) if self._began_at else 0

    @property
    def ends_in(self) -> float:
        """Seconds until it reaches its limit, at its pace so far."""
        outputs = self.transcript.outputs.values()
        pace = self.tokens_per_second if sum(outputs) > 2 * len(outputs) else 0
        return sum(self._max_tokens - done for done in outputs) / pace if pace else math.inf

    async def frames(self) -> AsyncGenerator[Outgoing, None]:
        """The frames for the client. Without an End, the response was cut. If there are none, no replica answered."""
        self.endpoints.streams.add(self)
        try:
            is_running = self._may_continue() and await self._begin()
            while is_running:
                self._is_waiting = self._out.empty()
                if frame := await self._out.get():
                    self.has_ended = isinstance(frame, End)
                    is_running = not self.has_ended
                    yield frame
                else:
                    is_running = self._may_continue() and await self._recover()
            if self.has_ended:
                self._suspects.clear(self.request)
            elif self._suspects.is_guilty(self.request):
                for frame in self._refuse():
                    yield frame
        finally:
            self._close_attempts()
            self.endpoints.streams.discard(self)

    def _may_continue(self) -> bool:
        is_within_limits = self._losses <= _MAX_LOSSES and self._misses <= _MAX_MISSES
        return is_within_limits and not self._suspects.is_guilty(self.request)

    def _refuse(self) -> list[Outgoing]:
        """The frames that refuse a guilty request. There are none if the client already has a status."""
        self._is_refused = True
        self.replica_id = None
        if self.transcript.head:
            return []
        self.has_ended = True
        return [ResponseHead(400, GUILTY_HEADERS), Body(GUILTY_ERROR), End()]

    def _record_failure(self, attempt: Attempt) -> None:
        """Count a failed attempt, and mark the request as suspect or guilty if the failure points to it."""
        if attempt.admitted_at is None or attempt.blame == INNOCENT:
            self._misses += 1
            return
        self._losses += 1
        has_vanished = attempt.blame is None
        if attempt.blame == GUILTY or (has_vanished and attempt.is_isolated and self._losses > LOSSES_UNTIL_SUSPECT):
            logger.warning(
                "Request %r has crashed %s, and is refused from now on.", self.request_id, attempt.replica.id
            )
            metrics.FAILURES.add(1, "request")
            self._suspects.refuse(self.request)
        elif not has_vanished or self._losses >= LOSSES_UNTIL_SUSPECT:
            self._suspects.suspect(self.request, time.monotonic() - attempt.admitted_at)

    def _exclude(self, endpoint: Endpoint) -> None:
        """Keep this request off the endpoint for a short time."""
        self._failed_at[endpoint, endpoint.session] = time.monotonic()

    def _is_eligible(self, endpoint: Endpoint) -> bool:
        has_failed = (
            time.monotonic() - self._failed_at.get((endpoint, endpoint.session), -math.inf) < _EXCLUSION_SECONDS
        )
        return not has_failed and (self._model is None or self._model in endpoint.models)

    async def _begin(self) -> bool:
        """Start the request from its beginning. False if there is no endpoint for it."""
        endpoint = await self.endpoints.acquire(self._is_eligible)
        if endpoint is None:
            return False
        self.transcript = Transcript(events.events_of(self.route))
        self._began_at = None
        self.transcript.is_movable = self._is_generation
        self._set_owner(
            Attempt(self, endpoint, is_held=False, isolation=self._suspects.isolation_seconds(self.request))
        )
        return True

    async def _recover(self) -> bool:
        """Resume or restart the request after it has lost its owner. False if neither is possible."""
        transcript = self.transcript
        # An event stream's head comes before its engine has the request, and so before any journal.
        if transcript.is_movable and (transcript.journal or transcript.head) and await self._resume():
            return True
        # Nothing has reached the client, so it can start again, on any weights.
        return self.transcript.head is None and self._may_continue() and await self._begin()

    def advance(self, attempt: Attempt) -> None:
        for frame in self.transcript.advance(attempt, attempt is self.owner, self._limits):
            if self._withheld is not None:
                self._withheld.append(frame)
            elif self._is_waiting and self.write_event and type(frame) is Body:
                self.write_event(frame.data)
            else:
                self._enqueue(frame)
            if type(frame) is End:
                self.flush()
                # The replica is done, and must not wait for a client that reads slowly.
                asyncio.get_running_loop().call_soon(self._close_attempts)
        if self._limits is not None:
            self._advanced.set()
        if stored := self.transcript.stored_response:
            self.transcript.stored_response = None
            if self._observer:
                self._observer.on_stored_response(attempt.replica, stored)
        if self._began_at is None and self.has_begun:
            self._began_at = time.monotonic()
            if self._observer:
                self._observer.on_first_token()
        if attempt is self.owner:
            self._open_shortcut(attempt)

    def _open_shortcut(self, owner: Attempt) -> None:
        """Whatever makes one of these conditions false must close it again."""
        is_undisturbed = self._is_waiting and self._limits is None and self._withheld is None
        if is_undisturbed and self.write_event and self._began_at and (mark := self.transcript.offer_shortcut(owner)):
            owner.shortcut = Shortcut(mark, self.transcript.journal, self.write_event)

    def _close_shortcut(self) -> None:
        if self.owner:
            self.owner.shortcut = None

    def _enqueue(self, frame: Outgoing | None) -> None:
        self._close_shortcut()
        self._is_waiting = False
        self._out.put_nowait(frame)

    def on_failure(self, attempt: Attempt) -> None:
        self._exclude(attempt.replica)
        if attempt is self.owner:
            self.lose_owner()
        elif attempt is self.shadow:
            if self.owner is None and attempt.blame:
                self._record_failure(attempt)
            self.drop_shadow()

    def lose_owner(self) -> None:
        if self.owner:
            self._record_failure(self.owner)
        self._close_attempts()
        self._enqueue(None)

    def _close_attempts(self) -> None:
        self._close_owner()
        self.drop_shadow()

    def open_shadow(self, replica: Endpoint, isolation: float | None = None) -> Attempt:
        """Start a held attempt on `replica`, which the caller has acquired. The attempt releases it."""
        self.shadow = Attempt(self, replica, is_held=True, isolation=isolation)
        return self.shadow

    def hold(self) -> None:
        """Stop adding to the journal. The owner's events wait in its backlog."""
        self._close_shortcut()
        self._limits = {}

    def withhold(self) -> None:
        """Buffer the client's frames until `flush`, or until the shadow is dropped. The journal may still grow."""
        self._close_shortcut()
        self._withheld = self._withheld or []

    def flush(self) -> None:
        """Send the withheld frames to the client, and stop withholding."""
        frames = self._withheld or []
        self._withheld = None
        for frame in frames:
            self._enqueue(frame)

    async def advance_to(self, outputs: dict[str, int]) -> None:
        """While it is held, pass on the owner's steps until each sequence has so many tokens."""
        if self._limits is not None:
            self._limits = outputs
            self._advance_owner()
        while self._limits and self.owner and not self.owner.backlog:
            if all(self.transcript.outputs[sequence] >= count for sequence, count in outputs.items()):
                return
            self._advanced.clear()
            await self._advanced.wait()

    def drop_shadow(self) -> None:
        shadow = self.shadow
        self.shadow = None
        self._limits = None
        self._advanced.set()
        self.flush()
        if shadow:
            shadow.close()
        if self.owner:
            self._advance_owner()

    def commit(self) -> None:
        """Make the shadow the owner, once its engine has adopted the request."""
        assert self.shadow is not None
        shadow = self.shadow
        self.shadow = None
        self._limits = None
        self.flush()
        self._close_owner()
        self.moves += 1
        self.moved_at = time.monotonic()
        self._set_owner(shadow)
        self._advance_owner()

    def _advance_owner(self) -> None:
        assert self.owner is not None
        try:
            self.advance(self.owner)
        except Diverged:
            self.on_failure(self.owner)

    def _set_owner(self, attempt: Attempt) -> None:
        self.owner = attempt
        self.replica_id = attempt.replica.id
        self._revision = attempt.revision
        attempt.replica.streams.add(self)
        if self._observer:
            self._observer.on_replica(attempt.replica, has_moved=self.moves > 0)

    def _close_owner(self) -> None:
        owner = self.owner
        self.owner = None
        if owner:
            owner.close()

    async def _resume(self) -> bool:
        """Continue the request on another replica, which computes the KV cache again."""
        started = time.monotonic()
        while self._may_continue():
            endpoint = await self.endpoints.failover(self._revision, self._is_eligible, started)
            if endpoint is None:
                break
            # It continues at the step that crashed, so a few isolated steps show whether it is guilty.
            shadow = self.open_shadow(endpoint, isolation=0 if self.is_suspect else None)
            await shadow.opened.wait()
            try:
                async with endpoint.engine_client(ORDERS) as client:
                    replay = messages.ReplayJournals({shadow.name: shadow.take_new_entries()})
                    diverged: list[str] = await client.ask(replay, list[str])
                    if diverged and self.shadow:
                        raise Diverged
                    recomputed: dict[str, int] = await client.ask(messages.Adopt({shadow.name: {}}), dict[str, int])
            except Diverged:
                await shadow.wait_for_blame()
                if self.shadow:
                    logger.warning("A stream cannot be resumed: %s has other weights, or another prompt.", endpoint.id)
                    self.drop_shadow()
                    return False
            except SnapserveError:
                await shadow.wait_for_blame()
            else:
                if self.shadow:
                    self.commit()
                    waited = time.monotonic() - started
                    tokens = sum(recomputed.values())
                    logger.info("Resumed a stream on %s after %.2f s, from %d tokens.", endpoint.id, waited, tokens)
                    metrics.MOVED_REQUESTS.add(1, "resumed")
                    return True
            if shadow.blame:
                started = time.monotonic()  # It has not waited for a replica, but behind other suspects.
            self._exclude(endpoint)
            self.drop_shadow()
        if self._may_continue():
            logger.warning("A stream cannot be resumed, because no replica of its weights came.")
        return False
