"""In a node's process: another host's agent visits a replica here. KV blocks never pass through this host's agent."""

import contextlib
import http.client
import socket
from pathlib import Path

from snapserve.errors import InputError, NotFoundError, SnapserveError
from snapserve.fleet import client
from snapserve.fleet.messages import MIGRATION_ROUTE, SECRET_HEADER, Entrance, Offers
from snapserve.migration import crossing, messages
from snapserve.migration.messages import BLOCKS, HTTP, Contents, Deliver, Lane, Layout, Seek, Visit
from snapserve.migration.parcel import Parcel
from snapserve.migration.ranks import Ranks
from snapserve.multicast.messages import Guest
from snapserve.multicast.wire import Wire

_IDLE_SECONDS = 10
_ENGINE_SECONDS = 120
_visits: dict[str, tuple[Entrance, list[Parcel]]] = {}
"""By a visit's ticket, its engine and a parcel for each rank."""


def receive(home: Path, wire: Wire, first: Guest) -> None:
    request: Seek | Visit | Lane = messages.decode(crossing.hear(wire, 0, first), Seek | Visit | Lane)
    if isinstance(request, Lane):
        return _serve_lane(wire, request)
    if (agent := client.connect(home)) is None:
        raise NotFoundError("No deployment is running there.")
    # The agent counts the guest, and keeps what it has reserved, until this connection ends.
    with agent:
        agent.socket.settimeout(_ENGINE_SECONDS)
        if isinstance(request, Seek):
            return crossing.say(wire, agent.ask(request, Offers).offers)
        entrance = agent.ask(request, Entrance)
        if request.purpose != HTTP:
            try:
                return _obey(wire, entrance, request)
            finally:
                _visits.pop(request.ticket, None)
        with _connect(entrance) as engine:
            return crossing.pump(wire, engine)


def _serve_lane(wire: Wire, lane: Lane) -> None:
    """A lane writes to no KV cache, so one that outlasts its visit can harm no engine."""
    while visit := _visits.get(lane.ticket):
        if not wire.ready(1):
            continue
        if lane.for_journals:
            follow: messages.Follow = messages.decode(crossing.hear(wire, 0), messages.Follow)
            crossing.say(wire, _post(visit[0], messages.encode(follow)))
        else:
            crossing.take(wire, visit[1])


def _obey(wire: Wire, entrance: Entrance, visit: Visit) -> None:
    ranks, sizes = None, list[int]()
    while True:
        data = crossing.hear(wire, _IDLE_SECONDS)
        order: messages.Order | Deliver = messages.decode(data, messages.Order | Deliver)
        if not (visit.purpose == BLOCKS or isinstance(order, messages.Follow | messages.Adopt)):
            raise InputError("This visit is not for blocks.")
        if isinstance(order, messages.Describe):
            ranks = Ranks(messages.decode(_post(entrance, data), Layout))
            sizes = (description := ranks.describe()).block_sizes
            _visits[visit.ticket] = entrance, [Parcel.blank(Contents(size, [], True)) for size in sizes]
            crossing.say(wire, description)
        elif isinstance(order, Deliver):
            fits = [
                c.on_host and 0 <= c.size <= s * len(order.blocks) for c, s in zip(order.contents, sizes, strict=False)
            ]
            if ranks is None or len(order.contents) != len(sizes) or not all(fits):
                raise InputError("These blocks are not of the size that the engine has.")
            ranks.scatter(list(map(Parcel.blank, order.contents, _visits[visit.ticket][1])), order.blocks)
            crossing.say(wire, None)
        else:
            crossing.say(wire, _post(entrance, data))


def _connect(entrance: Entrance) -> socket.socket:
    with contextlib.ExitStack() as undo:
        engine = undo.enter_context(socket.socket(socket.AF_UNIX))
        engine.settimeout(_ENGINE_SECONDS)
        engine.connect(entrance.socket)
        undo.pop_all()
    return engine


def _post(entrance: Entrance, order: bytes) -> bytes:
    with contextlib.closing(http.client.HTTPConnection("replica")) as engine:
        try:
            engine.sock, engine.auto_open = _connect(entrance), False
            engine.request("POST", MIGRATION_ROUTE, order, {SECRET_HEADER: entrance.secret})
            answer = (response := engine.getresponse()).read()
        except (OSError, http.client.HTTPException):
            raise SnapserveError("its process does not answer") from None
    if response.status != 200:
        raise SnapserveError(answer.decode(errors="replace"))
    return answer
