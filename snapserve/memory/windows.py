"""Planning a copy: merging extents into long runs, and cutting those into windows. No I/O."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from snapserve.memory.device import Extents, Numbers
from snapserve.memory.pages import PAGE


@dataclass(frozen=True)
class Runs:
    """Runs of one contiguous range each, grouped by window."""

    _rows: list[list[int]]
    _first: list[int]

    def __len__(self) -> int:
        return len(self._first) - 1

    def __getitem__(self, window: int) -> list[list[int]]:
        return self._rows[self._first[window] : self._first[window + 1]]


def staged(extents: Extents, window: int) -> tuple[Runs, Runs]:
    """Plan a copy through buffers of `window` bytes.

    Gives the reads as (place in buffer, size, file, offset) and the writes as (place in buffer, size, address).
    Reads are whole pages, as O_DIRECT needs. Writes are exact, so memory between extents is left alone.
    """
    padded = in_pages(extents.size)
    at = np.cumsum(padded) - padded
    reads = _cut(at, padded, _joins_in_file(extents), window, extents.file, extents.offset)
    return reads, _cut(at, extents.size, _joins_in_memory(extents), window, None, extents.address)


def unstaged(extents: Extents, window: int) -> Runs:
    """Plan reads straight to their addresses, as (unused, size, file, offset, address)."""
    padded = in_pages(extents.size)
    joins = _joins_in_file(extents) & _joins_in_memory(extents)
    return _cut(np.cumsum(padded) - padded, extents.size, joins, window, extents.file, extents.offset, extents.address)


def in_pages(sizes: ArrayLike) -> Numbers:
    """Each size, rounded up."""
    return -(-np.asarray(sizes, np.int64) // PAGE) * PAGE


def _joins_in_file(extents: Extents) -> np.ndarray:
    ends = extents.offset + in_pages(extents.size)
    joins: np.ndarray = (extents.file[1:] == extents.file[:-1]) & (extents.offset[1:] == ends[:-1])
    return joins


def _joins_in_memory(extents: Extents) -> np.ndarray:
    ends = extents.address + extents.size
    joins: np.ndarray = (extents.address[1:] == ends[:-1]) & (extents.size[:-1] % PAGE == 0)
    return joins if extents.allocation is None else joins & (np.diff(extents.allocation) == 0)


def _cut(at: Numbers, sizes: Numbers, joins: np.ndarray, window: int, label: Numbers | None, *places: Numbers) -> Runs:
    """`at` lays the extents end to end. Each of `places` advances with the bytes; `label` does not."""
    if not len(at):
        return Runs([], [0])
    first = np.flatnonzero(np.r_[True, ~joins])
    starts, ends = at[first], (at + sizes)[np.r_[first[1:] - 1, -1]]
    edges = np.arange(0, ends[-1], window)
    cuts = np.sort(np.r_[starts[starts % window != 0], edges])
    run = np.searchsorted(starts, cuts, side="right") - 1
    lengths = np.minimum(np.r_[cuts[1:], ends[-1]], ends[run]) - cuts
    columns = [cuts % window, lengths, *([] if label is None else [label[first][run]])]
    columns += [place[first][run] + cuts - starts[run] for place in places]
    return Runs(np.stack(columns, axis=1).tolist(), [*np.searchsorted(cuts, edges).tolist(), len(cuts)])
