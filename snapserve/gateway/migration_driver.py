"""Runs the steps of a migration, in which requests move from one replica to another with their KV cache.

`migration/protocol.py` decides which step is next. A request's owner is its attempt on the source. Its shadow is its
attempt on the destination, which waits until the handover. A draft is an early copy of a block that is not final.
"""

import asyncio
import contextlib
import enum
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from snapserve import metrics
from snapserve.api.commands import Migrated
from snapserve.errors import SnapserveError, error_for
from snapserve.gateway.endpoints import Endpoint
from snapserve.gateway.request_move import RequestMove, drop_unfilled
from snapserve.gateway.stream import Stream
from snapserve.migration import engine_client, messages, plan
from snapserve.migration.kv_transfer import KVTransfer
from snapserve.migration.messages import Extent, Keys
from snapserve.migration.plan import Choice
from snapserve.migration.protocol import CopyRound, MigrationProtocol, MigrationStep
from snapserve.migration.session_messages import BLOCKS
from snapserve.rpc.messages import Event

logger = logging.getLogger("snapserve")

Result = TypeVar("Result")
_MAX_HOLD_SECONDS = 5  # Streams stand still meanwhile, so a destination that is slower than this is given up.
_MIN_HOLD_SECONDS = 1  # What has been copied is worth going a little past the deadline for.
_LAST_COPY_SECONDS = 0.5
_SOURCE_PAUSE_SECONDS = 0.25  # Longer than most handovers. After one that fails, the source goes on by itself.
_COMMAND_SECONDS = 0.005  # Until a command has reached the destination.
_RELEASE_SECONDS = 90
_REPORTED_STEPS = (MigrationStep.PREPARE, MigrationStep.COPY, MigrationStep.HOLD, MigrationStep.WARM)


class CacheCopy(enum.Enum):
    """How much of the source's prefix cache follows the requests."""

    ALL = "all"
    SHARED = "the blocks that several running requests use"
    NONE = "none"


class MigrationDriver:
    """Runs one migration."""

    def __init__(
        self,
        source: Endpoint,
        destination: Endpoint,
        streams: list[Stream],
        deadline: float,
        on_event: Callable[[Event], None] | None,
        cache: CacheCopy = CacheCopy.ALL,
        stays_until: float = 0,
    ) -> None:
        """A request that ends before `stays_until` may finish in place."""
        self._source = source
        self._destination = destination
        self._streams = streams
        self._on_event = on_event
        self._cache = cache
        self._protocol = MigrationProtocol(deadline, cache is not CacheCopy.NONE)
        self._stays_until = stays_until
        # Copying stops before the deadline, to leave time for the handover.
        self._copies_until = deadline - min(0.3 * (deadline - time.monotonic()), 3 * _LAST_COPY_SECONDS)
        self._connections = contextlib.AsyncExitStack()
        self._all_moves: list[RequestMove] = []
        self._copied: Keys = []
        self._recomputed: dict[str, int] = {}
        self._held_at = 0.0
        self._upcoming: dict[bytes, int] | None = None
        """The free blocks that the source will fill next. Set once drafts are sent."""
        self._filled: dict[bytes, int] = {}
        """The tokens in each block that is not full."""
        self._report = Migrated(source.id, destination.id)

    @property
    def _moves(self) -> list[RequestMove]:
        """The requests that are still being migrated."""
        return [move for move in self._all_moves if move.is_active]

    @property
    def _block_lists(self) -> int:
        """How many lists of blocks are growing: one for each sequence and cache group."""
        return sum(max(sum(map(bool, kv.keys)), 1) for move in self._moves for kv in move.kv.values())

    @property
    def _drafts(self) -> dict[bytes, int]:
        return {key: block for move in self._moves if move.is_copied for key, block in move.drafts.items()}

    async def run(self) -> Migrated:
        """Migrate the requests. If this raises before the commit, the source has gone on as if nothing had happened."""
        protocol = self._protocol
        started = time.monotonic()
        failure = None
        while protocol.step is not MigrationStep.DONE:
            step = protocol.step
            if self._on_event and step in _REPORTED_STEPS:
                self._on_event(Event(step.value, self._source.id))
            try:
                async with asyncio.timeout(self._timeout_for(step)):
                    copied = await STEPS[step](self)
                protocol.succeeded(time.monotonic(), copied)
                if copied:
                    logger.info("Round %d of the migration of %s: %s.", protocol.rounds, self._source.id, copied)
            except (Exception, asyncio.CancelledError) as error:
                logger.info("The migration of %s failed while %s: %r", self._source.id, step.value, error)
                failure = failure or (step, error)
                protocol.failed()
        is_cancelled = failure is not None and isinstance(failure[1], asyncio.CancelledError)
        self._record_metrics(has_failed=failure is not None and not is_cancelled)
        if failure and (is_cancelled or not protocol.has_committed):
            raise self._explained(*failure)
        self._report.paths = self._transfer.paths_taken
        self._report.host_memory_because = self._transfer.host_memory_because
        self._report.rounds = protocol.rounds
        self._report.seconds = round(time.monotonic() - started, 3)
        return self._report

    def _record_metrics(self, has_failed: bool) -> None:
        report = self._report
        if has_failed and not self._protocol.has_committed:
            metrics.FAILURES.add(1, "migration")
        if report.requests:
            metrics.PAUSE_SECONDS.add(report.pause_ms / 1000)
            recomputed = report.recomputed_requests
            metrics.MOVED_REQUESTS.add_all({("copied",): report.requests - recomputed, ("recomputed",): recomputed})
        # Another host's node counts what it gets.
        size = report.bytes + report.cache_bytes
        if size and not self._transfer.destination.is_remote:
            metrics.RECEIVED_BYTES.add(size, "kv", "local")

    def _timeout_for(self, step: MigrationStep) -> float:
        left = self._protocol.deadline - time.monotonic()
        if step in (MigrationStep.HOLD, MigrationStep.ADOPT, MigrationStep.COMMIT, MigrationStep.UNDO):
            return min(max(left, _MIN_HOLD_SECONDS), _MAX_HOLD_SECONDS)
        return _RELEASE_SECONDS if step is MigrationStep.RELEASE else left

    def _explained(self, step: MigrationStep, error: BaseException) -> BaseException:
        if not isinstance(error, SnapserveError | TimeoutError):
            return error
        cause = str(error).rstrip(".") or f"it was not done {step.value} in time"
        text = f"{self._source.id} was not migrated to {self._destination.id}: {cause}. Its requests go on."
        return error_for(getattr(error, "exit_code", 1), text)

    async def _prepare(self) -> None:
        """Connect to both engines, and send each request to the destination, where it waits."""
        source = await self._connections.enter_async_context(self._source.engine_client(BLOCKS))
        destination = await self._connections.enter_async_context(self._destination.engine_client(BLOCKS))
        if not self._destination.is_reachable:
            raise SnapserveError("that replica has stopped serving")
        # The source first, as every gateway does, or two could each hold one engine and wait for the other.
        self._transfer = KVTransfer(source, destination, await source.describe(), await destination.describe())
        self._report.recomputed_because = self._transfer.unsupported_reason
        if not (self._transfer.unsupported_reason or self._transfer.sends_unfilled):
            self._report.recomputed_because = "with this KV layout, only full blocks can be sent"
        for stream in self._streams:
            if stream.owner and stream.owner.replica is self._source and stream.transcript.is_movable:
                self._destination.running += 1
                self._all_moves.append(RequestMove(stream, stream.owner, stream.open_shadow(self._destination)))
                await asyncio.sleep(0.001)  # All at once would stall the gateway.
        for move in self._all_moves:
            await move.shadow.opened.wait()

    async def _copy(self) -> CopyRound:
        """Run one round of copying, while the source goes on decoding."""
        transfer = self._transfer
        started = time.monotonic()
        had_drafts = self._upcoming is not None
        async with _concurrently(self._replay_journals()), _concurrently(self._list_upcoming_blocks()) as upcoming:
            blocks = await self._list_new_blocks()
            drafts: dict[bytes, int] = {}
            # Drafts go once little else is left. The last copy is then a few tokens, and not a block for each sequence.
            if transfer.destination.is_remote and self._drafts and len(blocks) <= self._block_lists:
                drafts = self._drafts
                # The source may have begun to fill an upcoming block between its two replies.
                self._upcoming = {k: b for k, b in (await upcoming).items() if b not in (blocks | drafts).values()}
                drafts |= self._upcoming
                self._filled |= dict.fromkeys(self._upcoming, 0)
            await transfer.reserve(blocks | drafts, drafts=drafts, filled=self._filled)
            copied = await transfer.measure(self._copies_until)
            self._plan_requests()
            copied += await transfer.copy(self._copies_until)
        await self._send_adopt(copied, is_dry_run=True)
        full = len(blocks.keys() & copied)
        return CopyRound(
            full, self._block_lists, time.monotonic() - started, sent_first_drafts=bool(drafts) and not had_drafts
        )

    async def _list_upcoming_blocks(self) -> dict[bytes, int]:
        transfer = self._transfer
        if not transfer.destination.is_remote:
            return {}
        return await transfer.source.ask(messages.ListUpcomingBlocks(), dict[bytes, int])

    def _plan_requests(self) -> None:
        """Decide for each request whether it is copied, recomputed, or left to finish on the source."""
        transfer = self._transfer
        moves = [move for move in self._moves if move.is_copied]
        now = time.monotonic()
        loads = []
        for move in moves:
            tokens = sum(kv.tokens for kv in move.kv.values())
            keys = move.keys
            growth = move.stream.tokens_per_second * transfer.block_size * len(keys) / max(tokens, 1)
            pending_bytes = transfer.block_size * len(transfer.pending.keys() & keys)
            loads.append(plan.Load(pending_bytes, growth, move.stream.ends_in))
        choices = plan.choose(loads, transfer.rate, max(self._copies_until - now, 0), self._stays_until - now)
        for move, choice in zip(moves, choices, strict=True):
            if choice is Choice.FINISH:
                move.stream.drop_shadow()
            elif choice is Choice.RECOMPUTE:
                move.is_copied = False
                self._report.recomputed_because = "the link was too slow for the deadline"
        wanted = {key for move in self._moves if move.is_copied for key in (*move.keys, *move.drafts)}
        wanted.update(self._upcoming or ())
        transfer.pending = {key: block for key, block in transfer.pending.items() if key in wanted}

    async def _hold(self) -> None:
        """Pause the requests on the source, and copy their last blocks."""
        transfer = self._transfer
        transfer.is_urgent = True
        for move in self._moves:
            move.stream.hold()
        # The source answers between two steps, and the next is under way. Both still reach the clients.
        blocks = await self._list_new_blocks(pause=self._pause_seconds)
        drafts = self._drafts
        blocks |= drafts
        async with _concurrently(self._list_last_blocks()) as last:
            await transfer.reserve(blocks, drafts=drafts, filled=self._filled)
            async with _concurrently(self._replay_journals()):
                self._copied = await transfer.copy(time.monotonic() + _LAST_COPY_SECONDS, waits=True)
                unforeseen = {key: block for key, block in (await last).items() if key not in blocks}
                if unforeseen:
                    await transfer.reserve(unforeseen, filled=self._filled)
                    # Without its recurrent state, a request is recomputed from its first token.
                    seconds = _MAX_HOLD_SECONDS / 2 if transfer.has_recurrent_state else _LAST_COPY_SECONDS
                    self._copied += await transfer.copy(time.monotonic() + seconds, waits=transfer.has_recurrent_state)
        if transfer.has_recurrent_state:
            for move, found in (await self._ask_for_extents(is_last=True, pause=self._pause_seconds)).items():
                move.drop_rewritten_states(found)

    @property
    def _pause_seconds(self) -> float:
        return _MAX_HOLD_SECONDS if self._transfer.has_recurrent_state else _SOURCE_PAUSE_SECONDS

    async def _list_last_blocks(self) -> dict[bytes, int]:
        async with _concurrently(self._advance_streams()):
            blocks = await self._list_new_blocks(is_last=True, pause=self._pause_seconds)
        self._held_at = time.monotonic()
        # Sent now, the last step would slow the last copy, and leave the clients one long gap in place of two short.
        for move in self._moves:
            move.stream.withhold()
        await self._advance_streams()
        return blocks

    async def _advance_streams(self) -> None:
        """Let each stream advance to the output that the source last reported."""
        await asyncio.gather(*(move.stream.advance_to(move.outputs) for move in self._moves))

    async def _replay_journals(self) -> None:
        """Send the new journal entries to the destination, and give up on requests that it cannot replay."""
        journals = {move.shadow.name: move.shadow.take_new_entries() for move in self._moves}
        lost: list[str] = await self._transfer.destination.ask(messages.ReplayJournals(journals), list[str])
        for move in self._moves:
            if move.shadow.name in lost or not move.stream.transcript.is_movable:
                move.stream.drop_shadow()

    async def _ask_for_extents(self, is_last: bool, pause: float) -> dict[RequestMove, dict[str, Extent]]:
        moves = [move for move in self._moves if move.is_copied]
        if self._transfer.unsupported_reason or not moves:
            return {}
        known = {move.owner.name: move.count_known_keys() for move in moves}
        found: dict[str, dict[str, Extent]] = await self._transfer.source.ask(
            messages.ListBlocks(known, is_last, pause), dict[str, dict[str, Extent]]
        )
        return {move: found.get(move.owner.name, {}) for move in moves}

    async def _list_new_blocks(self, is_last: bool = False, pause: float = 0) -> dict[bytes, int]:
        """Ask the source for the blocks that have been filled since the last call. The source holds them."""
        blocks: dict[bytes, int] = {}
        for move, found in (await self._ask_for_extents(is_last, pause)).items():
            for extent in found.values():
                if not self._transfer.sends_unfilled:
                    drop_unfilled(extent)
                self._filled |= extent.filled
                blocks |= extent.blocks
            move.extend(found)
        return blocks

    async def _adopt(self) -> None:
        """Have the destination start to decode the requests."""
        for move in self._moves:
            if move.owner.has_ended or not move.stream.transcript.is_movable:
                move.stream.drop_shadow()
        async with _concurrently(self._send_adopt(self._copied, is_dry_run=False)) as adopting:
            await asyncio.wait([adopting], timeout=_COMMAND_SECONDS)
            for move in self._moves:
                move.stream.flush()
        self._recomputed = adopting.result()

    async def _send_adopt(self, copied: Keys, is_dry_run: bool) -> dict[str, int]:
        """Send `Adopt`. Returns, for each request, how many tokens the destination must recompute."""
        command = messages.Adopt({move.shadow.name: move.take_new_keys() for move in self._moves}, copied, is_dry_run)
        if not is_dry_run:
            command.journals = {move.shadow.name: move.shadow.take_new_entries() for move in self._moves}
        return await self._transfer.destination.ask(command, dict[str, int])

    async def _commit(self) -> None:
        """Switch each adopted request's stream to the destination."""
        report = self._report
        for move in self._moves:
            if move.shadow.name in self._recomputed:
                move.stream.commit()
                report.requests += 1
                if tokens := self._recomputed[move.shadow.name]:
                    report.recomputed_requests += 1
                    report.recomputed_tokens += tokens
        await self._undo()
        report.pause_ms = round(1000 * (time.monotonic() - self._held_at), 1) if report.requests else 0
        report.left = self._source.running
        report.bytes = self._transfer.bytes_moved
        reason = report.recomputed_because or "the source had dropped their KV cache, or it was not all their state"
        report.recomputed_because = reason if report.recomputed_tokens else None

    async def _warm(self) -> None:
        """Copy the source's prefix cache, the most recently used blocks first, while there is time and room."""
        transfer = self._transfer
        transfer.is_urgent = False
        if transfer.unsupported_reason:
            return
        keys: Keys = await transfer.source.ask(messages.ListCachedKeys(self._cache is CacheCopy.SHARED), Keys)
        keys = await transfer.destination.ask(messages.ListMissingKeys(keys), Keys)
        await self._release_blocks(cold=False)
        bytes_before = transfer.bytes_moved
        while keys:
            batch = keys[: transfer.max_batch]
            keys = keys[transfer.max_batch :]
            blocks = await engine_client.hold(transfer.source, batch)
            has_room = await transfer.reserve(blocks, without_evicting=True)
            copied = await transfer.copy(self._copies_until)
            await transfer.destination.ask(messages.Publish(copied), None)
            is_out_of_time = bool(transfer.pending)
            self._report.cache_bytes = transfer.bytes_moved - bytes_before
            await self._release_blocks(cold=True)
            if is_out_of_time or not has_room:
                break
        if self._cache is CacheCopy.ALL:
            self._destination.prefixes.add_copied(self._source.prefixes)

    async def _release_blocks(self, cold: bool) -> None:
        self._transfer.pending = {}
        await asyncio.gather(self._transfer.source.release(cold), self._transfer.destination.release(cold))

    async def _undo(self) -> None:
        for move in self._moves:
            move.stream.drop_shadow()

    async def _release(self) -> None:
        await self._connections.aclose()


@contextlib.asynccontextmanager
async def _concurrently(work: Awaitable[Result]) -> AsyncIterator["asyncio.Future[Result]"]:
    """Run `work` beside the body of the `with`, and wait for it at the end. It is cancelled if the body fails."""
    task = asyncio.ensure_future(work)
    try:
        yield task
        await task
    finally:
        task.cancel()


STEPS: dict[MigrationStep, Callable[[MigrationDriver], Awaitable[CopyRound | None]]] = {
    MigrationStep.PREPARE: MigrationDriver._prepare,
    MigrationStep.COPY: MigrationDriver._copy,
    MigrationStep.HOLD: MigrationDriver._hold,
    MigrationStep.ADOPT: MigrationDriver._adopt,
    MigrationStep.COMMIT: MigrationDriver._commit,
    MigrationStep.WARM: MigrationDriver._warm,
    MigrationStep.UNDO: MigrationDriver._undo,
    MigrationStep.RELEASE: MigrationDriver._release,
}
