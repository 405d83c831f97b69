"""The chunks that a host still needs, and whom to ask for each. No I/O."""

import heapq
from collections import Counter
from collections.abc import Iterable

Upstream = tuple[str, ...]
"""A host, by all its addresses."""
_TRIES = 2  # A chunk may be damaged on its way, and be right the next time.


class Backlog:
    def __init__(self, chunks: Iterable[int]) -> None:
        self.upstreams: list[Upstream] = []
        """Those that can be reached, best first."""
        self._usual = sorted(chunks)
        self._strays: set[int] = set()
        self._refusals: dict[int, Counter[Upstream]] = {}

    def add(self, chunk: int) -> None:
        if chunk in self._refusals:
            self._strays.add(chunk)
        else:
            heapq.heappush(self._usual, chunk)

    def refused(self, chunk: int, upstream: Upstream) -> None:
        """It lacked the chunk, or gave wrong bytes."""
        self._refusals.setdefault(chunk, Counter())[upstream] += 1
        self.add(chunk)

    def take(self, upstream: Upstream) -> int | None:
        """Lowest first, because hosts further down the chain wait for them in that order."""
        if strays := [chunk for chunk in self._strays if self._holder(chunk) == upstream]:
            self._strays.remove(chunk := min(strays))
            return chunk
        return heapq.heappop(self._usual) if self._usual and self.upstreams[:1] == [upstream] else None

    def in_demand(self) -> set[Upstream]:
        return {*self.upstreams[: bool(self._usual)], *filter(None, map(self._holder, self._strays))}

    def hopeless(self) -> int | None:
        """A chunk that no upstream in reach can give."""
        return next((chunk for chunk in self._strays if self._holder(chunk) is None), None)

    def _holder(self, chunk: int) -> Upstream | None:
        refusals = self._refusals[chunk]
        return min((u for u in self.upstreams if refusals[u] < _TRIES), key=refusals.__getitem__, default=None)
