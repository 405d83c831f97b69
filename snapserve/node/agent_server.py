"""The node agent's answers on its socket: to a node actor, the gateway, this host's node, and engines' workers."""

import asyncio
import os

from snapserve.api.commands import WriteCheckpoint
from snapserve.api.node import AgentRequest, LockEngine
from snapserve.engine.messages import FromWorker
from snapserve.migration.session_messages import Session
from snapserve.multicast.pinned_copies import OpenPinnedCopy
from snapserve.node.agent import Agent
from snapserve.rpc.messages import Done
from snapserve.rpc.server import AsyncConnection

Request = AgentRequest | WriteCheckpoint | LockEngine | Session | FromWorker | OpenPinnedCopy


async def answer(agent: Agent, client: AsyncConnection, request: Request) -> None:
    if isinstance(request, LockEngine | Session):
        held = agent.open_session(request) if isinstance(request, Session) else agent.lock_engine(request.replica)
        async with held as address:
            await client.send(address)
            await asyncio.Future()  # The client ends it by hanging up.
    elif isinstance(request, FromWorker):
        reply, descriptor = await agent.pool.get(request.replica).workers.handle(request)
        await _send_and_close(client, reply, descriptor)
    elif isinstance(request, OpenPinnedCopy):
        await _send_and_close(client, Done(), agent.arenas.pinned.open_for_reading(request.digest))
    else:
        await client.send(await agent.answer(request))


async def _send_and_close(client: AsyncConnection, reply: Done, descriptor: int | None) -> None:
    try:
        await client.send(reply, descriptor)
    finally:
        if descriptor is not None:
            os.close(descriptor)
