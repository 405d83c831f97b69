import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from snapserve.memory import windows
from snapserve.memory.device import Extents
from snapserve.memory.pages import PAGE, round_up

SIZES = st.one_of(st.integers(1, 5 * PAGE), st.integers(1, 5).map(lambda pages: pages * PAGE))
STEPS = st.tuples(SIZES, st.integers(0, 1), st.sampled_from([0, 0, PAGE]), st.sampled_from([0, 0, 3]))


@settings(derandomize=True, deadline=None)
@given(st.lists(STEPS, min_size=1, max_size=12), st.integers(1, 7))
def test_both_plans_move_exactly_the_extents(steps, pages):
    size, file, file_gap, memory_gap = np.array(steps).T
    offset = np.cumsum(round_up(size) + file_gap) - round_up(size)
    address = np.cumsum(size + memory_gap) - size
    extents, window = Extents([], file, offset, size, address), pages * PAGE

    def content(file, offset, size):
        return 1 + 2 * np.arange(offset, offset + size) + file

    expected, through_buffers, straight = (np.zeros(address[-1] + size[-1] + PAGE, int) for _ in range(3))
    for f, o, s, a in zip(file, offset, size, address, strict=True):
        expected[a : a + s] = content(f, o, s)

    reads, writes = windows.staged(extents, window)
    assert len(reads) == len(writes)
    for number in range(len(reads)):
        buffer = np.full(window, -1)
        for at, s, f, o in reads[number]:
            assert at % PAGE == s % PAGE == o % PAGE == 0
            buffer[at : at + s] = content(f, o, s)
        for at, s, a in writes[number]:
            through_buffers[a : a + s] += buffer[at : at + s]
    plan = windows.unstaged(extents, window)
    for _, s, f, o, a in (run for number in range(len(plan)) for run in plan[number]):
        straight[a : a + s] += content(f, o, s)
    assert np.array_equal(through_buffers, expected) and np.array_equal(straight, expected)


def test_no_copy_spans_two_allocations():
    places = np.arange(4) * PAGE
    extents = Extents([], 0 * places, places, 0 * places + PAGE, places, np.array([0, 0, 0, 1]))
    assert windows.staged(extents, 4 * PAGE)[1][0] == [[0, 3 * PAGE, 0], [3 * PAGE, PAGE, 3 * PAGE]]


def test_neighbours_become_one_read_and_one_copy():
    places = np.arange(8) * PAGE
    reads, writes = windows.staged(Extents([], 0 * places, places, 0 * places + PAGE, places + 64), 8 * PAGE)
    assert (reads[0], writes[0]) == ([[0, 8 * PAGE, 0, 0]], [[0, 8 * PAGE, 64]])
