"""Everything that crosses the node agent's socket."""

import msgspec


class _Tagged(msgspec.Struct, tag=True):
    pass


# From the command line.


class Warm(_Tagged, kw_only=True):
    name: str
    image: str
    replicas: int | None = None
    """None keeps a running deployment's count, and gives a new one a single replica."""
    arguments: list[str]
    api_keys: list[str]
    share_gpu: bool = False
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
    gpu: str | None


class DropArena(_FromWorker):
    pass


class Loaded(_FromWorker):
    gpu: str | None
    restored: str | None
    """The engine image's id, or None if vLLM's own code processed the weights."""
    reason: str | None
    """Why the engine image was not restored."""
    image_name: str | None
    """The engine image that was restored, or that is being saved."""
    saving: bool
    ranks: int
    dtype: str
    vocabulary: int
    max_length: int


class Saved(_FromWorker):
    error: str | None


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


class Event(_Tagged):
    text: str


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


FromWorker = CountArenas | Loading | AttachArena | DropArena | Loaded | Saved
Message = Warm | Scale | Stop | ListReplicas | FromWorker | Event | Failure | Done | Report

REPLICA_VARIABLE = "SNAPSERVE_REPLICA"
"""Set in an engine that the agent started."""
TARGET = "target"
