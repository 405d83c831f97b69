"""Sending an image to many nodes: ask what each lacks, plan, and watch. The bytes go from node to node."""

import contextlib
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from snapserve.errors import InputError, SnapserveError
from snapserve.multicast import addresses, bundle, planner, trust
from snapserve.multicast.bundle import Bundle
from snapserve.multicast.messages import Cancel, Message, Prepare, Prepared, Progress, Rejoin, Route
from snapserve.multicast.node import Node
from snapserve.multicast.pace import Pace
from snapserve.multicast.transport import AUTO
from snapserve.multicast.wire import PeerError, Wire
from snapserve.snapshot.store import Store

SOURCE = "this host"
_PREPARING_SECONDS = 10
_HUNG_SECONDS = 6


@dataclass
class Outcome:
    """One host's part in a push or a pull, so far."""

    host: str
    lacked: int = 0
    missing: int = 0
    received: int = 0
    upstream: str | None = None
    transport: str | None = None
    seconds: float | None = None
    """Set once it has stored the image."""
    notes: list[str] = field(default_factory=list)
    error: str | None = None

    def update(self, progress: Progress) -> None:
        self.missing, self.received, self.transport = progress.missing, progress.received, progress.transport
        self.upstream = progress.upstream
        self.notes += [note for note in progress.notes if note not in self.notes]


class _Target:
    """Its thread alone uses the connection."""

    def __init__(self, address: str, request: Prepare, manifests: bytes, trusted: trust.Trust, news: "_News") -> None:
        self.outcome, self.parts = Outcome(address), request.parts
        self.prepared: Prepared | None = None
        self.orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._run, args=(request, manifests, trusted, news), daemon=True)
        self.thread.start()

    def _run(self, request: Prepare, manifests: bytes, trusted: trust.Trust, news: "_News") -> None:
        others: list[str] = []
        try:
            try:
                with trust.connect(self.outcome.host, trusted) as wire:
                    wire.send(request, manifests)
                    news.put((self, prepared := wire.receive(Prepared, _PREPARING_SECONDS)))
                    wire.send(order := self.orders.get())
                    if isinstance(order, Route):
                        others = prepared.addresses
                        self._attend(wire, news)
            except PeerError:
                for address in others:
                    with contextlib.suppress(PeerError), trust.connect(address, trusted) as wire:
                        wire.send(Rejoin(request.transfer))
                        self._attend(wire, news)
                        return
                raise
        except Exception as error:
            news.put((self, error))

    def _attend(self, wire: Wire, news: "_News") -> None:
        heard, order = time.monotonic(), None
        while True:
            with contextlib.suppress(queue.Empty):
                wire.send(order := self.orders.get_nowait())
            if isinstance(order, Cancel):
                break
            if wire.ready(0.05):
                news.put((self, wire.receive(Progress)))
                heard = time.monotonic()
            elif time.monotonic() - heard > _HUNG_SECONDS:
                raise PeerError(f"{wire.peer} has stopped answering.")
        # Closing with reports unread could reset the connection before the node has read its order.
        with contextlib.suppress(SnapserveError):
            while True:
                wire.receive(Progress)


_News = queue.SimpleQueue[tuple[_Target, Prepared | Progress | Exception]]


class Push:
    """Made by `prepare`. `plan` can be looked at before, or in place of, `send`."""

    def __init__(
        self,
        store: Store,
        trusted: trust.Trust,
        found: Bundle,
        targets: list[_Target],
        news: _News,
        source: planner.Host,
    ) -> None:
        self._store, self._trust, self.bundle, self._news = store, trusted, found, news
        self._targets = {target.outcome.host: target for target in targets}
        self.outcomes = [target.outcome for target in targets]
        self._addresses = {name: [name, *t.prepared.addresses] for name, t in self._targets.items() if t.prepared}
        hosts = [
            planner.Host(name, p.missing, p.rate, p.rack, p.busy, None if t.parts is None else frozenset(t.parts))
            for name, t in self._targets.items()
            if (p := t.prepared)
        ]
        self.plan = planner.plan([source, *hosts])
        self._routes: dict[str, Route] = {}

    def send(
        self, listen: Sequence[str] = (), transport: str = AUTO, on_change: Callable[[Outcome], None] = lambda _: None
    ) -> None:
        """Returns when every host has the image or has failed.

        This host serves it meanwhile, by default on a free port of each link that leads to a target.
        """
        if hosts := _local_hosts(list(self._targets.values())):
            with Node(self._store, list(listen) or [addresses.join(h, 0) for h in hosts], self._trust) as source:
                places = [addresses.parse(address) for address in source.addresses]
                spelt_out = [
                    (h, port) for host, port in places for h in (hosts if host in ("0.0.0.0", "::") else [host])
                ]
                self._addresses[SOURCE] = [addresses.join(*place) for place in spelt_out][:16]
                self._watch(transport, on_change)

    def _watch(self, transport: str, on_change: Callable[[Outcome], None]) -> None:
        pace, started = Pace(self.plan), time.monotonic()
        self._route(transport)
        while any(outcome.seconds is None and not outcome.error for outcome in self.outcomes):
            target, news = self._news.get()
            outcome, now = target.outcome, time.monotonic()
            if isinstance(news, Progress) and not outcome.error and outcome.seconds is None:
                outcome.update(news)
                outcome.seconds = now - started if news.done else None
                on_change(outcome)
            if isinstance(news, Progress):
                pace.note(now, outcome.host, news.missing)
            elif isinstance(news, Exception):
                self._fail(outcome.host, str(news), pace)
                on_change(outcome)
            verdict = pace.judge(now)
            for name in verdict.crawling:
                self._fail(name, f"{name} crawls, whichever host sends to it. Check its link and its disk.", pace)
            for name in verdict.slow_senders:
                self._targets[name].outcome.notes.append("sends slowly, and was routed around")
            if verdict.moved or isinstance(news, Exception):
                self._route(transport)

    def _fail(self, name: str, error: str, pace: Pace) -> None:
        target = self._targets[name]
        if target.outcome.seconds is None:
            target.outcome.error = target.outcome.error or error
        target.orders.put(Cancel())
        pace.remove(name)
        self._addresses.pop(name, None)

    def _route(self, transport: str) -> None:
        for name in self._addresses.keys() & self._targets.keys():
            upstreams = [self._addresses[other] for other in self.plan.upstreams(name) if other in self._addresses]
            if self._routes.get(name) != (route := Route(upstreams, transport)):
                self._routes[name] = route
                self._targets[name].orders.put(route)


@contextlib.contextmanager
def prepare(
    store: Store,
    reference: str,
    hosts: Mapping[str, list[str] | None],
    trusted: trust.Trust,
    rack: str = "",
    rate: float | None = None,
) -> Iterator[Push]:
    """`hosts` gives each node's address and the parts that it is to have; None is everything."""
    news, transfer = _News(), secrets.token_hex(16)
    with bundle.from_store(store, reference, with_engines=True) as found:
        for address, parts in hosts.items():
            addresses.parse(address)
            found.narrowed(parts)
        manifests = found.manifests
        targets = [
            _Target(address, Prepare(transfer, found.entries, parts), manifests, trusted, news)
            for address, parts in hosts.items()
        ]
        try:
            for _ in targets:
                target, answer = news.get()
                if isinstance(answer, Prepared):
                    target.prepared, target.outcome.lacked, target.outcome.missing = (
                        answer,
                        answer.missing,
                        answer.missing,
                    )
                else:
                    target.outcome.error = str(answer)
            rate = rate or addresses.link_rate(_local_hosts(targets))
            yield Push(store, trusted, found, targets, news, planner.Host(SOURCE, 0, rate, rack))
        finally:
            for target in targets:
                target.orders.put(Cancel())
            deadline = time.monotonic() + 1
            for target in targets:
                target.thread.join(max(deadline - time.monotonic(), 0))


def _local_hosts(targets: Sequence[_Target]) -> list[str]:
    """This host's addresses on the links that lead to the targets."""
    found: dict[str, None] = {}
    for target in targets:
        for address in [target.outcome.host, *target.prepared.addresses] if target.prepared else []:
            with contextlib.suppress(OSError, InputError):
                found[addresses.local_host_towards(address)] = None
    return sorted(found, key=addresses.is_loopback)[:16]
