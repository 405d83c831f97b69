"""A migration, as a state machine. No I/O.

Until COMMIT the source is untouched and owns every request, so any failure is undone by dropping what the destination
has. COMMIT happens inside the gateway, in one step. An engine that adopted the requests, and whose answer was lost,
is therefore simply cut off.
"""

import enum
from dataclasses import dataclass

MOST_ROUNDS = 12
_FEW_BLOCKS = 0.25  # For each sequence. The last copy has a block of each in any case.
_SHORT_SECONDS = 0.05  # What happens during the last round is caught up on while the streams stand still.


class Step(enum.Enum):
    PREPARE = "preparing"
    """The destination takes each request, and waits."""
    COPY = "copying"
    """It catches up on the journals, and gets the blocks that have been filled since the last round."""
    HOLD = "holding"
    """The gateway holds back the source's events, and the last blocks are copied."""
    ADOPT = "handing over"
    COMMIT = "committing"
    """The gateway turns to the destination, and hangs up on the source."""
    WARM = "sending the prefix cache"
    UNDO = "undoing"
    """The gateway hangs up on the destination, and passes on what it has held back."""
    RELEASE = "releasing"
    """Both engines let go of the blocks that they hold for this."""
    DONE = "done"


@dataclass(frozen=True)
class Copied:
    blocks: int
    sequences: int
    seconds: float
    starts_over: bool = False
    """It did more than the rounds before, which the next need not do again."""


class Protocol:
    """Do `step`, and then call `succeeded` or `failed`, until it is DONE."""

    def __init__(self, deadline: float, warms: bool = True) -> None:
        self.step, self.deadline, self._warms = Step.PREPARE, deadline, warms
        self.rounds = 0
        self.has_committed = False
        self._last: Copied | None = None

    def succeeded(self, now: float, copied: Copied | None = None) -> None:
        self.has_committed |= self.step is Step.COMMIT
        if self.step is Step.COPY:
            assert copied is not None
            self.rounds += 1
            self.step = Step.COPY if self._another_round_helps(now, copied) else Step.HOLD
            self._last = copied
        elif self.step is Step.COMMIT and (now >= self.deadline or not self._warms):
            self.step = Step.RELEASE
        else:
            self.step = _NEXT[self.step]

    def failed(self) -> None:
        if self.step is Step.RELEASE:
            self.step = Step.DONE
        else:
            self.step = Step.RELEASE if self.has_committed or self.step is Step.UNDO else Step.UNDO

    def _another_round_helps(self, now: float, copied: Copied) -> bool:
        last = self._last
        shrinks = last is None or copied.blocks < last.blocks or copied.seconds < 0.75 * last.seconds
        is_long = copied.blocks > _FEW_BLOCKS * copied.sequences or copied.seconds > _SHORT_SECONDS
        has_time = now + 2 * copied.seconds < self.deadline
        return is_long and (shrinks or copied.starts_over) and has_time and self.rounds < MOST_ROUNDS


_NEXT = {
    Step.PREPARE: Step.COPY,
    Step.HOLD: Step.ADOPT,
    Step.ADOPT: Step.COMMIT,
    Step.COMMIT: Step.WARM,
    Step.WARM: Step.RELEASE,
    Step.UNDO: Step.RELEASE,
    Step.RELEASE: Step.DONE,
}
