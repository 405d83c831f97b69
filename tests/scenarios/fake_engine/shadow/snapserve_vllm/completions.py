"""Completions: their text, the journal that the gateway keeps, and going on from another replica's journal."""

import asyncio
import json
import zlib

from aiohttp import web

from . import switches
from .internals import stream_messages

_SEQUENCE = "0"
_SLOW_STEP_SECONDS = 0.1
_STEPS_IN_A_WRITE = 100


def prompt_logprobs(weights, prompts):
    """The answer to the canary."""

    def of(token):
        return {str(token): {"logprob": -zlib.crc32(f"{weights} {token}".encode()) / 2**30}}

    return {"choices": [{"prompt_logprobs": [None, *map(of, prompt[1:])]} for prompt in prompts]}


class Completion:
    def __init__(self, body, worker, adapter):
        self._body, self._worker, self._adapter = body, worker, adapter
        self._length = body.get("max_tokens", 16)
        self._is_streamed = bool(body.get("stream"))
        self.replayed = 0
        """The tokens that other replicas have made."""
        self.adopted = asyncio.Event()

    def follow(self, journal):
        self.replayed += sum(len(entry.tokens) for entry in journal if isinstance(entry, stream_messages.Step))

    async def answer_plainly(self, request):
        response = web.StreamResponse(headers=self._head().headers)
        await response.prepare(request)
        async for frames in self._frames():
            await response.write(b"".join(frame.data for frame in frames if isinstance(frame, stream_messages.Body)))
        return response

    async def answer_in_frames(self, request, is_held):
        response = web.StreamResponse()
        await response.prepare(request)
        if is_held:
            await self.adopted.wait()
        async for frames in self._frames():
            await response.write(stream_messages.encode_frames(frames))
        return response

    def _head(self):
        return stream_messages.ResponseHead(
            200, [("content-type", "text/event-stream" if self._is_streamed else "application/json")]
        )

    async def _frames(self):
        """Yield lists of frames. A step and its event are in the same list, so the gateway gets both or neither."""
        frames = [self._head()] if self._is_streamed else []
        frames.append(stream_messages.Began(_SEQUENCE, json.dumps(self._body.get("prompt")).encode()))
        text = ""
        for position in range(self._length):
            is_last, is_new = position == self._length - 1, position >= self.replayed
            if len(frames) > _STEPS_IN_A_WRITE or (is_new and self._is_slow()):
                yield frames
                frames = []
                await self._wait_if_slow(is_last)
            if is_new:
                frames.append(stream_messages.Step(_SEQUENCE, (position,), finish=1 if is_last else None))
            # The weights are read for each token, so a stream shows it if they are taken away or swapped under it.
            token = f"{self._worker.weights}{self._adapter}:{position} "
            text += token
            if self._is_streamed:
                frames.append(stream_messages.Body(b"data: %s\n\n" % self._json(token, is_last)))
        if self._is_streamed:
            frames.append(stream_messages.Body(b"data: [DONE]\n\n"))
        else:
            frames += [self._head(), stream_messages.Body(self._json(text, is_last=True))]
        yield [*frames, stream_messages.End()]

    def _is_slow(self):
        return self._is_streamed and switches.is_on("stream slowly", self._worker.weights)

    async def _wait_if_slow(self, is_last):
        while self._is_slow():
            await asyncio.sleep(_SLOW_STEP_SECONDS)
            if not is_last:
                return

    def _json(self, text, is_last):
        choice = {"index": 0, "text": text, "finish_reason": "length" if is_last else None}
        answer = {"object": "text_completion", "model": self._body.get("model"), "choices": [choice]}
        return json.dumps(answer, separators=(",", ":")).encode()
