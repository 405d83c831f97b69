"""Every name that migration uses in vLLM's API server, between its routes and its engine's core."""

import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
import numpy as np
from blake3 import blake3
from starlette.middleware.errors import ServerErrorMiddleware
from vllm.outputs import RequestOutput
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.output_processor import RequestOutputCollector
from vllm.v1.outputs import LogprobsLists

from snapserve.migration.stream_messages import Began, Step
from snapserve_vllm import upstream_lora, upstream_scheduler

Request = Any
Send = Callable[[], Awaitable[None]]
_NOT_JOURNALLED: tuple[str, ...] = (
    *("new_prompt_logprobs_tensors", "prompt_token_id_logprobs", "pooling_output", "routed_experts"),
    *("new_sampling_mask", "kv_transfer_params", "ec_transfer_params", "error"),
)
_PACKS_LOGPROBS = "packed_logprobs" in EngineCoreOutputs.__struct_fields__
"""vLLM 0.36 has the logprobs of a whole step in one piece, and 0.35 has them in each output."""
if _PACKS_LOGPROBS:
    _NOT_JOURNALLED += ("aux_objects",)


class _UnmergedOutputs(RequestOutputCollector):
    """An output queue that never merges steps, as vLLM's does for a slow reader. So a replay makes the same events."""

    backlog: deque[Any]
    on_abort: Callable[[], None]
    output: Any

    def put(self, output: Any) -> None:
        if isinstance(output, RequestOutput) and any(choice.finish_reason == "abort" for choice in output.outputs):
            self.on_abort()
        if self.output is None:
            super().put(output)
        else:
            self.backlog.append(output)

    def get_nowait(self) -> Any:
        output = super().get_nowait()
        if self.backlog:
            super().put(self.backlog.popleft())
        return output

    async def get(self) -> Any:
        while self.output is None:
            await self.ready.wait()
        return self.get_nowait()


class Requests:
    """Intercepts the requests that go to the engine's core, and the outputs that come back."""

    def __init__(
        self,
        app: Any,
        on_request: Callable[[Request, Send], Awaitable[None]],
        on_output: Callable[[str], Callable[[Step | None], None] | None],
    ) -> None:
        """`on_request` decides when a request is sent to the core. `on_output` gives who wants a request's steps."""
        engine = app.state.engine_client
        self._engine = engine
        self._models = app.state.openai_serving_models
        self._core = engine.engine_core
        self._states = engine.output_processor.request_states
        add = self._core.add_request_async
        self._process = engine.output_processor.process_outputs

        async def add_request(request: Request) -> None:
            await on_request(request, lambda: add(request))

        def process_outputs(outputs: list[Any], *rest: Any, **named: Any) -> Any:
            packed = named.get("packed_logprobs")
            for index, output in enumerate(outputs, named.get("first_output_idx", 0)):
                if output.request_id in self._states and (take := on_output(output.request_id)):
                    take(_step_of(output, _logprobs_of(output, packed, index)))
            return self._process(outputs, *rest, **named)

        self._core.add_request_async = add_request
        engine.output_processor.process_outputs = process_outputs

    @property
    def adapters(self) -> dict[int, str]:
        return {adapter.lora_int_id: name for name, adapter in self._models.lora_requests.items()}

    def begin(self, request: Request, weights: bytes, on_abort: Callable[[], None]) -> tuple[str, Began]:
        """Start journalling a request. Returns its id here, and the journal's first entry.

        The entry is the same on any replica that has the same adapter and the same changes to `weights`.
        """
        state = self._states[request.request_id]
        queue = state.queue
        if type(queue) is RequestOutputCollector:
            queue.__class__ = _UnmergedOutputs
            queue.backlog = deque()
            queue.on_abort = on_abort
        prompt = np.asarray(state.prompt_token_ids or [], np.int64).tobytes()
        # Only the end of the id, because a client may choose the rest.
        sequence = f"{state.external_req_id.rpartition('-')[2][-8:]}.{state.request_index}"
        adapter = upstream_lora.adapter_of(request.lora_request) if request.lora_request else None
        digest = blake3(prompt).update(msgspec.msgpack.encode([weights, adapter])).digest(16)
        return request.request_id, Began(sequence, digest)

    def is_running(self, request: str) -> bool:
        return request in self._states

    def replay(self, request: str, step: Step) -> None:
        if state := self._states.get(request):
            state.is_prefilling = False
            if step.cached:
                state.num_cached_tokens, state.num_cache_creation_tokens = step.cached
                if state.parent_req:
                    state.parent_req.observe_prefill(*step.cached)
            if stats := state.stats:  # Or the next token would count as having taken since the host booted.
                stats.first_token_ts = stats.last_token_ts = time.monotonic()
                stats.num_generation_tokens += len(step.tokens)
            _replay(self._process, request, step)

    async def abort(self, requests: list[str]) -> None:
        await self._core.abort_requests_async(requests)

    async def command(self, data: bytes) -> bytes:
        return bytes(await self._core.call_utility_async(upstream_scheduler.METHOD, data))


def with_error_answers(app: Any, scope: dict[str, Any]) -> Any:
    """Wrap `app` so that the response to an uncaught error is sent through its `send`.

    vLLM makes that response outside all middleware, and so outside the frames.
    """
    return ServerErrorMiddleware(app, scope["app"].exception_handlers.get(Exception))


def _logprobs_of(output: Any, packed: Any, index: int) -> Any:
    if not _PACKS_LOGPROBS:
        return output.new_logprobs
    own = packed and packed.slice_request(index)
    return own if own and len(own.logprobs) else None


def _step_of(output: Any, logprobs: Any) -> Step | None:
    """A core's output as a journal's step, without its sequence. None if it holds more than a step can."""
    if any(getattr(output, field) is not None for field in _NOT_JOURNALLED):
        return None
    prefill = output.prefill_stats
    return Step(
        "",
        tuple(output.new_token_ids),
        logprobs
        and (logprobs.logprob_token_ids.tolist(), logprobs.logprobs.tolist(), logprobs.sampled_token_ranks.tolist()),
        None if output.finish_reason in (None, FinishReason.ABORT) else int(output.finish_reason),
        output.stop_reason,
        prefill and (prefill.num_cached_tokens, prefill.num_cache_creation_tokens),
    )


def _replay(process_outputs: Callable[..., Any], request: str, step: Step) -> None:
    output = EngineCoreOutput(
        request_id=request,
        new_token_ids=list(step.tokens),
        finish_reason=None if step.finish is None else FinishReason(step.finish),
        stop_reason=step.stop,
    )
    logprobs = None
    if step.logprobs:
        tokens, values, ranks = step.logprobs
        logprobs = LogprobsLists(
            logprob_token_ids=np.array(tokens, np.int64),
            logprobs=np.array(values, np.float32),
            sampled_token_ranks=np.array(ranks, np.int64),
            cu_num_generated_tokens=[0] if _PACKS_LOGPROBS else None,
        )
    if _PACKS_LOGPROBS:
        process_outputs([output], packed_logprobs=logprobs)
    else:
        output.new_logprobs = logprobs
        process_outputs([output])
