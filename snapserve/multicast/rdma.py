"""The RDMA transport: the receiver reads each chunk straight out of the sender's slot, over a reliable connection."""

import contextlib
import errno
import secrets
import threading
import time
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from snapserve.multicast import cards
from snapserve.multicast.cards import Card
from snapserve.multicast.messages import Got, Have, RdmaEndpoint
from snapserve.multicast.transport import RDMA, NoRdma, Slots
from snapserve.multicast.verbs import verbs
from snapserve.rpc.peer_connection import SILENCE_SECONDS, OnLanded, PeerConnection, PeerError
from snapserve.snapshot.manifest import CHUNK

_PROBE = 8192  # It fills whole packets, so a switch with too small an MTU fails the trial.
_PROBE_SECONDS = 1.0
_BREATHING_SECONDS = 0.1
_registering = threading.Lock()
_connecting = threading.Lock()
_domains: "weakref.WeakKeyDictionary[Slots, dict[str, _Domain]]" = weakref.WeakKeyDictionary()


class RailFailed(PeerError):
    """A read has failed. Either the rail is broken, or the peer has gone."""


def _ordering(card: Card) -> int:
    """The flag for relaxed ordering. It is safe because no byte is used before its read has completed.

    A kernel or a card that lacks it ignores the flag.
    """
    return getattr(verbs(), "IBV_ACCESS_RELAXED_ORDERING", 0) if card.settings.relaxed_ordering else 0


class _Domain:
    """One transfer's slots on one card. A peer's queue pair is in this protection domain, and can read no more."""

    def __init__(self, card: Card) -> None:
        self.protection = verbs().pd.PD(card.context)
        self._ordering = _ordering(card)
        self._regions: OrderedDict[int, Any] = OrderedDict()
        self._users: Counter[int] = Counter()

    def pin(self, address: int) -> Any | None:
        """A slot stays registered for its next use. None while `ulimit -l` is used up by slots in use."""
        v = verbs()
        with _registering:
            while address not in self._regions:
                try:
                    access = v.IBV_ACCESS_LOCAL_WRITE | v.IBV_ACCESS_REMOTE_READ | self._ordering
                    self._regions[address] = v.mr.MR(self.protection, CHUNK, access, address=address)
                except v.Error as error:
                    if getattr(error, "error_code", None) != errno.ENOMEM:
                        raise
                    if not _free_one():
                        return None
            self._users[address] += 1
            self._regions.move_to_end(address)
            return self._regions[address]

    def unpin(self, address: int) -> None:
        with _registering:
            self._users[address] -= 1

    def free_one(self) -> bool:
        for address in (address for address in self._regions if not self._users[address]):
            self._regions.pop(address).close()
            return True
        return False

    def close(self) -> None:
        with _registering:
            while self._regions:
                self._regions.popitem()[1].close()
            self.protection.close()


def _free_one() -> bool:
    """The limit is the whole process's."""
    return any(domain.free_one() for by_card in _domains.values() for domain in by_card.values())


def _domain(slots: Slots, card: Card) -> _Domain:
    with _registering:
        by_card = _domains.setdefault(slots, {})
        device = card.port.device
        if device not in by_card:
            by_card[device] = _Domain(card)
            slots.closing.callback(by_card[device].close)
        # Room for a new queue pair's own locked pages.
        if cards.memlock_limit() is not None:
            _free_one()
        return by_card[device]


def _path(card: Card, peer: RdmaEndpoint) -> Any:
    v = verbs()
    settings = card.settings
    level = settings.service_level.value if settings.service_level else 0
    if card.lid:
        return v.addr.AHAttr(dlid=peer.lid, sl=level, port_num=card.port.number)
    route = v.addr.GlobalRoute(
        dgid=v.addr.GID(peer.gid.hex(":", 2)),
        sgid_index=card.port.gid_index,
        hop_limit=64,
        traffic_class=settings.traffic_class.value if settings.traffic_class else 0,
    )
    return v.addr.AHAttr(is_global=1, gr=route, sl=level, port_num=card.port.number)


@dataclass(frozen=True)
class _Reads:
    """The reads of one run."""

    count: int
    slots: list[int]
    """Pinned until the reads end. A read into a GPU has none."""


class Rdma:
    name = RDMA

    def __init__(self, connection: PeerConnection, slots: Slots, card: Card) -> None:
        """Raises NoRdma, as do `connect` and `probe`."""
        self._connection = connection
        self._slots = slots
        self.depth = cards.depth()
        self._card = card
        self._exposed: deque[list[int]] = deque()
        """For each run that the peer may read, its slots."""
        self._reading: deque[_Reads] = deque()
        self._on_gpu: Any = None
        v = verbs()
        with self._raising(NoRdma), contextlib.ExitStack() as undo:
            self._domain = _domain(slots, card)
            access = v.IBV_ACCESS_LOCAL_WRITE | v.IBV_ACCESS_REMOTE_READ
            self._probe = undo.enter_context(contextlib.closing(v.mr.MR(self._domain.protection, _PROBE, access)))
            self._probe.write(bytes(_PROBE), _PROBE)
            self._completions = undo.enter_context(contextlib.closing(v.cq.CQ(card.context, 2 * self.depth)))
            limits = v.qp.QPCap(max_send_wr=self.depth, max_recv_wr=1)
            kind = v.qp.QPInitAttr(qp_type=v.IBV_QPT_RC, scq=self._completions, rcq=self._completions, cap=limits)
            self._pair = undo.enter_context(contextlib.closing(v.qp.QP(self._domain.protection, kind)))
            self.closing = undo.pop_all()
        place = (self._probe.buf, self._probe.rkey)
        sequence = secrets.randbits(24)
        self.endpoint = RdmaEndpoint(
            card.port.public.gid, card.lid, card.mtu, self._pair.qp_num, sequence, min(self.depth, card.reads), place
        )

    @contextlib.contextmanager
    def _raising(self, kind: type[Exception]) -> Iterator[None]:
        try:
            yield
        except verbs().Error as error:
            raise kind(f"RDMA on {self._card.name} failed: {error}") from None

    def connect(self, peer: RdmaEndpoint) -> None:
        v = verbs()
        card = self._card
        self.depth = min(self.endpoint.depth, peer.depth)
        state = v.qp.QPAttr(port_num=card.port.number, path_mtu=min(card.mtu, peer.mtu))
        state.ah_attr = _path(card, peer)
        state.pkey_index = card.port.pkey_index
        state.qp_access_flags = v.IBV_ACCESS_REMOTE_READ
        state.dest_qp_num = peer.queue_pair
        state.rq_psn = peer.sequence
        state.sq_psn = self.endpoint.sequence
        state.max_rd_atomic = state.max_dest_rd_atomic = self.depth
        # Half a second a try. Seven tries would mean for ever on Soft-RoCE.
        state.timeout = 17
        state.retry_cnt = 6
        state.rnr_retry = 6
        state.min_rnr_timer = 12
        # Looking for a silent RoCE address holds the GIL for a second. Many lanes in a row would mute the process.
        with _connecting, self._raising(NoRdma):
            try:
                self._pair.to_rts(state)
            except v.Error:
                time.sleep(_BREATHING_SECONDS)
                raise

    def probe(self, peer: RdmaEndpoint) -> None:
        """Two working cards need not be able to reach each other."""
        try:
            self._post(self._probe.buf, _PROBE, self._probe.lkey, peer.probe)
            self._wait(_PROBE_SECONDS)
        except PeerError:
            raise NoRdma("a trial read failed") from None

    def window(self, run_length: int) -> int:
        return self.depth

    def send(self, slots: list[int], chunks: list[int]) -> int:
        if sum(map(len, self._exposed)) + len(slots) > self.depth:
            raise PeerError(f"{self._connection.peer} asks for more chunks at once than were agreed.")
        regions = self._pin(slots)
        if not regions:
            return 0
        slots = slots[: len(regions)]
        places = [(self._slots.address(slot), region.rkey) for slot, region in zip(slots, regions, strict=True)]
        try:
            self._connection.send(Have(len(slots), places))
        except BaseException:
            self._unpin(slots)
            raise
        self._exposed.append(slots)
        return len(slots)

    def on_got(self, message: Got) -> None:
        if self._exposed:
            slots = self._exposed.popleft()
            self._unpin(slots)
            self._slots.release(slots)

    def begin(self, have: Have, slots: list[int], chunks: list[int], on_landed: OnLanded | None) -> bool:
        places = self._places(have)
        regions = self._pin(slots)
        if len(regions) < len(slots):
            self._unpin(slots[: len(regions)])
            return False
        self._reading.append(_Reads(len(slots), slots))
        for slot, chunk, region, place in zip(slots, chunks, regions, places, strict=True):
            self._post(self._slots.address(slot), len(self._slots.bytes_in(slot, chunk)), region.lkey, place)
        return True

    def _places(self, have: Have) -> list[tuple[int, int]]:
        if len(have.places) != have.count:
            raise PeerError(f"{self._connection.peer} did not say where each chunk lies.")
        return have.places

    def _pin(self, slots: list[int]) -> list[Any]:
        """Pin as many of the first slots as `ulimit -l` allows, and return their regions."""
        regions: list[Any] = []
        with contextlib.ExitStack() as undo, self._raising(PeerError):
            undo.callback(lambda: self._unpin(slots[: len(regions)]))
            for slot in slots:
                if (region := self._domain.pin(self._slots.address(slot))) is None:
                    break
                regions.append(region)
            undo.pop_all()
        return regions

    def _unpin(self, slots: list[int]) -> None:
        for slot in slots:
            self._domain.unpin(self._slots.address(slot))

    def register_gpu_memory(self, dma_buf: int, start: int, size: int) -> None:
        """Register GPU memory, which the peer can neither read nor write."""
        v = verbs()
        access = v.IBV_ACCESS_LOCAL_WRITE | _ordering(self._card)
        with self._raising(PeerError):
            self._on_gpu = v.mr.DmaBufMR(self._domain.protection, size, access, dma_buf, start)

    def begin_on_gpu(self, have: Have, targets: list[tuple[int, int]]) -> None:
        """Each chunk's target is its offset in the registered GPU memory, and its size."""
        places = self._places(have)
        self._reading.append(_Reads(len(targets), []))
        for (offset, size), place in zip(targets, places, strict=True):
            self._post(self._on_gpu.offset + offset, size, self._on_gpu.lkey, place)

    def finish(self) -> None:
        for _ in range(self._reading[0].count):
            self._wait(SILENCE_SECONDS)
        self._unpin(self._reading.popleft().slots)
        self._connection.send(Got())

    def _post(self, address: int, size: int, key: int, place: tuple[int, int]) -> None:
        v = verbs()
        # pyverbs frees neither of these unless they are closed. The card has its own copy once they are posted.
        with (
            self._raising(RailFailed),
            contextlib.closing(v.wr.SGE(address, size, key)) as into,
            contextlib.closing(v.wr.SendWR(opcode=v.IBV_WR_RDMA_READ, num_sge=1, sg=[into])) as request,
        ):
            request.set_wr_rdma(place[1], place[0])
            self._pair.post_send(request)

    def _wait(self, seconds: float) -> None:
        # pyverbs holds the GIL while it waits for an event, and older releases do not send the channel's descriptor.
        deadline = time.monotonic() + seconds
        pause = 20e-6
        is_late = False
        with self._raising(RailFailed):
            while not (found := self._completions.poll(1)[1]):
                if is_late:
                    raise RailFailed(f"{self._connection.peer} has stopped answering over RDMA.")
                time.sleep(pause := min(1.5 * pause, 2e-3))
                # It polls once more, because another thread may have held the GIL all this time.
                is_late = time.monotonic() > deadline
        if found[0].status != verbs().IBV_WC_SUCCESS:
            raise RailFailed(f"Reading from {self._connection.peer} over RDMA failed with status {found[0].status}.")

    def close(self) -> None:
        self.closing.close()
        while self._exposed:
            self.on_got(Got())
        while self._reading:
            self._unpin(self._reading.pop().slots)
        if self._on_gpu:
            self._on_gpu.close()
            self._on_gpu = None
