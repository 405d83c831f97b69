"""What to do with each request when time is short. No I/O."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

_TRUST = 0.8  # The share of a measured rate that is counted on.


class Choice(enum.Enum):
    FINISH = "finish"
    COPY = "copy"
    RECOMPUTE = "recompute"


@dataclass(frozen=True)
class Load:
    owed: int
    """Bytes of its KV cache that the destination lacks."""
    growth: float = 0
    """Bytes a second."""
    ends_in: float = math.inf
    """Seconds, at the latest."""


def choose(loads: Sequence[Load], rate: float | None, seconds: float, may_stay: float = 0) -> list[Choice]:
    """The link has `rate` for so many `seconds`, and the source serves for `may_stay` more. No rate means ample."""
    choices = [Choice.FINISH if load.ends_in < _TRUST * may_stay else Choice.RECOMPUTE for load in loads]
    budget = _TRUST * rate * seconds if rate else math.inf
    # Recomputing costs more than in step with the length, and copying does not.
    for number in sorted(range(len(loads)), key=lambda number: -loads[number].owed):
        cost = loads[number].owed + loads[number].growth * seconds
        if choices[number] is Choice.RECOMPUTE and cost <= budget:
            choices[number], budget = Choice.COPY, budget - cost
    return choices


def spread(sizes: Sequence[int], rooms: Sequence[int]) -> list[int | None]:
    """For each request of so many sequences, the destination that then has most room. None if none has enough."""
    left, places = list(rooms), list[int | None]()
    for size in sizes:
        best = max(range(len(left)), key=left.__getitem__, default=None)
        if best is not None and left[best] >= size:
            left[best] -= size
            places.append(best)
        else:
            places.append(None)
    return places
