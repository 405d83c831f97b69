"""The node agent's process: it serves the socket, and exits when it has no deployment left."""

import asyncio
import contextlib
import fcntl
import functools
import gc
import logging
import os
import signal
import socket
import sys
from pathlib import Path

from snapserve.errors import SnapserveError
from snapserve.fleet import channel, hosting, messages, operations
from snapserve.fleet.agent import Agent
from snapserve.fleet.messages import Done, Event, Failure, FromWorker, ListReplicas, Message, Scale, Stop, Warm
from snapserve.migration.messages import Seek, Visit
from snapserve.snapshot.store import Store

logger = logging.getLogger("snapserve")

_FIRST_REQUEST_SECONDS = 30


class _Client:
    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._loop = connection, asyncio.get_running_loop()
        self._sending = asyncio.Lock()
        self._events: set[asyncio.Task[None]] = set()

    async def receive(self) -> Message | None:
        buffer = bytearray()
        while (message := channel.take_message(buffer)) is None:
            with contextlib.suppress(ConnectionError):
                if data := await self._loop.sock_recv(self._socket, 1 << 16):
                    buffer += data
                    continue
            return None
        return message

    async def send(self, message: Message, descriptor: int | None = None) -> None:
        data = channel.encode(message)
        with contextlib.suppress(OSError):  # A client that has gone needs no answer.
            async with self._sending:
                if descriptor is not None:
                    data = data[socket.send_fds(self._socket, [data], [descriptor]) :]
                await self._loop.sock_sendall(self._socket, data)

    def say(self, event: Event) -> None:
        self._events.add(task := asyncio.create_task(self.send(event)))
        task.add_done_callback(self._events.discard)


class Daemon:
    def __init__(self, store: Store) -> None:
        self._agent = Agent(store)
        self._clients: set[asyncio.Task[None]] = set()
        self._exit = asyncio.Event()

    async def run(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, self._exit.set)
        loop.call_later(_FIRST_REQUEST_SECONDS, self._exit_if_idle)
        tasks = [asyncio.create_task(self._accept(listener)), asyncio.create_task(self._agent.keep_pool())]
        await asyncio.wait([*tasks, asyncio.create_task(self._exit.wait())], return_when=asyncio.FIRST_COMPLETED)
        # Workers and guests are still answered meanwhile. A second signal cuts it short.
        self._exit.clear()
        leaving = [asyncio.create_task(operations.leave(self._agent.served)), asyncio.create_task(self._exit.wait())]
        await asyncio.wait(leaving, return_when=asyncio.FIRST_COMPLETED)
        for task in (*tasks, *leaving):
            task.cancel()
        await self._agent.stop(Stop(name=None))
        if self._clients:
            await asyncio.wait(self._clients, timeout=5)

    def _exit_if_idle(self) -> None:
        if not self._clients and not self._agent.deployments:
            self._exit.set()

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                logger.warning("Accepting a connection failed: %s", error)
                await asyncio.sleep(0.1)
                continue
            self._clients.add(task := asyncio.create_task(self._serve(connection)))
            task.add_done_callback(self._clients.discard)
            task.add_done_callback(lambda _: self._exit_if_idle())

    async def _serve(self, connection: socket.socket) -> None:
        with connection:
            if channel.peer(connection)[1] != os.getuid():
                return
            client = _Client(connection)
            try:
                request = None
                with contextlib.suppress(TimeoutError):
                    request = await asyncio.wait_for(client.receive(), _FIRST_REQUEST_SECONDS)
                if request is not None:
                    await self._answer_while_there(client, request)
            except SnapserveError as error:
                await client.send(Failure(message=str(error), exit_code=error.exit_code))
            except Exception as error:
                logger.exception("A request failed.")
                await client.send(
                    Failure(message=f"The node agent failed: {error!r}. See `snapserve logs agent`.", exit_code=1)
                )

    async def _answer_while_there(self, client: _Client, request: Message) -> None:
        """A client that hangs up, as with Ctrl-C, cancels what it asked for."""
        answering, leaving = asyncio.create_task(self._answer(client, request)), asyncio.create_task(client.receive())
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        for task in (answering, leaving):
            task.cancel()
        await asyncio.wait([answering, leaving])
        if not answering.cancelled():
            answering.result()

    async def _answer(self, client: _Client, request: Message) -> None:
        agent = self._agent
        if isinstance(request, Warm):
            await self._warm(client, request)
        elif isinstance(request, Scale):
            await client.send(await agent.scale(request, client.say))
        elif isinstance(request, Stop):
            stopped = await agent.stop(request)
            await client.send(Done(stopped=stopped, agent_exits=not agent.deployments))
        elif isinstance(request, ListReplicas):
            await client.send(agent.report())
        elif isinstance(request, messages.Migrate):
            await client.send(await operations.migrate(agent, request, client.say))
        elif isinstance(request, messages.Drain):
            await client.send(await operations.drain(agent, request, client.say))
        elif isinstance(request, messages.WriteCheckpoint):
            await client.send(await operations.checkpoint(agent, request))
        elif isinstance(request, messages.Restore):
            await client.send(await operations.restore(agent, request.warm, client.say))
        elif isinstance(request, Seek):
            await client.send(await hosting.offer(agent.find(request.deployment), request))
        elif isinstance(request, Visit):
            async with hosting.enter(agent.replica(request.replica), request) as entrance:
                await client.send(entrance)
                await asyncio.Future()
        elif isinstance(request, FromWorker):
            reply, descriptor = await agent.answer_worker(request)
            try:
                await client.send(reply, descriptor)
            finally:
                if descriptor is not None:
                    os.close(descriptor)
        else:
            raise SnapserveError(f"{type(request).__name__} is not a request.")

    async def _warm(self, client: _Client, request: Warm) -> None:
        deployment = await self._agent.warm(request, client.say)
        report = self._agent.report(deployment)
        _spare_the_collector()
        if request.build_only:
            await self._agent.remove(deployment)
        await client.send(report)
        if request.attached:
            deployment.listeners.append(client.say)
            try:
                await deployment.stopped.wait()
            finally:
                await operations.leave([deployment])
                await self._agent.remove(deployment)
            await client.send(Done())


@functools.cache
def _spare_the_collector() -> None:
    """Once all is imported. Or each full collection would stall every stream while it walks those modules."""
    gc.freeze()


def main(home: Path) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    os.chdir("/")
    with (channel.run_folder(home) / "agent.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        with channel.socket_path(home) as path, socket.socket(socket.AF_UNIX) as listener:
            daemon = Daemon(Store(home))
            Path(path).unlink(missing_ok=True)
            listener.bind(path)
            try:
                os.chmod(path, 0o600)
                listener.listen(128)
                listener.setblocking(False)
                asyncio.run(daemon.run(listener))
            finally:
                Path(path).unlink(missing_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
