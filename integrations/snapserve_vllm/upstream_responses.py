"""Every name that snapserve uses in vLLM's Responses API."""

import json
import logging
from collections.abc import Callable
from typing import Any

import openai_harmony
import pydantic_core
from vllm.entrypoints.openai.responses.protocol import ResponsesResponse

from snapserve.migration.stream_messages import RESPONSE_ID_HEADER, StoredResponse

logger = logging.getLogger("snapserve")

OnStored = Callable[[StoredResponse], None]


class Responses:
    """An API server's stored responses. It also lets the gateway choose a response's id."""

    def __init__(self, serving: Any, on_stored: OnStored) -> None:
        self._serving = serving
        create = serving.create_responses
        finish = serving.responses_full_generator

        async def create_responses(request: Any, raw_request: Any = None) -> Any:
            if raw_request is not None and RESPONSE_ID_HEADER in raw_request.headers:
                request.request_id = raw_request.headers[RESPONSE_ID_HEADER]
            return await create(request, raw_request)

        async def responses_full_generator(request: Any, *rest: Any, **named: Any) -> Any:
            response = await finish(request, *rest, **named)
            if request.store and (stored := self.export(request.request_id)):
                on_stored(stored)
            return response

        serving.create_responses = create_responses
        serving.responses_full_generator = responses_full_generator

    @classmethod
    def of(cls, app: Any, on_stored: OnStored) -> "Responses | None":
        """None if the model has no such API."""
        serving = getattr(app.state, "openai_serving_responses", None)
        return cls(serving, on_stored) if serving else None

    @property
    def runs_tools(self) -> bool:
        return self._serving.tool_server is not None

    def export(self, response_id: str) -> StoredResponse | None:
        """None unless the response has ended."""
        response = self._serving.response_store.get(response_id)
        if response is None or response.status in ("queued", "in_progress"):
            return None
        history = self._serving.msg_store.get(response_id, [])
        if self._serving.use_harmony:
            history = [message.to_dict() for message in history]
        try:
            encoded = pydantic_core.to_json(history)
        except pydantic_core.PydanticSerializationError as error:
            logger.warning("A stored response stays on this replica alone: %s", error)
            return None
        return StoredResponse(response_id, response.model_dump_json(by_alias=True).encode(), encoded)

    def add(self, stored: StoredResponse) -> None:
        history = json.loads(stored.history)
        if self._serving.use_harmony:
            history = list(map(openai_harmony.Message.from_dict, history))
        self._serving.response_store[stored.id] = ResponsesResponse.model_validate_json(stored.response)
        self._serving.msg_store[stored.id] = history
