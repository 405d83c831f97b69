from snapserve.controller.demand import Demand


def test_a_queue_adds_replicas_at_once_up_to_the_most():
    demand = Demand()
    for requests, expected in ((4, 1), (5, 2), (99, 3)):
        demand.note(10, requests, capacity=4)
        assert demand.wanted(10, replicas=1, most=3, idle_timeout=None) == expected


def test_replicas_go_only_once_a_whole_idle_timeout_has_not_needed_them():
    demand = Demand()
    demand.note(0, 12, capacity=4)
    demand.note(20, 1, capacity=4)
    assert [demand.wanted(now, 3, most=3, idle_timeout=30) for now in (29, 31, 51)] == [3, 1, 0]
    assert demand.wanted(999, 3, most=3, idle_timeout=None) == 3


def test_a_count_that_the_operator_sets_lasts_an_idle_timeout_and_an_old_peak_does_not_undo_it():
    demand = Demand()
    demand.note(0, 99, capacity=4)
    demand.restart(1, replicas=2)
    assert [demand.wanted(now, 2, most=8, idle_timeout=30) for now in (2, 32)] == [2, 0]


def test_replicas_beyond_the_most_go_however_high_the_load_is():
    demand = Demand()
    demand.note(0, 99, capacity=4)
    assert [demand.wanted(0, replicas=3, most=2, idle_timeout=timeout) for timeout in (30, None)] == [2, 2]
