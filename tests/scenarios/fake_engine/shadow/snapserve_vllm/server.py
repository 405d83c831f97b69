"""The fake engine's API server: vLLM's routes for clients, and the private routes for the agent and the gateway."""

import asyncio
import os
import socket
import threading
from pathlib import Path

import msgspec
from aiohttp import web

from .completions import Completion, prompt_logprobs
from .internals import Adapter, Arguments, Image, Store, files, stream_messages
from .internals import engine_messages as messages
from .internals import migration_messages as migration
from .worker import Worker, answer_migrations


class Server:
    def __init__(self, worker, arguments, rank_socket):
        self._worker, self._rank_socket = worker, rank_socket
        self._names = arguments.values("served-model-name")
        self._adapters = {}
        """Each adapter's word, by its name."""
        self._held = {}
        """The completions that wait for a journal, by the gateway's name for them."""
        self.app = web.Application()
        self.app.router.add_get("/health", self._empty_page)
        self.app.router.add_get("/metrics", self._empty_page)
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_post("/v1/completions", self._complete)
        self.app.router.add_post(messages.CONTROL_ROUTE, self._control)
        self.app.router.add_post(migration.MIGRATION_ROUTE, self._migrate)
        if os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
            self.app.router.add_post(messages.LOAD_ADAPTER, self._try_loading)
            self.app.router.add_post(messages.UNLOAD_ADAPTER, self._try_unloading)

    async def _empty_page(self, request):
        return web.Response()

    async def _models(self, request):
        models = [{"id": name, "object": "model"} for name in [*self._names, *self._adapters]]
        return web.json_response({"object": "list", "data": models})

    async def _complete(self, request):
        body = await request.json()
        if "prompt_logprobs" in body:
            return web.json_response(prompt_logprobs(self._worker.weights, body["prompt"]))
        model = body.get("model", self._names[0])
        if model not in self._names and model not in self._adapters:
            raise web.HTTPNotFound(text=f"The model `{model}` does not exist.")
        completion = Completion(body, self._worker, f"+{self._adapters[model]}" if model in self._adapters else "")
        header = request.headers.get(stream_messages.STREAM_HEADER)
        if header is None:
            return await completion.answer_plainly(request)
        name = header.removeprefix(stream_messages.HELD)
        is_held = name != header
        if is_held:
            self._held[name] = completion
        try:
            return await completion.answer_in_frames(request, is_held)
        finally:
            self._held.pop(name, None)

    async def _try_loading(self, request):
        """Store the adapter and say what would change. The agent then sends `SetAdapters` to every replica."""
        body = await request.json()
        if not os.path.isdir(body["lora_path"]):
            raise web.HTTPNotFound(text=f"No adapter found for {body['lora_path']}")
        with await asyncio.to_thread(files.store_adapter, Store(), body["lora_path"], Path()) as image:
            return _with_changes({body["lora_name"]: Adapter(image.id)})

    async def _try_unloading(self, request):
        name = (await request.json())["lora_name"]
        if name not in self._adapters:
            raise web.HTTPNotFound(text=f"The lora adapter '{name}' cannot be found.")
        return _with_changes({name: None})

    async def _control(self, request):
        _check_secret(request)
        match msgspec.json.decode(await request.read(), type=messages.Control):
            case messages.Sleep():
                self._worker.weights = None
            case messages.Attach() as order:
                await asyncio.to_thread(self._worker.attach, order.images[messages.TARGET])
                self._names = order.served_names
            case messages.SetAdapters() as order:
                self._adapters = await asyncio.to_thread(_read_adapters, order.adapters)
        return web.Response()

    async def _migrate(self, request):
        _check_secret(request)
        order = migration.decode(await request.read(), migration.EngineCommand)
        return web.Response(body=migration.encode(self._answer_migration(order)))

    def _answer_migration(self, order):
        match order:
            case migration.Describe():
                return migration.Layout([self._rank_socket], {}, "the fake engine has no KV cache")
            case migration.ReplayJournals():
                self._follow(order.journals)
                return [name for name in order.journals if name not in self._held]
            case migration.Adopt():
                self._follow(order.journals)
                adopted = {name: self._held[name] for name in order.streams if name in self._held}
                if not order.is_dry_run:
                    for completion in adopted.values():
                        completion.adopted.set()
                return {name: 1 + completion.replayed for name, completion in adopted.items()}
            case migration.ListUpcomingBlocks():
                return {}
            case migration.ReadLoad():
                return migration.EngineLoad(0, 1, 0, 1, False, {})
            case migration.Reserve():
                return []
            case migration.Release():
                return None
        raise web.HTTPNotImplemented(text=f"the fake engine does not know {order}")

    def _follow(self, journals):
        for name in journals.keys() & self._held.keys():
            self._held[name].follow(journals[name])


def _check_secret(request):
    if request.headers.get(migration.SECRET_HEADER) != os.environ[messages.SECRET_VARIABLE]:
        raise web.HTTPNotFound


def _with_changes(changes):
    return web.Response(text="Success", headers={messages.ADAPTERS_HEADER: msgspec.json.encode(changes).decode()})


def _read_adapters(adapters):
    words = {}
    for name, adapter in adapters.items():
        with Image(Store(), adapter.image) as image:
            words[name] = (files.unpack(image) / "adapter_model.txt").read_text()
    return words


def run(words):
    """`words` are those after `vllm`: serve, the model, and the options."""
    arguments = Arguments(words[2:])
    worker = Worker(words[1], arguments)
    worker.load()
    print(f"The fake engine has loaded {worker.weights}.")
    path = arguments.value("uds")
    rank = socket.create_server(f"{path}.rank", family=socket.AF_UNIX)
    threading.Thread(target=answer_migrations, args=[rank], daemon=True).start()
    app = Server(worker, arguments, rank.getsockname()).app
    # With no handler, SIGTERM ends it at once.
    web.run_app(app, path=path, handle_signals=False, handler_cancellation=True, access_log=None, print=None)
