"""Sharing a pull's chunks out among all their holders. No I/O.

Each lane takes the lowest chunk whenever it has room. So a holder's share follows its speed, and chunks come in order.
A slow lane would leave gaps in that order. Other holders are asked for its chunks too, and it goes on from the
image's end, where nobody waits yet. The first copy of a chunk to arrive counts.
"""

import bisect
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from snapserve.multicast.schedule import TRIES, Lane, Upstream

SLOW_AFTER_RUNS = 8
"""A lane is slow once other holders have sent this many of its runs for each open lane while it sent no chunk."""
MOST_OUTSTANDING = 512
"""Chunks that are asked for at once. The lanes get equal parts of this, rounded up to whole runs."""
# A holder that keeps refusing costs CPU time or bandwidth, so it is paused. It may well have later chunks.
LACKING_IN_A_ROW = 32
LACKING_PAUSE_SECONDS = 1.0
DAMAGED_IN_A_ROW = 4
DAMAGED_PAUSE_SECONDS = 10.0

_Refusers = frozenset[Upstream]
"""The holders that are not asked for a chunk again."""
_NOBODY: _Refusers = frozenset()


@dataclass
class _HolderState:
    sent: int = 0
    lacking_in_a_row: int = 0
    damaged_in_a_row: int = 0
    paused_until: float = float("-inf")


@dataclass(eq=False)
class _LaneState:
    lane: Lane
    waiting_since: int = 0
    """How many bytes the other holders had sent when this lane began to wait for its next chunk."""
    was_late: bool = False
    """Whether its last chunk was."""
    outstanding: set[int] = field(default_factory=set)

    @property
    def upstream(self) -> Upstream:
        return self.lane.upstream


class PullSchedule:
    """A `Schedule` that uses every upstream at once."""

    def __init__(self, chunks: Iterable[int], sizes: Sequence[int], clock: Callable[[], float]) -> None:
        self.upstreams: list[Upstream] = []
        self._sizes = sizes
        self._clock = clock
        self._sent = 0
        self._holders: defaultdict[Upstream, _HolderState] = defaultdict(_HolderState)
        self._lanes: dict[Lane, _LaneState] = {}
        # A needed chunk is either in a queue or asked for. Each queue is sorted, and none is empty.
        # There is one for each set of refusers, so that a holder need not search past what it has refused.
        self._queues: dict[_Refusers, deque[int]] = {}
        self._asked: dict[int, list[_LaneState]] = {}
        self._refusers: dict[int, _Refusers] = {}
        self._damaged_copies = Counter[tuple[int, Upstream]]()
        if needed := deque(sorted(chunks)):
            self._queues[_NOBODY] = needed

    def add(self, chunk: int) -> None:
        queue = self._queues.setdefault(self._refusers.get(chunk, _NOBODY), deque())
        bisect.insort(queue, chunk)

    def take(self, lane: Lane) -> int | None:
        state = self._lanes.get(lane)
        if state is None:
            state = self._lanes[lane] = _LaneState(lane)
        if not state.outstanding:
            state.waiting_since = self._sent_by_others(state)
        elif len(state.outstanding) >= MOST_OUTSTANDING // len(self._lanes):
            return None
        chunk = self._take_last(state.upstream) if self._is_slow(state) else self._take_first(state.upstream)
        if chunk is None and not state.outstanding:
            chunk = self._chunk_to_race_for(state.upstream)
        if chunk is not None:
            self._expect(state, chunk)
        return chunk

    def take_also(self, lane: Lane, chunk: int) -> bool:
        state = self._lanes[lane]
        queue = self._queues.get(_NOBODY)
        if not queue or queue[0] != chunk or self._is_slow(state) or self._is_paused(state.upstream):
            return False
        self._expect(state, self._dequeue(_NOBODY, deque.popleft))
        return True

    def _expect(self, state: _LaneState, chunk: int) -> None:
        state.outstanding.add(chunk)
        self._asked.setdefault(chunk, []).append(state)

    def arrived(self, lane: Lane, chunk: int) -> bool:
        state = self._lanes[lane]
        state.outstanding.remove(chunk)
        state.was_late = self._is_late(state)
        state.waiting_since = self._sent_by_others(state)
        holder = self._holders[state.upstream]
        holder.lacking_in_a_row = 0
        holder.damaged_in_a_row = 0
        holder.sent += self._sizes[chunk]
        self._sent += self._sizes[chunk]
        return self._asked.pop(chunk, None) is not None

    def lacking(self, lane: Lane, chunk: int) -> None:
        self._refuse(chunk, lane.upstream)
        self._give_up(self._lanes[lane], chunk)
        holder = self._holders[lane.upstream]
        holder.lacking_in_a_row += 1
        if holder.lacking_in_a_row >= LACKING_IN_A_ROW:
            holder.lacking_in_a_row = 0
            holder.paused_until = self._clock() + LACKING_PAUSE_SECONDS

    def damaged(self, lane: Lane, chunk: int) -> None:
        self._damaged_copies[chunk, lane.upstream] += 1
        if self._damaged_copies[chunk, lane.upstream] >= TRIES:
            self._refuse(chunk, lane.upstream)
        self._give_up(self._lanes[lane], chunk)
        holder = self._holders[lane.upstream]
        holder.damaged_in_a_row += 1
        if holder.damaged_in_a_row >= DAMAGED_IN_A_ROW:
            holder.paused_until = self._clock() + DAMAGED_PAUSE_SECONDS

    def closed(self, lane: Lane, unanswered: Iterable[int]) -> None:
        if state := self._lanes.pop(lane, None):
            for chunk in unanswered:
                self._give_up(state, chunk)

    def in_demand(self) -> set[Upstream]:
        return {
            upstream
            for upstream in self.upstreams
            if self._queues_for(upstream) or self._chunk_to_race_for(upstream) is not None
        }

    def unavailable(self) -> int | None:
        return next((queue[0] for refusers, queue in self._queues.items() if refusers.issuperset(self.upstreams)), None)

    def _take_first(self, upstream: Upstream) -> int | None:
        """The lowest chunk that nobody is asked for, or that only slow lanes are."""
        overdue = min(self._overdue(upstream), default=None)
        refusers = min(self._queues_for(upstream), key=lambda each: self._queues[each][0], default=None)
        if refusers is None or (overdue is not None and overdue < self._queues[refusers][0]):
            return overdue
        return self._dequeue(refusers, deque.popleft)

    def _take_last(self, upstream: Upstream) -> int | None:
        refusers = max(self._queues_for(upstream), key=lambda each: self._queues[each][-1], default=None)
        return None if refusers is None else self._dequeue(refusers, deque.pop)

    def _dequeue(self, refusers: _Refusers, pop: Callable[[deque[int]], int]) -> int:
        chunk = pop(self._queues[refusers])
        if not self._queues[refusers]:
            del self._queues[refusers]
        return chunk

    def _queues_for(self, upstream: Upstream) -> list[_Refusers]:
        return [refusers for refusers in self._queues if self._may_ask(upstream, refusers)]

    def _overdue(self, upstream: Upstream) -> list[int]:
        slow = {state for state in self._lanes.values() if self._is_slow(state)}
        return [
            chunk
            for state in slow
            for chunk in state.outstanding
            if self._may_ask_too(upstream, chunk) and slow.issuperset(self._asked[chunk])
        ]

    def _chunk_to_race_for(self, upstream: Upstream) -> int | None:
        """Another holder's chunk for a lane that has nothing else to do, so that the end waits for no slow holder.

        The highest is best, because its holder is the least likely to have begun it.
        """
        chunks = [chunk for chunk in self._asked if self._may_ask_too(upstream, chunk)]
        return min(chunks, key=lambda chunk: (len(self._asked[chunk]), -chunk), default=None)

    def _may_ask_too(self, upstream: Upstream, chunk: int) -> bool:
        """Whether a chunk is still awaited from other holders, and this one may be asked as well."""
        asked = self._asked.get(chunk)
        if not asked or any(state.upstream == upstream for state in asked):
            return False
        return self._may_ask(upstream, self._refusers.get(chunk, _NOBODY))

    def _may_ask(self, upstream: Upstream, refusers: _Refusers) -> bool:
        """A paused holder is asked only for what no other can give."""
        if upstream in refusers:
            return False
        if not self._is_paused(upstream):
            return True
        return all(other in refusers or self._is_paused(other) for other in self.upstreams)

    def _is_paused(self, upstream: Upstream) -> bool:
        return self._clock() < self._holders[upstream].paused_until

    def _is_slow(self, state: _LaneState) -> bool:
        return state.was_late or self._is_late(state)

    def _is_late(self, state: _LaneState) -> bool:
        # Bytes stand in for time. So no speed is slow in itself, and a full disk or a busy CPU here blames nobody.
        allowed = SLOW_AFTER_RUNS * state.lane.run_size * len(self._lanes)
        return self._sent_by_others(state) - state.waiting_since > allowed

    def _sent_by_others(self, state: _LaneState) -> int:
        return self._sent - self._holders[state.upstream].sent

    def _refuse(self, chunk: int, upstream: Upstream) -> None:
        self._refusers[chunk] = self._refusers.get(chunk, _NOBODY) | {upstream}

    def _give_up(self, state: _LaneState, chunk: int) -> None:
        """Stop expecting a chunk on a lane. It is queued again unless it has come, or may come, on another."""
        state.outstanding.remove(chunk)
        if asked := self._asked.get(chunk):
            asked.remove(state)
            if not asked:
                del self._asked[chunk]
                self.add(chunk)
