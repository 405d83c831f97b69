"""How many replicas a deployment's load calls for. No I/O."""

import math


class Demand:
    def __init__(self) -> None:
        self._last_needed: dict[int, float] = {}

    def note(self, now: float, requests: int, capacity: int) -> None:
        """Record the load. `requests` are running or waiting, and one replica runs `capacity` at once."""
        self._last_needed[math.ceil(requests / capacity)] = now

    def restart(self, now: float, replicas: int) -> None:
        """Forget the earlier load, because the operator has set the count."""
        self._last_needed = {replicas: now}

    def wanted(self, now: float, replicas: int, most: int, idle_timeout: float | None) -> int:
        """The replica count for the load. It rises at once, and falls only to the peak within the idle timeout.

        It is never above `most`, even if more replicas are left from a failed `scale` or a higher limit.
        """

        def peak(since: float) -> int:
            return max((count for count, when in self._last_needed.items() if when >= since), default=0)

        kept = replicas if idle_timeout is None else min(replicas, peak(now - idle_timeout))
        return min(max(kept, peak(now)), most)
