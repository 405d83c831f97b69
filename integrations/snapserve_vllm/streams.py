"""An API server's side of requests that can outlive it: it journals each step, and replays another's journal."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import Callable
from typing import Any

from snapserve.errors import SnapserveError
from snapserve.migration import events, messages, stream_messages
from snapserve.migration.messages import Extent
from snapserve.migration.stream_messages import Began, Entry, Step, Unmovable
from snapserve_vllm import upstream, upstream_requests
from snapserve_vllm.changed_weights import ChangedWeights
from snapserve_vllm.feeds import Feed
from snapserve_vllm.isolation import Admission
from snapserve_vllm.stream import REPLAYED_AT_ONCE, Sequence, Stream, is_asked_to_abort
from snapserve_vllm.upstream_responses import Responses

logger = logging.getLogger("snapserve")

_BEGIN_SECONDS = 10
_STEP_POLL_SECONDS = 0.001
_OVERTAKEN_TURNS = 100
_current: contextvars.ContextVar[Stream | None] = contextvars.ContextVar("snapserve stream", default=None)


class Streams:
    """The journalled requests of one API server, and the migration commands that act on them."""

    def __init__(self, app: Any, weights: ChangedWeights) -> None:
        self._frontend = upstream.Frontend(app)
        self._weights = weights
        self._engine = upstream_requests.Requests(app, self._on_request, self._on_output)
        self._streams: dict[str, Stream] = {}
        self._feeds: dict[str, Feed] = {}
        self.responses = Responses.of(app, _send_stored_response)
        self._replay_lock = asyncio.Lock()
        self._owners: dict[str, tuple[Stream, str]] = {}

    @staticmethod
    def expect_aborts() -> None:
        """Mark what the current request aborts as meant to end, so that it is not resumed on another replica."""
        is_asked_to_abort.set(True)

    async def serve_feed(self, name: str, receive: Any, send: Any) -> None:
        self._feeds[name] = Feed(name, send)
        try:
            await self._feeds[name].serve(receive)
        finally:
            del self._feeds[name]

    async def serve(
        self, headers: dict[str, str], admission: Admission, app: Any, scope: dict[str, Any], receive: Any, send: Any
    ) -> None:
        name = headers[stream_messages.STREAM_HEADER].removeprefix(stream_messages.HELD)
        is_held = name != headers[stream_messages.STREAM_HEADER]
        feed = self._feeds.get(headers.get(stream_messages.FEED_HEADER, ""))
        stream = Stream(name, send, feed, is_held, admission, self._weights)
        if self.responses and self.responses.runs_tools and scope["path"].endswith(events.RESPONSES):
            stream.put(Unmovable())  # A replay would run the server's tools again.
        self._streams[name] = stream
        _current.set(stream)
        flushing = asyncio.create_task(stream.keep_flushing())
        try:
            await send({"type": "http.response.start", "status": 200, "headers": []})
            try:
                await upstream_requests.with_error_answers(app, scope)(scope, receive, stream.answer)
            except Exception:
                if not stream.is_over:
                    raise
                logger.exception("A request failed.")
            await stream.flush()
            if feed:
                await feed.flush()
            await send({"type": "http.response.body", "body": b""})
        finally:
            flushing.cancel()
            stream.is_over = True
            _current.set(None)
            del self._streams[name]
            for sequence in stream.sequences.values():
                del self._owners[sequence.request]

    async def _on_request(self, request: upstream_requests.Request, send: upstream_requests.Send) -> None:
        stream = _current.get()
        if stream is None:
            return await send()
        # A held stream began on another engine, and must not go on with weights that have just changed.
        digest = self._weights.fresh_digest if stream.is_held else self._weights.digest
        stream.began_with = stream.began_with or (self._weights.updates, await digest())
        if not self._engine.is_running(request.request_id):  # Its client has left meanwhile.
            return None
        name, began = self._engine.begin(request, stream.began_with[1], stream.on_abort)
        async with stream.joining:
            if stream.is_held:
                await self._call_scheduler(messages.Park(name))
            if began.sequence in stream.sequences:
                stream.put(Unmovable())
            else:
                stream.sequences[began.sequence] = Sequence(name, began.prompt)
                self._owners[name] = stream, began.sequence
                stream.put(began)
            return await send()

    def _on_output(self, request: str) -> Callable[[Step | None], None] | None:
        if request not in self._owners:
            return None
        stream, sequence = self._owners[request]

        def note(step: Step | None) -> None:
            stream.is_replaying = False
            stream.admission.note_step(len(stream.sequences))
            if step:
                step.sequence = sequence
                stream.sequences[sequence].outputs += step.tokens
            if step is None or step.tokens or step.finish is not None:
                stream.put(step or Unmovable())

        return note

    async def _call_scheduler(self, command: messages.SchedulerCommand, kind: Any = Any) -> Any:
        return messages.decode(await self._engine.command(messages.encode(command)), kind)

    async def handle(self, command: messages.EngineCommand) -> object:
        match command:
            case messages.Describe():
                return await self._describe()
            case messages.ReplayJournals():
                replayed = await asyncio.gather(*map(self._replay_journal, command.journals, command.journals.values()))
                return [name for name, succeeded in zip(command.journals, replayed, strict=True) if not succeeded]
            case messages.ListBlocks():
                return await self._list_blocks(command)
            case messages.Adopt():
                return await self._adopt(command)
            case messages.FindResponse():
                return self.responses and self.responses.export(command.id)
            case messages.ReadLoad():
                return await self._read_load()
        return await self._call_scheduler(command)

    async def _read_load(self) -> messages.EngineLoad:
        load: messages.EngineLoad = await self._call_scheduler(messages.ReadLoad(), messages.EngineLoad)
        by_request = load.streams
        load.streams = {}
        for request in by_request.keys() & self._owners.keys():
            total = load.streams.setdefault(self._owners[request][0].name, messages.StreamLoad())
            total.requests += 1
            total.blocks += by_request[request].blocks
            total.is_waiting |= by_request[request].is_waiting
        return load

    async def _describe(self) -> messages.Layout:
        layout: messages.Layout = await self._call_scheduler(messages.Describe(), messages.Layout)
        layout.adapters = self._engine.adapters
        for socket, reason in await self._frontend.call_workers("snapserve_listen"):
            layout.sockets.append(socket)
            layout.unsupported_reason = layout.unsupported_reason or reason
        return layout

    async def _replay_journal(self, name: str, journal: list[Entry]) -> bool:
        """Replay more of a held stream's journal. False if the stream cannot go on here."""
        stream = self._streams.get(name)
        if stream is None or not stream.is_held:
            return False
        for number, entry in enumerate(journal, 1):
            if isinstance(entry, Began):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_BEGIN_SECONDS):
                        while not (entry.sequence in stream.sequences or stream.is_over):
                            await asyncio.sleep(0.002)
                # A chat template may put the date into the prompt.
                if entry.sequence not in stream.sequences or stream.sequences[entry.sequence].prompt != entry.prompt:
                    return False
            else:
                sequence = stream.sequences[entry.sequence]
                sequence.outputs += entry.tokens
                self._engine.replay(sequence.request, entry)
            if not number % REPLAYED_AT_ONCE:
                async with self._replay_lock:  # One stream in each turn of the loop, or running streams would stall.
                    await asyncio.sleep(0)
        await self._abort_ended(stream)
        return True

    async def _abort_ended(self, stream: Stream) -> None:
        ended = [s.request for s in stream.sequences.values() if not self._engine.is_running(s.request)]
        if ended:
            async with stream.joining:
                await self._engine.abort(ended)

    async def _list_blocks(self, command: messages.ListBlocks) -> dict[str, dict[str, Extent]]:
        streams = {name: self._streams[name] for name in command.known.keys() & self._streams.keys()}
        owners = {
            sequence.request: (name, key)
            for name, stream in streams.items()
            for key, sequence in stream.sequences.items()
            if key in command.known[name]
        }
        known = {request: command.known[name][key] for request, (name, key) in owners.items()}
        listing = messages.ListRequestBlocks(known, command.is_last, command.pause)
        while (extents := await self._call_scheduler(listing, dict[str, Extent] | None)) is None:
            await asyncio.sleep(_STEP_POLL_SECONDS)
        found: dict[str, dict[str, Extent]] = {}
        for request, extent in extents.items():
            name, key = owners[request]
            outputs = streams[name].sequences[key].outputs
            # The core's answer overtakes the steps that came just before it.
            for _ in range(_OVERTAKEN_TURNS):
                if len(outputs) >= extent.outputs or not self._engine.is_running(request):
                    break
                await asyncio.sleep(0)
            extent.outputs = min(extent.outputs, len(outputs))
            found.setdefault(name, {})[key] = extent
        for stream in streams.values():
            await stream.flush()
        return found

    async def _replay(self, steps: list[tuple[Sequence, Step]]) -> None:
        for sequence, step in steps:
            self._engine.replay(sequence.request, step)

    async def _adopt(self, command: messages.Adopt) -> dict[str, int]:
        """Let held streams decode. Returns, for each, how many tokens it must recompute."""
        streams = {name: self._streams[name] for name in command.streams if name in self._streams}
        if any(not stream.is_held for stream in streams.values()):
            raise SnapserveError("a stream has been adopted already")
        # A few plain steps are replayed only once the core is at work, which takes longer.
        late = {name: steps for name in streams if (steps := _plain_steps(command.journals.get(name, [])))}
        for name in [name for name in streams if name not in late and command.journals.get(name)]:
            if not await self._replay_journal(name, command.journals[name]):
                del streams[name]
        replays = [(streams[name].sequences[step.sequence], step) for name, steps in late.items() for step in steps]
        for sequence, step in replays:
            sequence.outputs += step.tokens
        async with contextlib.AsyncExitStack() as held:
            for stream in streams.values():
                await held.enter_async_context(stream.joining)
                stream.is_held = command.is_dry_run
            requests = {
                sequence.request: (sequence.take_new_outputs(), command.streams[name].get(key))
                for name, stream in streams.items()
                for key, sequence in stream.sequences.items()
            }
            # It runs as soon as the command has been sent, and so before any step that comes of it.
            replaying = asyncio.create_task(self._replay(replays))
            recomputed = await self._call_scheduler(
                messages.AdoptRequests(requests, command.copied, command.is_dry_run)
            )
            await replaying
        for stream in streams.values():
            if command.is_dry_run:
                await stream.flush()
            else:
                await self._abort_ended(stream)
        return {
            name: sum(recomputed.get(s.request, 0) for s in stream.sequences.values())
            for name, stream in streams.items()
        }


def _send_stored_response(stored: stream_messages.StoredResponse) -> None:
    if stream := _current.get():
        stream.put(stored)


def _plain_steps(journal: list[Entry]) -> list[Step]:
    """The whole journal, if it is short and neither begins nor ends a sequence. Otherwise nothing."""
    steps = [entry for entry in journal if isinstance(entry, Step) and entry.finish is None]
    return steps if len(steps) == len(journal) <= REPLAYED_AT_ONCE else []
