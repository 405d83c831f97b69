"""The parts without I/O, explored with seeded property tests."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snapserve.migration import plan, stream_messages
from snapserve.migration.plan import Choice, Load
from snapserve.migration.protocol import MAX_ROUNDS, CopyRound, MigrationProtocol, MigrationStep
from snapserve.migration.stream_messages import Began, Body, End, ResponseHead
from snapserve.migration.transcript import Diverged, ReplicaOutput, Transcript

seeded = settings(derandomize=True, database=None, max_examples=500, deadline=None)
HEAD = ResponseHead(200, [])


class World:
    """What each step does to the engines and the gateway. A step that fails may have had its effect, or not."""

    def __init__(self):
        self.owner, self.runs_on, self.has_shadow = "source", {"source"}, False
        self.holds_events = self.holds_blocks = False

    def do(self, step):
        self.has_shadow |= step is MigrationStep.PREPARE
        self.holds_events |= step is MigrationStep.HOLD
        self.holds_blocks |= step in (MigrationStep.COPY, MigrationStep.HOLD, MigrationStep.WARM)
        if step is MigrationStep.ADOPT:
            assert self.has_shadow and self.holds_events
            self.runs_on.add("destination")
        if step is MigrationStep.COMMIT:
            assert "destination" in self.runs_on
            self.owner = "destination"
        if step in (MigrationStep.COMMIT, MigrationStep.UNDO):
            self.runs_on, self.has_shadow, self.holds_events = {self.owner}, False, False
        self.holds_blocks &= step is not MigrationStep.RELEASE


@seeded
@given(st.data(), st.floats(0, 60), st.booleans())
def test_whatever_fails_each_request_ends_with_one_owner_and_nothing_held(data, deadline, warms):
    protocol, world, now, done = MigrationProtocol(deadline, warms), World(), 0, []
    while (step := protocol.step) is not MigrationStep.DONE:
        done.append(step)
        now += (seconds := data.draw(st.floats(0, 10)))
        # The gateway's own steps wait for nobody, so only the others can fail.
        is_local = step in (MigrationStep.COMMIT, MigrationStep.UNDO)
        failures = [] if is_local else ["refused", "answer lost"]
        outcome = data.draw(st.sampled_from(["done"] * 4 + failures))
        if outcome != "refused" or step is MigrationStep.RELEASE:
            world.do(step)
        if outcome == "done":
            protocol.succeeded(now, CopyRound(data.draw(st.integers(0, 999)), data.draw(st.integers(0, 9)), seconds))
        else:
            protocol.failed()
        assert world.owner in world.runs_on
    assert world.runs_on == {"destination" if protocol.has_committed else "source"} == {world.owner}
    assert not (world.has_shadow or world.holds_events or world.holds_blocks)
    assert done.count(MigrationStep.COPY) <= MAX_ROUNDS + 1 and all(
        done.count(s) <= 1 for s in MigrationStep if s is not MigrationStep.COPY
    )


@pytest.mark.parametrize(
    ("blocks", "deadline", "rounds"),
    [
        pytest.param([900, 90, 0], 99, 3, id="few are left"),
        pytest.param([900, 900], 99, 2, id="it does not converge"),
        pytest.param([900, 90, 99, 0], 99, 4, id="a short round is longer by chance"),
        pytest.param([900, 90, 90, 90, 90], 99, 5, id="short rounds do not converge"),
        pytest.param([900], 2, 1, id="no time for another"),
        pytest.param(range(900, 0, -1), 99, MAX_ROUNDS, id="bounded"),
    ],
)
def test_rounds_end(blocks, deadline, rounds):
    protocol, copied = MigrationProtocol(deadline), iter(blocks)
    protocol.succeeded(0)
    while protocol.step is MigrationStep.COPY:
        protocol.succeeded(protocol.rounds + 1, CopyRound(count := next(copied), 1, count / 900))
    assert (protocol.step, protocol.rounds) == (MigrationStep.HOLD, rounds)


def event(choice, number, created=0):
    text = f'"choices":[{{"index":9, "created":{number}'  # A client's text is never taken for a field.
    return Body(
        json.dumps({"created": created, "choices": [{"index": choice, "text": text}]}, separators=",:").encode()
    )


@seeded
@given(st.data(), st.lists(st.integers(1, 6), min_size=1, max_size=3))
def test_a_client_gets_each_event_once_and_in_order_wherever_replicas_break_off(data, lengths):
    transcript, received, replica = Transcript(), [], 0
    while End() not in received:
        # Each replica replays the journal, and goes on. It interleaves the choices in its own way.
        order = data.draw(st.permutations([choice for choice, length in enumerate(lengths) for _ in range(length)]))
        frames = [*(Began(str(choice), b"") for choice in range(len(lengths))), HEAD]
        for at, choice in enumerate(order):
            if (number := order[:at].count(choice)) >= transcript.outputs.get(str(choice), 0):
                frames.append(stream_messages.Step(str(choice), (number,)))
            frames.append(event(choice, number, created=replica))
        frames += [Body(b"[DONE]"), End()]
        leg, replica = ReplicaOutput(), replica + 1
        takes_over = data.draw(st.integers(0, len(frames)))
        for at, frame in enumerate(frames[: data.draw(st.integers(0, len(frames))) if replica < 5 else None]):
            leg.backlog.append(frame)
            sent = transcript.advance(leg, is_owner=at >= takes_over)
            assert at >= takes_over or not sent
            received += sent
        received += transcript.advance(leg, is_owner=True)
    head, *events, last, end = received
    assert (head, last, end) == (HEAD, Body(b"[DONE]"), End())
    (created,) = {json.loads(each.data)["created"] for each in events}
    for choice, length in enumerate(lengths):
        own = [each for each in events if json.loads(each.data)["choices"][0]["index"] == choice]
        assert own == [event(choice, number, created) for number in range(length)]
        assert transcript.outputs[str(choice)] == length


@seeded
@given(st.data(), st.integers(1, 12))
def test_tokens_that_took_the_shortcut_are_not_repeated_by_the_next_replica(data, length):
    transcript, first, second = Transcript(), ReplicaOutput(), ReplicaOutput()
    steps = [stream_messages.Step("0", (number,) * data.draw(st.integers(1, 3))) for number in range(length)]
    breaks_at = data.draw(st.integers(1, length))
    first.backlog += [Began("0", b""), steps[0], event(0, 0)]
    received = transcript.advance(first, is_owner=True)
    for number in range(1, breaks_at):
        if number == 1 or data.draw(st.booleans()):
            assert transcript.offer_shortcut(first) in event(0, number).data
        if data.draw(st.booleans()):
            transcript.journal.append(steps[number])
            received.append(event(0, number))
        else:
            first.backlog += [steps[number], event(0, number)]
            received += transcript.advance(first, is_owner=True)
    if data.draw(st.booleans()):
        assert transcript.events_sent == breaks_at

    second.backlog += [Began("0", b""), *(event(0, number, created=1) for number in range(breaks_at))]
    for number in range(breaks_at, length):
        second.backlog += [steps[number], event(0, number, created=1)]
    received += transcript.advance(second, is_owner=True)
    assert received == [event(0, number) for number in range(length)]
    assert transcript.journal[1:] == steps
    assert transcript.outputs == {"0": sum(len(step.tokens) for step in steps)}
    assert transcript.offer_shortcut(second) is None  # Its events have another time in them.


def test_a_replica_that_answers_otherwise_is_noticed():
    transcript, first, second = Transcript(), ReplicaOutput(), ReplicaOutput()
    first.backlog.append(HEAD)
    second.backlog.append(ResponseHead(404, []))
    transcript.advance(first, is_owner=True)
    with pytest.raises(Diverged):
        transcript.advance(second, is_owner=False)


@seeded
@given(st.lists(st.lists(st.binary().map(Body), min_size=1)), st.integers(1, 40))
def test_frames_come_out_whole_however_they_are_cut(groups, piece):
    data, buffer, found = b"".join(map(stream_messages.encode_frames, groups)), bytearray(), []
    for at in range(0, len(data), piece):
        buffer += data[at : at + piece]
        found += stream_messages.take_frames(buffer)
    assert found == [frame for group in groups for frame in group] and not buffer


loads = st.builds(Load, st.integers(0, 10**9), st.floats(0, 1e7), st.floats(0, 99) | st.just(math.inf))


@seeded
@given(st.lists(loads, max_size=9), st.floats(1, 1e9), st.floats(0, 60), st.floats(0, 60))
def test_what_is_copied_fits_the_link_and_what_is_left_ends_in_time(given_loads, rate, seconds, may_stay):
    chosen = list(zip(given_loads, plan.choose(given_loads, rate, seconds, may_stay), strict=True))
    assert (
        sum(load.pending + load.growth * seconds for load, choice in chosen if choice is Choice.COPY) <= rate * seconds
    )
    assert all(load.ends_in < may_stay for load, choice in chosen if choice is Choice.FINISH)


def test_the_longest_request_that_fits_is_copied():
    requests = [Load(300), Load(700), Load(5000), Load(700, ends_in=2), Load(10, growth=100)]
    assert [choice.value for choice in plan.choose(requests, 100, 10, 10)] == [
        *("recompute", "copy", "recompute", "finish", "recompute")
    ]


def test_requests_are_spread_by_room():
    assert plan.spread([1, 1, 1, 3, 1, 1], [2, 3]) == [1, 0, 1, None, 0, 1]


def test_a_held_journal_grows_only_to_its_limits():
    transcript, leg = Transcript(), ReplicaOutput()
    leg.backlog += [Began("0", b""), HEAD]
    transcript.advance(leg, is_owner=True)
    leg.backlog += [frame for number in range(3) for frame in (stream_messages.Step("0", (number,)), event(0, number))]
    assert transcript.advance(leg, True, limits={}) == []
    assert transcript.advance(leg, True, limits={"0": 2}) == [event(0, 0), event(0, 1)]
    assert transcript.outputs == {"0": 2} and transcript.advance(leg, True) == [event(0, 2)]
