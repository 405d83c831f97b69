"""The number of replicas: `scale`, standbys, and following the load."""

from tests.scenarios.clients import wait_until
from tests.scenarios.platforms import engines


def test_scale_adds_replicas_and_those_that_it_takes_away_hand_over_their_streams(snapserve):
    snapserve.warm("base")
    assert [replica["state"] for replica in snapserve.scale(3)["replicas"]] == ["serving"] * 3
    streams = snapserve.begin_streams(3)
    assert len(snapserve.scale(1)["replicas"]) == 1
    snapserve.wait_for(serving=1)
    assert snapserve.finish(streams) == ["base"] * 3


def test_a_standby_wakes_for_scale_and_is_replaced(snapserve):
    report = snapserve.warm("base", "--standby", 1)
    assert [standby["state"] for standby in report["standbys"]] == ["standby"]
    assert engines(snapserve.scale(2)["replicas"]) == engines(report["replicas"] + report["standbys"])
    assert [snapserve.answer(), snapserve.answer()] == ["base"] * 2
    snapserve.wait_for(serving=2, standby=1)

    snapserve.scale(0)
    snapserve.wait_for(serving=0, standby=1)


def test_fine_tunes_share_one_pool_of_standbys(snapserve):
    snapserve.warm("tuned", name="other")
    snapserve.scale(0, "other")
    standbys = snapserve.warm("base", "--replicas", 0, "--standby", 1)["standbys"]
    assert engines(snapserve.scale(1, "other")["replicas"]) == engines(standbys)
    assert snapserve.answer("other") == "tuned"


def test_replicas_follow_the_load_up_to_the_limit_and_down_to_zero_and_a_request_wakes_one(snapserve):
    # A first replica could be found idle just as the streams come, and would then drain beside two new ones.
    snapserve.warm("base", "--replicas", 0, "--max-replicas", 2, "--idle-timeout", "0.3s", "--", "--max-num-seqs", 1)
    streams = snapserve.begin_streams(2)
    waiting = snapserve.open_stream()
    snapserve.wait_for(serving=2)
    assert waiting.text == ""
    assert snapserve.finish([*streams, waiting]) == ["base"] * 3

    wait_until(lambda: {replica["state"] for replica in snapserve.ps()} == {"standby"})
    standbys = snapserve.ps()
    assert snapserve.status("/ready?model=chat") == 200
    streams = snapserve.begin_streams(1)
    assert engines(wait_until(lambda: snapserve.ps("serving"))) <= engines(standbys)
    assert snapserve.finish(streams) == ["base"]
