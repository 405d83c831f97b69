"""The scheduler's side of a migration: the KV blocks that are held for it, and the requests that wait for theirs."""

import functools
import math
from typing import Any

from snapserve.errors import SnapserveError
from snapserve.migration import block_keys, messages
from snapserve.migration.block_keys import NOT_NEEDED
from snapserve.migration.messages import Extent, Keys, Kv
from snapserve_vllm.arrival import Arrival
from snapserve_vllm.upstream_scheduler import Block, CacheGroup, Request, Scheduler

_STEPS_AHEAD = 8


class Blocks:
    """Handles a migration's commands in the engine's core, between two steps."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._held: dict[bytes, Block] = {}
        self._unfilled: set[bytes] = set()
        self._arrivals: dict[str, Arrival] = {}

    def handle(self, command: messages.SchedulerCommand) -> object:
        match command:
            case messages.Describe():
                return messages.Layout([], {}, self._scheduler.unsupported_reason, self._scheduler.has_recurrent_state)
            case messages.Park():
                self._scheduler.parked[command.request] = None
            case messages.ListRequestBlocks():
                return self._list_blocks(command)
            case messages.ListUpcomingBlocks():
                return self._list_upcoming_blocks()
            case messages.ListMissingKeys():
                return [key for key in command.keys if not self._cached(key)]
            case messages.Freeze():
                return self._freeze() if self._scheduler.has_prefix_cache else None
            case messages.ResetPrefixCache():
                return self._scheduler.forget()
            case messages.ListCachedKeys():
                hashes = self._scheduler.shared_hashes() if command.only_shared else self._scheduler.idle_hashes()
                return list(map(block_keys.hashed, hashes))
            case messages.ReadLoad():
                return self._scheduler.load()
            case messages.Hold():
                in_flight = self._scheduler.blocks_in_flight()
                return [self._hold_if_final(key, in_flight) for key in command.keys]
            case messages.Reserve():
                return self._reserve(command.keys, command.without_evicting, command.over)
            case messages.Publish():
                self._publish(command.keys)
            case messages.AdoptRequests():
                self._publish(command.copied)
                return {name: self._adopt(name, *rest, command.is_dry_run) for name, rest in command.requests.items()}
            case messages.Release():
                keys = [key for key in (self._held if command.keys is None else command.keys) if key in self._held]
                self._scheduler.release([self._held.pop(key) for key in keys], command.cold)
                self._unfilled.difference_update(keys)
                self._arrivals.clear()
                self._scheduler.pause.set([], 0)
        return None

    def _hold(self, key: bytes, block: Block) -> int:
        if key not in self._held:
            self._scheduler.hold([block])
            self._held[key] = block
        return self._scheduler.number(self._held[key])

    def _cached(self, key: bytes) -> Block | None:
        block_hash = block_keys.hash_of(key)
        return self._scheduler.cached(block_hash) if block_hash else None

    def _hold_if_final(self, key: bytes, in_flight: set[int]) -> int | None:
        """Hold a cached block unless it may still be written. A block in use has its hash before its content."""
        scheduler = self._scheduler
        if key in self._held:
            return scheduler.number(self._held[key])
        block = self._cached(key)
        if block is None or scheduler.number(block) in in_flight:
            return None
        is_recurrent = scheduler.groups[block_keys.group_of(key)].is_recurrent
        return self._hold(key, block) if scheduler.is_idle(block) or not is_recurrent else None

    def _freeze(self) -> Keys:
        """Hold every full block, and return their keys with the next to be overwritten first."""
        scheduler = self._scheduler
        idle = list(map(block_keys.hashed, scheduler.idle_hashes()))[::-1]
        in_use = []
        in_flight = scheduler.blocks_in_flight()
        # Decoding must find blocks until the first are given back, so in a full cache the coldest few are not held.
        needed = 2 * len(scheduler.groups) * scheduler.request_count + 1
        for key in idle[needed - scheduler.free_count(uncached_up_to=needed) :]:
            self._hold_if_final(key, in_flight)
        for request in scheduler.requests:
            own = []
            for group in scheduler.groups:
                blocks = group.blocks(request)
                for position in group.final_positions(request, scheduler.written(request)):
                    block = blocks[position]
                    block_hash = group.block_hash(request, position)
                    if block and block_hash and scheduler.number(block) not in in_flight:
                        own.append(block_keys.hashed(block_hash))
                        self._hold(own[-1], block)
            in_use += sorted(own, key=block_keys.tokens_of, reverse=True)
        return list(dict.fromkeys(idle + in_use))

    def _list_upcoming_blocks(self) -> dict[bytes, int]:
        scheduler = self._scheduler
        blocks_a_step = sum(1 / group.block_size for group in scheduler.groups if not group.is_recurrent)
        count = math.ceil(scheduler.request_count * _STEPS_AHEAD * blocks_a_step)
        return {block_keys.unhashed(0, 0, str(n)): n for n in map(scheduler.number, scheduler.upcoming(count))}

    def _list_blocks(self, command: messages.ListRequestBlocks) -> dict[str, Extent] | None:
        scheduler = self._scheduler
        if command.pause:
            scheduler.pause.set(command.known, command.pause)
        requests = {name: request for name in command.known if (request := scheduler.running(name))}
        # A step that is under way rewrites recurrent state, and may be copying a request's last block.
        must_wait = command.is_last and (scheduler.has_recurrent_state or scheduler.shares_unfilled_blocks)
        has_step_left = (scheduler.is_in_flight(each) or scheduler.pause.needs_step(each) for each in requests.values())
        if must_wait and any(has_step_left):
            return None
        in_flight = scheduler.blocks_in_flight()
        return {name: self._extent(name, request, command, in_flight) for name, request in requests.items()}

    def _extent(self, name: str, request: Request, command: messages.ListRequestBlocks, in_flight: set[int]) -> Extent:
        """Hold and list a request's blocks after the known ones."""
        scheduler = self._scheduler
        known = command.known[name] or [0] * len(scheduler.groups)
        written = self._final_tokens(request, known, in_flight)
        if command.is_last:
            final = written
            ahead = 0
        else:
            final = max(written - scheduler.lookahead, 0)
            ahead = (scheduler.started(request) or 0) if command.pause else written
        extent = Extent(scheduler.outputs(request), final, [], {})
        for group, first in zip(scheduler.groups, known, strict=True):
            keys: Keys = []
            extent.keys.append(keys)
            if not group.is_recurrent:
                tokens = final if command.is_last else final - final % group.block_size
                keys += self._hold_range(name, request, group, first, tokens, extent.blocks, extent.filled)
                self._hold_range(name, request, group, first + len(keys), ahead, extent.drafts, extent.filled)
            elif command.is_last and final and (block := group.blocks(request)[group.needed(final).start]):
                extent.states.append(block_keys.unhashed(group.number, final, name))
                extent.blocks[extent.states[-1]] = self._hold(extent.states[-1], block)
        return extent

    def _final_tokens(self, request: Request, known: list[int], in_flight: set[int]) -> int:
        """How many of the request's tokens have their KV in memory. It may have hit blocks that are being written."""
        scheduler = self._scheduler
        tokens = scheduler.written(request)
        if scheduler.is_in_flight(request):
            for group, first in zip(scheduler.groups, known, strict=True):
                for position, block in enumerate(group.blocks(request, first), first):
                    if block and position < tokens // group.block_size and scheduler.number(block) in in_flight:
                        tokens = position * group.block_size
        return tokens

    def _hold_range(
        self,
        name: str,
        request: Request,
        group: CacheGroup,
        first: int,
        tokens: int,
        held: dict[bytes, int],
        filled: dict[bytes, int],
    ) -> Keys:
        """Hold a group's blocks from position `first` up to so many tokens, and add them to `held` and `filled`."""
        keys = []
        needed = group.needed(tokens)
        for position, block in zip(range(first, needed.stop), group.blocks(request, first), strict=False):
            if block is None or position not in needed:
                keys.append(NOT_NEEDED)
                continue
            end = min(tokens, (position + 1) * group.block_size)
            block_hash = None if end % group.block_size else group.block_hash(request, position)
            key = block_keys.hashed(block_hash) if block_hash else block_keys.unhashed(group.number, end, name)
            keys.append(key)
            held[key] = self._hold(key, block)
            if end % group.block_size:
                filled[key] = end % group.block_size
        return keys

    def _reserve(self, keys: Keys, without_evicting: bool, over: dict[bytes, bytes]) -> list[int | None]:
        """Allocate a block for each key that is not here. See `messages.Reserve`."""
        scheduler = self._scheduler
        drafted = {}
        for key in keys:
            if block := self._cached(key):
                self._hold(key, block)
            elif key not in self._held and key in over:
                drafted[key] = self._held.pop(over[key])
                self._held[key] = drafted[key]
                self._unfilled.add(key)
        missing = [key for key in dict.fromkeys(keys) if key not in self._held]
        # Each request must still find blocks for its next token.
        room = max(scheduler.free_count() - len(scheduler.groups) * scheduler.request_count, 0)
        if without_evicting:
            missing = missing[: min(room, scheduler.free_count(uncached_up_to=len(missing) + 1))]
        elif len(missing) > room:
            raise SnapserveError(f"its KV cache has room for {room} more blocks, and {len(missing)} are needed")
        reserved = drafted | dict(zip(missing, scheduler.allocate(len(missing)), strict=True))
        self._held |= reserved
        self._unfilled |= reserved.keys()
        end = next((at for at, key in enumerate(keys) if key not in self._held), len(keys))
        return [scheduler.number(reserved[key]) if key in reserved else None for key in keys[:end]]

    def _publish(self, keys: Keys) -> None:
        for key in keys:
            self._unfilled.remove(key)
            if block_hash := block_keys.hash_of(key):
                self._scheduler.cache(block_hash, self._held[key])

    def _arrived(self, key: bytes) -> Block | None:
        return None if key in self._unfilled else self._held.get(key)

    def _adopt(self, name: str, outputs: list[int], kv: Kv | None, is_dry_run: bool) -> int:
        """Start a parked request on the blocks that have arrived. Returns how many tokens it must recompute."""
        scheduler = self._scheduler
        arrival = self._arrivals.pop(name, None) or Arrival(scheduler.groups)
        request = scheduler.parked.get(name) if is_dry_run else scheduler.parked.pop(name, None)
        if request is None:
            return 0
        length = scheduler.append_outputs(request, outputs)
        # The source may have been further than the journal. The last token is always computed here.
        tokens = min(kv.tokens if kv else 0, length - 1)
        arrival.add(kv or Kv())
        arrival.match(request, tokens, self._arrived)
        if is_dry_run:
            self._arrivals[name] = arrival
            return 0
        kept = arrival.usable_tokens(tokens)
        scheduler.start(request, arrival.blocks_for(kept), kept)
        return (length - 1 if scheduler.outputs(request) else tokens) - kept


@functools.cache
def _blocks_of(scheduler: Any) -> Blocks:
    return Blocks(Scheduler(scheduler))


def handle_command(scheduler: Any, data: bytes) -> bytes:
    """Handle an encoded command. If it raises, vLLM passes the error to the API server, and the engine lives on."""
    return messages.encode(_blocks_of(scheduler).handle(messages.decode(data, messages.SchedulerCommand)))
