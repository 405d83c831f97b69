"""The answers that any request may get."""

from collections.abc import Callable

import msgspec


class Tagged(msgspec.Struct, tag=True):
    """A message that carries the name of its class."""


class Compact(Tagged, omit_defaults=True):
    """A message that leaves out the fields that have their default."""


class Event(Tagged):
    text: str
    replica: str | None = None
    """Set when `text` is the phase that this replica has entered."""


OnEvent = Callable[[Event], None]


class Failure(Tagged):
    message: str
    exit_code: int


class Done(Tagged):
    size: int = 0
    stopped: list[str] = []
    agent_exits: bool = False
