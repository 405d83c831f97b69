"""What a migration knows of one request's KV blocks."""

import itertools
from dataclasses import dataclass, field

from snapserve.gateway.attempt import Attempt
from snapserve.gateway.stream import Stream
from snapserve.migration.block_keys import NOT_NEEDED
from snapserve.migration.messages import Extent, Keys, Kv


@dataclass(eq=False)
class RequestMove:
    """One request that is being migrated."""

    stream: Stream
    owner: Attempt
    shadow: Attempt
    kv: dict[str, Kv] = field(default_factory=dict)
    outputs: dict[str, int] = field(default_factory=dict)
    """Each sequence's number of output tokens, when the source last reported its blocks."""
    drafts: dict[bytes, int] = field(default_factory=dict)
    """The source's blocks that are still being filled, by key."""
    is_copied: bool = True
    """False if the destination recomputes its KV cache."""
    _keys_sent: dict[str, list[int]] = field(default_factory=dict)

    @property
    def is_active(self) -> bool:
        """False once the request has ended, or has lost its client or one of the two replicas."""
        return self.stream.owner is self.owner and self.stream.shadow is self.shadow

    @property
    def keys(self) -> Keys:
        return [key for kv in self.kv.values() for keys in (*kv.keys, kv.states) for key in keys if key != NOT_NEEDED]

    def take_new_keys(self) -> dict[str, Kv]:
        """The keys that the destination has not been given yet. They count as given from now on."""
        new_keys = {}
        for name, kv in self.kv.items():
            first = self._keys_sent.get(name) or [0] * len(kv.keys)
            self._keys_sent[name] = list(map(len, kv.keys))
            unsent = [keys[sent:] for keys, sent in zip(kv.keys, first, strict=True)]
            new_keys[name] = Kv(kv.tokens, unsent, first, kv.states)
        return new_keys

    def count_known_keys(self) -> dict[str, list[int]]:
        """For each sequence, how many keys of each cache group the source has reported."""
        return {name: list(map(len, self.kv.setdefault(name, Kv()).keys)) for name in self.stream.transcript.outputs}

    def extend(self, extents: dict[str, Extent]) -> None:
        """Add what the source has reported for each sequence."""
        self.drafts = {}
        for sequence, extent in extents.items():
            self.outputs[sequence] = extent.outputs
            kv = self.kv[sequence]
            # A preempted sequence has less than before. What was copied of it still holds.
            kv.tokens = max(kv.tokens, extent.tokens)
            kv.keys = [[*old, *new] for old, new in itertools.zip_longest(kv.keys, extent.keys, fillvalue=())]
            kv.states = extent.states
            self.drafts |= extent.drafts

    def drop_rewritten_states(self, extents: dict[str, Extent]) -> None:
        """Forget the recurrent state of each sequence that has had another step since it was listed."""
        for sequence, kv in self.kv.items():
            if sequence not in extents or extents[sequence].states != kv.states:
                kv.states = []


def drop_unfilled(extent: Extent) -> None:
    """Leave out the blocks that are not full. The destination computes their tokens again."""
    extent.keys = [[key for key in keys if key not in extent.filled] for keys in extent.keys]
    extent.blocks = {key: block for key, block in extent.blocks.items() if key not in extent.filled}
    extent.drafts = {key: block for key, block in extent.drafts.items() if key not in extent.filled}
