"""Every name that a migration uses in vLLM's scheduler to pause requests."""

import time
from collections.abc import Iterable
from typing import Any

from vllm.v1.request import RequestStatus

Request = Any


class Pause:
    """Keeps requests from getting steps. The pause ends by itself, so no failure can leave them paused.

    With speculative decoding, a step leaves a recurrent layer with one state for each draft token, and only the workers
    know which of them counts. A step without drafts leaves one state. So a paused request first gets such a step.
    """

    def __init__(self, scheduler: Any, has_state_per_draft: bool) -> None:
        self._scheduler = scheduler
        self._has_state_per_draft = has_state_per_draft
        self._requests: set[str] = set()
        self._until = 0.0
        self._with_one_state: set[str] = set()
        """Those of the requests whose last step is known to have had no drafts."""
        self._schedule = scheduler.schedule
        is_done = scheduler._needs_no_more_steps
        unblock = scheduler._handle_blocked_waiting_request
        has_work = scheduler.should_schedule
        scheduler._needs_no_more_steps = lambda request: self._stops(request) or is_done(request)
        scheduler._handle_blocked_waiting_request = lambda request: not self._stops(request) and unblock(request)
        # Empty steps would take the GIL from the last copy.
        scheduler.should_schedule = lambda: not self._stops_all() and has_work()
        if has_state_per_draft:
            scheduler.schedule = self._schedule_without_drafts

    def set(self, requests: Iterable[str], seconds: float) -> None:
        """Pause these requests for so long, and no others."""
        self._requests = set(requests)
        self._with_one_state &= self._requests
        self._until = time.monotonic() + seconds

    def needs_step(self, request: Request) -> bool:
        """Whether the request's recurrent state can be copied only after a step without drafts."""
        if not self._has_state_per_draft or request.request_id in self._with_one_state:
            return False
        return request.status == RequestStatus.RUNNING and not request.is_prefill_chunk

    def _is_paused(self, request: Request) -> bool:
        return request.request_id in self._requests and time.monotonic() < self._until

    def _stops(self, request: Request) -> bool:
        return self._is_paused(request) and not self.needs_step(request)

    def _stops_all(self) -> bool:
        requests = self._scheduler.requests
        return bool(requests) and all(map(self._stops, requests.values()))

    def _schedule_without_drafts(self, *arguments: Any, **named: Any) -> Any:
        if not self._requests:
            return self._schedule(*arguments, **named)
        for request in filter(self._is_paused, self._scheduler.running):
            request.spec_token_ids = []
        step = self._schedule(*arguments, **named)
        self._with_one_state |= self._requests & step.num_scheduled_tokens.keys()
        self._with_one_state -= step.scheduled_spec_decode_tokens.keys()
        return step
