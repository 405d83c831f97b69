"""Everything that crosses the node agent's socket."""

import msgspec

from snapserve.migration.messages import Offer, Seek, Visit
from snapserve.units import count, format_size


class _Tagged(msgspec.Struct, tag=True):
    pass


# From the command line.


class Policy(msgspec.Struct, frozen=True, kw_only=True):
    """How a deployment keeps standbys and follows its load. None leaves a setting as it is."""

    standby: int | None = None
    standby_depth: str | None = None
    max_replicas: int | None = None
    max_queue: int | None = None
    idle_timeout: float | None = None

    def updated(self, other: "Policy") -> "Policy":
        given = {name: value for name, value in msgspec.structs.asdict(other).items() if value is not None}
        return msgspec.structs.replace(self, **given)


class Peers(msgspec.Struct, frozen=True):
    """Other hosts' nodes, and how to prove oneself to them."""

    addresses: list[str]
    token: bytes
    needs_tls: bool
    transport: str


class Warm(_Tagged, kw_only=True):
    name: str
    image: str
    replicas: int | None = None
    """None keeps a running deployment's count, and gives a new one a single replica."""
    arguments: list[str]
    api_keys: list[str]
    share_gpu: bool = False
    policy: Policy = Policy()
    replace: bool = False
    """Roll this image out to the running deployment of this name."""
    gpus: list[str]
    """The UUIDs that the caller may use. None of them means the CPU."""
    host: str | None = None
    port: int | None = None
    timeout: float
    environment: dict[str, str]
    folder: str
    python: str
    attached: bool = False
    """Stop the deployment when this connection ends."""
    build_only: bool = False
    unnamed: bool = False
    """The user named no model and no deployment, and so means the one that already runs this image."""
    migration: bool | None = None
    peers: Peers | None = None
    """Where its requests go when the host is drained."""
    changes: str | None = None
    """A hash of the changed weights that its engines take from `checkpoint`."""
    checkpoint: str | None = None

    @property
    def migrates(self) -> bool:
        return self.migration is not False


class Restore(_Tagged):
    warm: Warm


class Migrate(_Tagged):
    replica: str
    to: str | None
    peers: Peers | None
    seconds: float


class Drain(_Tagged):
    seconds: float
    peers: Peers | None


class WriteCheckpoint(_Tagged):
    replica: str
    name: str | None


class Scale(_Tagged):
    name: str | None
    replicas: int
    timeout: float


class Stop(_Tagged):
    name: str | None


class ListReplicas(_Tagged):
    pass


# From an engine's workers. `role` tells the target model from a draft, and `part` names the rank.


class _FromWorker(_Tagged):
    replica: str
    role: str
    part: str


class CountArenas(_FromWorker):
    gpu: str | None


class Loading(_FromWorker):
    pass


class AttachArena(_FromWorker):
    image: str
    digest: str
    gpu: str | None


class DropArena(_FromWorker):
    pass


class Loaded(_FromWorker):
    gpu: str | None
    restored: str | None
    """The engine image's id, or None if vLLM's own code processed the weights."""
    reason: str | None
    """Why the engine image was not restored."""
    outline: str | None
    """Of the restored part, if the engine can give its arena back and take another."""
    image_name: str | None
    """The engine image that was restored, or that is being saved."""
    saving: bool
    ranks: int
    dtype: str
    vocabulary: int
    max_length: int
    max_requests: int
    pid: int


class Saved(_FromWorker):
    error: str | None


# Between the agent and the parent of its engines.


class Fork(_Tagged):
    arguments: list[str]
    environment: dict[str, str]
    folder: str
    log: str
    workers: int
    """The processes that the engine's core will start."""


class Forked(_Tagged):
    pid: int


# From the agent to an engine's control route.


class Sleep(_Tagged):
    pass


class Wake(_Tagged):
    """Take back all memory but the arenas."""


class Attach(_Tagged):
    images: dict[str, str]
    """By role."""
    served_names: list[str]


# From the agent.


class ReplicaStatus(msgspec.Struct):
    id: str
    deployment: str
    image: str
    state: str
    node: str
    gpus: list[str]
    pid: int | None
    running: int
    restarts: int
    weights: str | None
    reason: str | None
    phases: dict[str, float]
    error: str | None
    phase: str | None = None
    depth: str | None = None


class Event(_Tagged):
    text: str
    replica: str | None = None
    """Set when `text` is the phase that this replica has entered."""


class Failure(_Tagged):
    message: str
    exit_code: int


class Done(_Tagged):
    size: int = 0
    stopped: list[str] = []
    agent_exits: bool = False


class Report(_Tagged):
    url: str | None
    deployment: str | None
    replicas: list[ReplicaStatus]
    models: list[str] = []
    engine_images: list[str] = []
    standbys: list[ReplicaStatus] = []


class _Moved(_Tagged, kw_only=True):
    requests: int = 0
    recomputed_requests: int = 0
    recomputed_tokens: int = 0
    bytes: int = 0
    cache_bytes: int = 0
    pause_ms: float = 0
    seconds: float = 0


class Migrated(_Moved):
    source: str
    destination: str
    recomputed_because: str | None = None
    left: int = 0
    rounds: int = 0

    @property
    def summary(self) -> str:
        moved = f"Moved {count(self.requests, 'request')} from {self.source} to {self.destination}"
        text = f"{moved}, with {format_size(self.bytes)} of KV cache and a pause of {self.pause_ms:.0f} ms."
        if self.recomputed_tokens:
            text += f" Recomputing {count(self.recomputed_tokens, 'token')}, because {self.recomputed_because}."
        return text


class Drained(_Moved):
    replicas: list[str]
    finished: int = 0
    held: int = 0
    ended: int = 0


class Checkpointed(_Tagged):
    id: str
    name: str
    replica: str
    base: str
    blocks: int
    size: int
    bytes_added: int
    changed_weights: list[str]
    seconds: float


class Restored(_Tagged):
    replica: str
    deployment: str
    url: str | None
    blocks: int
    blocks_left_out: int
    bytes: int


# To this host's node, which passes on another host's `Seek` and `Visit`.


class Offers(_Tagged):
    offers: list[Offer]


class Entrance(_Tagged):
    socket: str
    secret: str


FromWorker = CountArenas | Loading | AttachArena | DropArena | Loaded | Saved
Control = Sleep | Wake | Attach
_Request = Warm | Scale | Stop | ListReplicas | Migrate | Drain | WriteCheckpoint | Restore | Seek | Visit
_Answer = Event | Failure | Done | Report | Migrated | Drained | Checkpointed | Restored | Offers | Entrance
Message = _Request | _Answer | FromWorker | Fork | Forked

REPLICA_VARIABLE = "SNAPSERVE_REPLICA"
"""Set in an engine that the agent started."""
SECRET_VARIABLE, SECRET_HEADER = "SNAPSERVE_CONTROL_SECRET", "x-snapserve-control"
MIGRATION_VARIABLE = "SNAPSERVE_MIGRATION"
CONTROL_ROUTE, MIGRATION_ROUTE = "/snapserve/control", "/snapserve/migration"
LOAD_ADAPTER, UNLOAD_ADAPTER = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
TARGET = "target"
KEPT, CHECKPOINTED = "context", "checkpoint"
"""A standby's depths."""
