"""Showing each replica's phase while a command waits."""

import shutil
import sys
import threading
import time
from typing import Self

from snapserve.cli.terminal import note, printable
from snapserve.fleet.messages import Event

_FINAL = ("serving", "standby", "failed")


class Phases:
    """On a terminal, a line for each replica that is redrawn. Elsewhere, a line for each change."""

    def __init__(self) -> None:
        self.heard = False
        self._live = sys.stderr.isatty()
        self._phases: dict[str, tuple[str, float]] = {}
        self._drawn = 0
        self._lock, self._done = threading.Lock(), threading.Event()

    def __enter__(self) -> Self:
        if self._live:
            threading.Thread(target=self._tick, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        with self._lock:
            self._phases.clear()
            self._draw()

    def show(self, event: Event) -> None:
        self.heard = True
        with self._lock:
            if self._live and event.replica:
                self._phases[event.replica] = event.text, time.monotonic()
                self._draw()
            else:
                self._draw(above=describe(event))

    def _tick(self) -> None:
        while not self._done.wait(0.1):
            with self._lock:
                self._draw()

    def _draw(self, above: str | None = None) -> None:
        if self._drawn:
            sys.stderr.write(f"\x1b[{self._drawn}F\x1b[J")
        if above is not None:
            note(above)
        columns, rows = shutil.get_terminal_size()
        shown = list(self._phases.items())[-max(rows - 1, 1) :]
        for replica, (phase, since) in shown:
            clock = "" if phase in _FINAL else f" {time.monotonic() - since:.1f} s"
            note(printable(f"{replica}: {phase}{clock}")[: columns - 1])
        self._drawn = len(shown)
        sys.stderr.flush()


def describe(event: Event) -> str:
    return f"{event.replica}: {event.text}" if event.replica else event.text
