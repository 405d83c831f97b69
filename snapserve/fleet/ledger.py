"""The memory ledger: which replica has which GPUs, and how much of each. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass

from snapserve.errors import SnapserveError
from snapserve.units import GIB, count, format_size

ENGINE_OVERHEAD = 3 * GIB  # A CUDA context, activations and CUDA graphs.
_LEAST_KV = GIB
_PLANNED_SHARERS = 8  # A shared GPU is cut for this many, so that scaling up finds room.
_USABLE = 0.95


@dataclass(frozen=True)
class Need:
    deployment: str
    ranks: int
    weights: int
    """Bytes on each GPU."""
    share: bool
    replicas: int
    maps_weights: bool = True
    kv_size: int | None = None


@dataclass(frozen=True)
class Placement:
    need: Need
    gpus: tuple[str, ...]
    kv_size: int | None
    """None on a GPU of its own, where vLLM's profiling is right."""


class Ledger:
    def __init__(self) -> None:
        self._placements: dict[str, Placement] = {}
        self._capacity: dict[str, int] = {}

    def place(self, replica: str, need: Need, free: Mapping[str, int]) -> Placement:
        """`free` has the GPUs that may be used, and what is free on each now."""
        for gpu, size in free.items():
            if not self._on(gpu):
                self._capacity[gpu] = int(size * _USABLE)
        placement = self._share(need, list(free)) if need.share else self._alone(need, list(free))
        self._placements[replica] = placement
        return placement

    def release(self, replica: str) -> None:
        self._placements.pop(replica, None)

    def _on(self, gpu: str) -> list[Placement]:
        return [placement for placement in self._placements.values() if gpu in placement.gpus]

    def _alone(self, need: Need, gpus: list[str]) -> Placement:
        # Rounded, so that idle GPUs keep their order and those that others use come last.
        idle = sorted(
            (gpu for gpu in gpus if not self._on(gpu)), key=lambda gpu: -round(self._capacity[gpu] / (4 * GIB))
        )
        if len(idle) < need.ranks:
            raise SnapserveError(
                f"A replica of {need.deployment} needs {count(need.ranks, 'GPU')} of its own, and {len(idle)} of "
                f"{len(gpus)} would be left. Ask for fewer replicas, stop a deployment, or use --share-gpu."
            )
        return Placement(need, tuple(idle[: need.ranks]), None)

    def _room(self, gpu: str, need: Need) -> int:
        """What is left on a GPU once it holds this replica's weights."""
        present = self._on(gpu)
        needs = [placement.need for placement in present] + [need]
        mapped = {other.deployment: other.weights for other in needs if other.maps_weights}
        weights = sum(mapped.values()) + sum(other.weights for other in needs if not other.maps_weights)
        return self._capacity[gpu] - weights - sum((placement.kv_size or 0) + ENGINE_OVERHEAD for placement in present)

    def _share(self, need: Need, gpus: list[str]) -> Placement:
        shared = [gpu for gpu in gpus if all(placement.need.share for placement in self._on(gpu))]
        chosen = sorted(shared, key=lambda gpu: -self._room(gpu, need))[: need.ranks]
        if len(chosen) < need.ranks:
            raise SnapserveError(
                f"A replica of {need.deployment} needs {count(need.ranks, 'GPU')}, and {len(shared)} of {len(gpus)} "
                "can be shared. Start every deployment on a GPU with --share-gpu."
            )
        room = min(self._room(gpu, need) for gpu in chosen)
        kv_size = need.kv_size or self._kv_size(need, room, len(shared))
        if kv_size + ENGINE_OVERHEAD > room:
            raise SnapserveError(
                f"A replica of {need.deployment} needs {format_size(kv_size + ENGINE_OVERHEAD)} beside its weights, "
                f"and a GPU would have {format_size(max(room, 0))} left. Ask for fewer replicas, or pass a smaller "
                "--kv-cache-memory-bytes after the `--`."
            )
        return Placement(need, tuple(chosen), kv_size)

    def _kv_size(self, need: Need, room: int, gpus: int) -> int:
        for sibling in self._placements.values():
            if sibling.need.deployment == need.deployment and sibling.kv_size:
                return sibling.kv_size
        asked = -(-max(need.replicas, 1) * need.ranks // gpus)
        sizes = (room // sharers - ENGINE_OVERHEAD for sharers in range(max(asked, _PLANNED_SHARERS), asked - 1, -1))
        return next((size for size in sizes if size >= _LEAST_KV), _LEAST_KV)
