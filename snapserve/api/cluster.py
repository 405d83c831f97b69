"""The messages that only a cluster has: those about nodes' stores, and those of Serve's replicas."""

from typing import Any, TypeVar

import msgspec

from snapserve.api.commands import Answer, Command, Warm
from snapserve.api.gateway import Route
from snapserve.api.node import AgentRequest, NodeState, NoRoomAnswer, ReleaseEngine, Reservation
from snapserve.errors import SnapserveError, error_for
from snapserve.rpc.messages import Done, Event, Failure, Tagged

Reply = TypeVar("Reply")


# From the controller to a node actor.


class ResolveModel(Tagged):
    """Answered with `Resolved`. Unless it `reads`, only if the store has what the model means now."""

    model: str
    environment: dict[str, str]
    folder: str | None
    """None where a relative path means nothing."""
    reads: bool = True
    answers_early: bool = False
    """Whether the answer may come while the image still arrives from a bucket or from `SNAPSERVE_REMOTE`."""


class Resolved(Tagged):
    image: str | None
    notes: list[str] = []
    is_path: bool = False
    is_arriving: bool = False


class AwaitImage(Tagged):
    """Answered with `Done` once an image that `is_arriving` is stored."""

    image: str


class StoreFiles(Tagged):
    """Store the files and folders that these vLLM arguments name. Answered with `StoredFiles`."""

    arguments: list[str]
    environment: dict[str, str]
    folder: str


class StoredFiles(Tagged):
    files: dict[str, str]


class SendImage(Tagged):
    image: str
    addresses: list[str]


class ImageSent(Tagged):
    errors: dict[str, str]


class ExpectImage(Tagged):
    """Answered with `Resolved`, which has the image once it and these derived images are stored or arriving."""

    image: str
    derived: list[str]


class StopNode(Tagged):
    pass


# From Serve's replicas, and from `fetch`, to the controller.


class AcquireEngine(Tagged):
    """A Serve replica asks for an engine on its node."""

    warm: Warm
    serve: tuple[str, str]
    reservation: Reservation
    on_gpus: bool


class AcquiredEngine(Tagged):
    route: Route
    token: bytes


class FetchModel(Tagged):
    """Answered with `Resolved` once the image can be opened on the asking node."""

    resolve: ResolveModel
    serve: tuple[str, str] | None


_OfReading = ResolveModel | Resolved | AwaitImage | StoreFiles | StoredFiles
_OfStores = _OfReading | SendImage | ImageSent | ExpectImage | StopNode
_OfServe = AcquireEngine | AcquiredEngine | ReleaseEngine | FetchModel
_Message = Command | Answer | AgentRequest | NodeState | NoRoomAnswer | _OfStores | _OfServe | Done | Event | Failure
encode = msgspec.msgpack.encode
_decoder = msgspec.msgpack.Decoder(_Message)


def decode(data: bytes) -> Any:
    return _decoder.decode(data)


def expect(answer: object, kind: type[Reply]) -> Reply:
    if isinstance(answer, Failure):
        raise error_for(answer.exit_code, answer.message)
    if not isinstance(answer, kind):
        raise SnapserveError(f"The answer was {type(answer).__name__}. Install the same snapserve on every node.")
    return answer
