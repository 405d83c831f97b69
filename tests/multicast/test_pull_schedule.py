"""A pull's schedule, against simulated holders and a simulated clock."""

import random
from collections import Counter, deque
from dataclasses import dataclass, field

import pytest

from snapserve.multicast import pull_schedule
from snapserve.multicast.pull_schedule import PullSchedule
from snapserve.snapshot.manifest import CHUNK

DEPTH = 4
NEVER = float("inf")


@dataclass(eq=False)
class Holder:
    """A holder and its one lane."""

    speed: float
    """In chunks a second."""
    lacks: range | set = range(0)
    damages: range | set = range(0)
    dies_after: float = NEVER
    """In answers."""
    upstream: tuple = ()
    asked: deque = field(default_factory=deque)
    answers: int = 0
    answers_at: float = 0.0
    run_size: int = CHUNK

    def seconds_for(self, chunk):
        if chunk in self.lacks:
            return 0.001
        return 1 / self.speed if self.speed else NEVER


class Pull:
    def __init__(self, count, *holders):
        self.count = count
        self.now = 0.0
        self.holders = list(holders)
        for number, holder in enumerate(holders):
            holder.upstream = (f"holder{number}",)
        self.schedule = PullSchedule(range(count), [CHUNK] * count, lambda: self.now)
        self.schedule.upstreams = [holder.upstream for holder in holders]
        self.order = []
        self.served = Counter()
        self.spare_copies = 0

    def run(self, until=None):
        while len(self.order) < (until or self.count) and self.schedule.unavailable() is None:
            for holder in self.holders:
                self._ask(holder)
            holder = min((holder for holder in self.holders if holder.asked), key=lambda holder: holder.answers_at)
            assert holder.answers_at < NEVER, "it waits only for a stalled holder"
            self.now = holder.answers_at
            self._answer(holder)
        return self

    def _ask(self, holder):
        if not holder.asked and holder.upstream not in self.schedule.in_demand():
            self.schedule.closed(holder, [])
            return
        while len(holder.asked) < DEPTH and (chunk := self.schedule.take(holder)) is not None:
            if not holder.asked:
                holder.answers_at = self.now + holder.seconds_for(chunk)
            holder.asked.append(chunk)

    def _answer(self, holder):
        if holder.answers >= holder.dies_after:
            self.schedule.closed(holder, holder.asked)
            self.schedule.upstreams.remove(holder.upstream)
            self.holders.remove(holder)
            return
        chunk = holder.asked.popleft()
        holder.answers += 1
        if chunk in holder.lacks:
            self.schedule.lacking(holder, chunk)
        elif chunk in holder.damages:
            self.schedule.damaged(holder, chunk)
        elif self.schedule.arrived(holder, chunk):
            self.order.append(chunk)
            self.served[holder] += 1
        else:
            self.spare_copies += 1
        if holder.asked:
            holder.answers_at = self.now + holder.seconds_for(holder.asked[0])

    @property
    def is_whole(self):
        return sorted(self.order) == list(range(self.count))

    @property
    def longest_delay(self):
        """How many places behind its turn any chunk came."""
        return max(place - chunk for place, chunk in enumerate(self.order))


@pytest.mark.parametrize("speeds", [(100, 100, 100), (10, 30, 60), (2, 98), (100,) * 20])
def test_each_holder_serves_in_proportion_to_its_speed(speeds):
    holders = [Holder(speed) for speed in speeds]
    pull = Pull(1000, *holders).run()
    assert pull.is_whole
    for holder in holders:
        assert pull.served[holder] == pytest.approx(1000 * holder.speed / sum(speeds), abs=DEPTH + 1)
    assert pull.spare_copies <= DEPTH * len(holders)


@pytest.mark.parametrize("count", [1, 5, 1000])
@pytest.mark.parametrize("speed", [0, 0.1])
def test_a_slow_or_stalled_first_holder_leaves_no_lasting_gap(speed, count):
    fast = Holder(50)
    pull = Pull(count, Holder(speed), fast).run()
    assert pull.is_whole
    assert pull.served[fast] >= max(count - 1, 1)
    assert pull.longest_delay <= 2 * pull_schedule.SLOW_AFTER_RUNS + 2 * DEPTH


def test_a_slow_holder_works_from_the_end_until_it_recovers():
    slow = Holder(2)
    pull = Pull(1000, slow, Holder(100)).run(until=400)
    assert min(slow.asked) > 900
    slow.speed = 100
    pull.run(until=600)
    assert max(slow.asked) < 700


def test_a_single_slow_holder_is_waited_for_and_asked_once_in_order():
    holder = Holder(0.01)
    assert Pull(100, holder).run().order == list(range(100))
    assert holder.answers == 100


def test_a_slow_holder_gives_the_rest_when_the_fast_one_dies():
    slow = Holder(0.1)
    pull = Pull(200, slow, Holder(100, dies_after=120)).run()
    assert pull.is_whole
    assert pull.served[slow] == 80


@pytest.mark.parametrize("fault", ["lacks", "damages"])
def test_a_holder_that_refuses_everything_is_seldom_asked(fault):
    useless = Holder(1000, **{fault: range(1000)})
    pull = Pull(1000, useless, Holder(1000)).run()
    assert pull.is_whole
    assert useless.answers < 80
    assert pull.longest_delay <= 2 * DEPTH


def test_a_holder_that_lacks_the_beginning_serves_the_rest():
    partial = Holder(100, lacks=range(200))
    pull = Pull(1000, Holder(10), partial).run()
    assert pull.is_whole
    assert pull.served[partial] == 800


def test_a_chunk_is_unavailable_once_every_holder_has_refused_it():
    holders = [Holder(10, lacks={7}), Holder(10, damages={7})]
    assert Pull(20, *holders).run().schedule.unavailable() == 7


def test_many_holders_are_not_asked_for_much_at_once():
    pull = Pull(600, *(Holder(10) for _ in range(64))).run(until=300)
    assert sum(len(holder.asked) for holder in pull.holders) <= pull_schedule.MOST_OUTSTANDING


def test_every_chunk_is_kept_once_whatever_the_other_holders_do():
    for seed in range(60):
        chance = random.Random(seed)
        faulty = [
            Holder(
                chance.choice([0, 0.1, 5, 100]),
                lacks=set(chance.sample(range(80), chance.choice([0, 5, 75]))),
                damages=set(chance.sample(range(80), chance.choice([0, 5, 75]))),
                dies_after=chance.choice([0, 10, NEVER]),
            )
            for _ in range(3)
        ]
        assert Pull(80, *faulty, Holder(chance.choice([0.1, 100]))).run().is_whole, seed


def test_a_run_takes_only_the_chunks_that_are_next_in_line():
    first, second = Holder(1, upstream=("first",)), Holder(1, upstream=("second",))
    schedule = PullSchedule([0, 1, 2, 4], [CHUNK] * 5, lambda: 0)
    schedule.upstreams = [first.upstream, second.upstream]
    assert schedule.take(first) == 0 and schedule.take_also(first, 1)
    assert schedule.take(second) == 2 and not schedule.take_also(second, 3)
    assert not schedule.take_also(first, 2)
    schedule.closed(first, [0, 1])
    assert [schedule.take(second) for _ in range(4)] == [0, 1, 4, None]
