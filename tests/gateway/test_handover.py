"""A gateway stops listening on a socket that its successor keeps open."""

import asyncio
import contextlib
import socket

import pytest

from snapserve.gateway.server import Gateway


async def status_line_across_a_handover(turns):
    async with contextlib.AsyncExitStack() as undo:
        listener = undo.enter_context(socket.create_server(("127.0.0.1", 0)))
        old, new = Gateway(list, [listener.dup()]), Gateway(list, [listener.dup()])
        address = listener.getsockname()
        await old.listen(*address)
        undo.push_async_callback(old.close)
        client = undo.enter_context(socket.create_connection(address))
        client.sendall(b"GET /health HTTP/1.1\r\nHost: gateway\r\n\r\n")
        client.setblocking(False)
        # Accepting a connection takes the event loop several turns.
        for _ in range(turns):
            await asyncio.sleep(0)
        await old.stop_listening()
        await new.listen(*address)
        undo.push_async_callback(new.close)
        answer = await asyncio.wait_for(asyncio.get_running_loop().sock_recv(client, 1024), 10)
        return answer.partition(b"\r\n")[0]


@pytest.mark.parametrize("turns", range(5))
def test_a_connection_that_comes_just_before_is_answered_by_one_of_the_two(store, turns):
    assert asyncio.run(status_line_across_a_handover(turns)) == b"HTTP/1.1 200 OK"
