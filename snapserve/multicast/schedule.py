"""The interface through which a fetch learns whom to ask for each chunk."""

from collections.abc import Iterable
from typing import Protocol

Upstream = tuple[str, ...]
"""A host, by all its addresses."""
TRIES = 2
"""For one chunk from one host. A chunk may be damaged on its way, and be right the next time."""


class Lane(Protocol):
    """One connection to an upstream."""

    @property
    def upstream(self) -> Upstream: ...

    @property
    def run_size(self) -> int:
        """How many bytes it asks for together."""


class Schedule(Protocol):
    """The chunks that a host still needs. A push uses a `Backlog`, and a pull uses a `PullSchedule`."""

    upstreams: list[Upstream]
    """Those that can be reached, in the order in which they were given."""

    def add(self, chunk: int) -> None:
        """Note that one more chunk is needed."""

    def take(self, lane: Lane) -> int | None:
        """The next chunk to ask for on a lane. None if there is none for it now."""

    def take_also(self, lane: Lane, chunk: int) -> bool:
        """Lengthen the run that `take` has just begun, if this chunk is the next in line."""

    def arrived(self, lane: Lane, chunk: int) -> bool:
        """Note that a chunk came intact. False if another lane had already brought it."""

    def lacking(self, lane: Lane, chunk: int) -> None:
        """Note that the lane's upstream does not have a chunk."""

    def damaged(self, lane: Lane, chunk: int) -> None:
        """Note that the lane brought wrong bytes."""

    def closed(self, lane: Lane, unanswered: Iterable[int]) -> None:
        """Note that a lane has ended, and which of its chunks did not come."""

    def in_demand(self) -> set[Upstream]:
        """The upstreams for which a new lane would get a chunk."""

    def unavailable(self) -> int | None:
        """A chunk that no upstream in reach can give."""
