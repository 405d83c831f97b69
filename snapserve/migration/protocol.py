"""A migration, as a state machine. No I/O.

Until COMMIT the source is untouched and owns every request, so any failure is undone by dropping what the destination
has. COMMIT happens inside the gateway, in one step. An engine that adopted the requests, and whose answer was lost,
is therefore simply cut off.
"""

import enum
from dataclasses import dataclass

MAX_ROUNDS = 12
_FEW_BLOCKS = 0.25  # For each sequence. The last copy has a block of each in any case.
_SHORT_SECONDS = 0.05  # What happens during the last round is caught up on while the streams stand still.
_CHEAP_SECONDS = 0.2
_CHEAP_RETRIES = 2  # Such rounds vary by chance. Stopping at the first longer one would hand over at a bad moment.


class MigrationStep(enum.Enum):
    PREPARE = "preparing"
    """The destination takes each request, and waits."""
    COPY = "copying"
    """The destination catches up on the journals, and gets the blocks that have been filled since the last round."""
    HOLD = "holding"
    """The gateway holds back the source's events, and the last blocks are copied."""
    ADOPT = "handing over"
    """The destination starts to decode the requests."""
    COMMIT = "committing"
    """The gateway switches to the destination, and disconnects from the source."""
    WARM = "sending the prefix cache"
    UNDO = "undoing"
    """The gateway disconnects from the destination, and passes on what it has held back."""
    RELEASE = "releasing"
    """Both engines release the blocks that they hold for the migration."""
    DONE = "done"


@dataclass(frozen=True)
class CopyRound:
    """What one round of copying did."""

    blocks: int
    sequences: int
    seconds: float
    sent_first_drafts: bool = False
    """This round also sent the first drafts, so it may be longer than the last although the work is shrinking."""


class MigrationProtocol:
    """The order of a migration's steps. Do `step`, and then call `succeeded` or `failed`, until it is DONE."""

    def __init__(self, deadline: float, copies_prefix_cache: bool = True) -> None:
        self.step = MigrationStep.PREPARE
        self.deadline = deadline
        self._copies_prefix_cache = copies_prefix_cache
        self.rounds = 0
        self.has_committed = False
        self._last: CopyRound | None = None
        self._retries_left = _CHEAP_RETRIES

    def succeeded(self, now: float, copied: CopyRound | None = None) -> None:
        if self.step is MigrationStep.COMMIT:
            self.has_committed = True
        if self.step is MigrationStep.COPY:
            assert copied is not None
            self.rounds += 1
            self.step = self._step_after_round(now, copied)
            self._last = copied
        elif self.step is MigrationStep.COMMIT and (now >= self.deadline or not self._copies_prefix_cache):
            self.step = MigrationStep.RELEASE
        else:
            self.step = _NEXT[self.step]

    def failed(self) -> None:
        if self.step is MigrationStep.RELEASE:
            self.step = MigrationStep.DONE
        elif self.has_committed or self.step is MigrationStep.UNDO:
            self.step = MigrationStep.RELEASE
        else:
            self.step = MigrationStep.UNDO

    def _step_after_round(self, now: float, copied: CopyRound) -> MigrationStep:
        is_long = copied.blocks > _FEW_BLOCKS * copied.sequences or copied.seconds > _SHORT_SECONDS
        has_time = now + 2 * copied.seconds < self.deadline
        if not (is_long and has_time and self.rounds < MAX_ROUNDS):
            return MigrationStep.HOLD
        last = self._last
        shrinks = last is None or copied.blocks < last.blocks or copied.seconds < 0.75 * last.seconds
        if shrinks or copied.sent_first_drafts:
            return MigrationStep.COPY
        if copied.seconds < _CHEAP_SECONDS and self._retries_left:
            self._retries_left -= 1
            return MigrationStep.COPY
        return MigrationStep.HOLD


_NEXT = {
    MigrationStep.PREPARE: MigrationStep.COPY,
    MigrationStep.HOLD: MigrationStep.ADOPT,
    MigrationStep.ADOPT: MigrationStep.COMMIT,
    MigrationStep.COMMIT: MigrationStep.WARM,
    MigrationStep.WARM: MigrationStep.RELEASE,
    MigrationStep.UNDO: MigrationStep.RELEASE,
    MigrationStep.RELEASE: MigrationStep.DONE,
}
