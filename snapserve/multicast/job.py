"""A node's part in one push. It goes on if the push dies, because other hosts may have the rest."""

import logging
import threading
from collections.abc import Callable

import msgspec

from snapserve.errors import SnapserveError
from snapserve.multicast.fetch import Fetch
from snapserve.multicast.messages import Cancel, Route
from snapserve.multicast.wire import PeerError, Wire
from snapserve.units import format_size

logger = logging.getLogger("snapserve")

_REPORT_SECONDS = 0.1


class Job:
    def __init__(self, name: str, fetch: Fetch, work: Callable[[], None]) -> None:
        self._name, self._fetch = name, fetch
        self._error: Exception | None = None
        self._ended = threading.Event()
        threading.Thread(target=self._run, args=(work,), name="snapserve-fetch").start()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
            logger.info("Stored %s, after receiving %s.", self._name, format_size(self._fetch.progress().received))
        except Exception as error:
            logger.warning("%s was not stored: %s", self._name, error)
            # What an upstream did is this job's failure, and no fault of the connection to the push.
            self._error = SnapserveError(str(error)) if isinstance(error, PeerError) else error
        self._ended.set()

    def cancel(self, reason: str) -> None:
        self._fetch.fail(SnapserveError(reason))

    def wait(self) -> None:
        self._ended.wait()

    def attend(self, wire: Wire) -> None:
        """Report and take orders until the push ends, even when done: others may still be routed to this host."""
        while True:
            has_ended = self._ended.wait(_REPORT_SECONDS)
            if has_ended and self._error:
                raise self._error
            wire.send(msgspec.structs.replace(self._fetch.progress(), done=has_ended))
            seconds = 10 * _REPORT_SECONDS * has_ended
            while wire.ready(seconds):
                order, seconds = wire.receive((Route, Cancel)), 0
                if not isinstance(order, Route):
                    return self.cancel("The push was cancelled.")
                self._fetch.route(order)
