"""Which steps a paused request still gets. `test_kinds.py` shows on a GPU that its recurrent state is then right."""

from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.vllm


class Scheduler:
    """It gives each running request a step, and then two drafts for the next."""

    def __init__(self, *names):
        from vllm.v1.request import RequestStatus

        fields = {"status": RequestStatus.RUNNING, "is_prefill_chunk": False, "spec_token_ids": [1, 2]}
        self.running = [SimpleNamespace(request_id=name, **fields) for name in names]
        self.requests = dict(zip(names, self.running, strict=True))
        self._needs_no_more_steps = self._handle_blocked_waiting_request = lambda _: False
        self.should_schedule = lambda: True

    def schedule(self):
        chosen = [request for request in self.running if not self._needs_no_more_steps(request)]
        step = SimpleNamespace(
            num_scheduled_tokens={each.request_id: 1 + len(each.spec_token_ids) for each in chosen},
            scheduled_spec_decode_tokens={
                each.request_id: each.spec_token_ids for each in chosen if each.spec_token_ids
            },
        )
        for request in chosen:
            request.spec_token_ids = [1, 2]
        return step


def paused(scheduler, has_state_per_draft):
    from snapserve_vllm.upstream_pause import Pause

    pause = Pause(scheduler, has_state_per_draft)
    pause.set(["a"], 1000)
    return pause


def test_without_a_state_for_each_draft_a_request_stops_at_once():
    paused(scheduler := Scheduler("a", "b"), False)
    assert scheduler.schedule().num_scheduled_tokens == {"b": 3}


def test_with_one_it_gets_one_step_without_drafts_however_often_the_pause_is_renewed():
    pause = paused(scheduler := Scheduler("a", "b"), True)
    assert scheduler.schedule().num_scheduled_tokens == {"a": 1, "b": 3}
    pause.set(["a"], 1000)
    assert scheduler.schedule().num_scheduled_tokens == {"b": 3}
    assert not pause.needs_step(scheduler.requests["a"])


def test_it_needs_another_if_the_pause_ran_out_in_between():
    pause = paused(scheduler := Scheduler("a"), True)
    assert scheduler.should_schedule()
    scheduler.schedule()
    assert not scheduler.should_schedule()
    pause.set(["a"], 0)
    assert scheduler.schedule().num_scheduled_tokens == {"a": 3}
    pause.set(["a"], 1000)
    assert pause.needs_step(scheduler.requests["a"])
    assert scheduler.schedule().num_scheduled_tokens == {"a": 1}
