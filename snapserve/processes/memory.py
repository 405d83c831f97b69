"""Rewriting a dump so that a restore maps most of the memory from one file, and copies only the rest."""

import functools
import mmap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snapserve.memory.device import Numbers
from snapserve.memory.pages import PAGE
from snapserve.memory.threads import core_count, share_out
from snapserve.processes import allocators, criu_files
from snapserve.processes.allocators import Pages, Range
from snapserve.snapshot.manifest import CHUNK
from snapserve.snapshot.writer import Read
from snapserve.units import KIB, MIB

_REGULAR, _HEAP, _FILE_PRIVATE, _ANONYMOUS_PRIVATE = 1, 1 << 5, 1 << 6, 1 << 9
_GROWS_DOWN = 0x100
_HARMLESS_ADVICE = 1 << mmap.MADV_HUGEPAGE | 1 << mmap.MADV_NOHUGEPAGE
_SMALLEST_MAPPING = 128 * KIB
_LONGEST_STORED_GAP = 32 * KIB  # Longer runs of zero pages are left out. Shorter ones would make many small chunks.
_LONGEST_MAPPED_GAP = MIB  # Longer ones stay anonymous, because reading a hole of the file takes time and memory.
_PAGES_AT_ONCE = 4096


@dataclass(frozen=True)
class Run:
    """Pages that lie together in the memory file."""

    offset: int
    size: int
    pages: Pages
    address: int

    def chunks(self) -> Iterator[tuple[int, Read]]:
        for start in range(0, self.size, CHUNK):
            yield min(CHUNK, self.size - start), functools.partial(self._read, self.address + start)

    def _read(self, address: int, out: NDArray[np.uint8]) -> None:
        span = self.pages.span(address, address + len(out))
        out[:] = 0
        out.reshape(-1, PAGE)[(self.pages.addresses[span] - address) // PAGE] = self.pages.data[span]


@dataclass
class MemoryFile:
    """What lies between its runs is zero."""

    size: int = 0
    runs: list[Run] = field(default_factory=list)

    def add(self, dumped: "_DumpedPages", start: int, end: int) -> int:
        """Returns the range's offset."""
        offset = self.size
        for run_start, run_end in dumped.with_data(start, end, _LONGEST_STORED_GAP):
            self.runs.append(Run(offset + run_start - start, run_end - run_start, dumped.pages, run_start))
        self.size += end - start
        return offset


def map_from_file(
    folder: Path, file_ids: Mapping[int, int], also: Mapping[int, list[Range]], maps_main_heap: bool
) -> MemoryFile:
    """Change the dump in `folder`. `also` has more ranges that may be mapped. Both mappings are by process id."""
    memory = MemoryFile()
    for pid, file_id in file_ids.items():
        path = folder / f"mm-{pid}.img"
        (described,) = criu_files.read(path, "Memory")
        dumped = _DumpedPages(folder, pid)
        areas = []
        for area in described.areas:
            is_anonymous = area.status & ~_HEAP == _REGULAR | _ANONYMOUS_PRIVATE
            ranges = _to_map(area, dumped, also.get(pid, []), maps_main_heap) if is_anonymous else []
            if is_anonymous:
                dumped.drop_zeros(area.start, area.end)
            for start, end in sorted([*ranges, *allocators.without([(area.start, area.end)], ranges)]):
                areas.append(piece := _piece(area, start, end))
                if (start, end) in ranges:
                    _point_at_file(piece, file_id, memory.add(dumped, start, end))
                    dumped.drop(start, end)
        del described.areas[:]
        described.areas.extend(areas)
        criu_files.replace(path, [described])
        dumped.write_the_rest()
    return memory


def _to_map(area: Any, dumped: "_DumpedPages", also: list[Range], maps_main_heap: bool) -> list[Range]:
    is_plain = area.protection == mmap.PROT_READ | mmap.PROT_WRITE and not area.advice & ~_HARMLESS_ADVICE
    if not is_plain or area.flags & _GROWS_DOWN:
        return []
    if area.status & _HEAP:
        return [(area.start, area.end)] if maps_main_heap else []
    ranges = [(max(start, area.start), min(end, area.end)) for start, end in also if start < area.end]
    for find in (allocators.thread_heaps, allocators.large_blocks, allocators.python_pools):
        ranges += find(dumped.pages, area.start, area.end)
    whole = allocators.merged([(start, end) for start, end in ranges if start < end])
    filled = [part for start, end in whole for part in dumped.with_data(start, end, _LONGEST_MAPPED_GAP)]
    return [(start, end) for start, end in filled if end - start >= _SMALLEST_MAPPING]


def _piece(area: Any, start: int, end: int) -> Any:
    piece = criu_files.kind("Area")()
    piece.CopyFrom(area)
    piece.start, piece.end = start, end
    return piece


def _point_at_file(area: Any, file_id: int, offset: int) -> None:
    area.status = area.status & _HEAP | _REGULAR | _FILE_PRIVATE
    area.flags &= ~mmap.MAP_ANONYMOUS
    area.file, area.offset, area.open_flags = file_id, offset, 0


class _DumpedPages:
    """One process's pages, and which of them CRIU is still to copy."""

    def __init__(self, folder: Path, pid: int) -> None:
        self._listing = folder / f"pagemap-{pid}.img"
        self._head, *runs = criu_files.read(self._listing, "PageRun", head="PagesHead")
        self._file = folder / f"pages-{self._head.pages_id}.img"
        counts = np.array([run.count for run in runs], np.int64)
        firsts = np.array([run.address for run in runs], np.int64) - (np.cumsum(counts) - counts) * PAGE
        addresses = np.repeat(firsts, counts) + np.arange(counts.sum()) * PAGE
        self._flags = np.repeat([run.flags for run in runs], counts)
        self.pages = Pages(addresses, np.memmap(self._file, np.uint8, "r").view(np.ndarray).reshape(-1, PAGE))
        self._has_data = _has_data(self.pages.data)
        self._is_copied = np.ones(len(addresses), bool)

    def with_data(self, start: int, end: int, longest_gap: int) -> list[Range]:
        """What is left of a range without its longer runs of zero pages, and those at its ends."""
        span = self.pages.span(start, end)
        stretches = allocators.runs(self.pages.addresses[span][self._has_data[span]], PAGE + longest_gap)
        return [(first, last + PAGE) for first, last in stretches]

    def drop(self, start: int, end: int) -> None:
        self._is_copied[self.pages.span(start, end)] = False

    def drop_zeros(self, start: int, end: int) -> None:
        span = self.pages.span(start, end)
        self._is_copied[span] &= self._has_data[span]

    def write_the_rest(self) -> None:
        rows = np.flatnonzero(self._is_copied)
        self._file.unlink()  # Its mapping stays readable.
        with self._file.open("wb") as file:
            for start in range(0, len(rows), _PAGES_AT_ONCE):
                file.write(self.pages.data[rows[start : start + _PAGES_AT_ONCE]].data)
        criu_files.replace(self._listing, [self._head, *self._runs(rows)])

    def _runs(self, rows: Numbers) -> Iterator[Any]:
        addresses, flags = self.pages.addresses[rows], self._flags[rows]
        breaks = np.flatnonzero((np.diff(addresses) != PAGE) | (np.diff(flags) != 0)) + 1
        for first, end in zip([0, *breaks.tolist()], [*breaks.tolist(), len(rows)], strict=True):
            fields = {"address": int(addresses[first]), "flags": int(flags[first])}
            yield criu_files.kind("PageRun")(**fields, count=end - first, short_count=end - first)


def _has_data(data: NDArray[np.uint8]) -> NDArray[np.bool_]:
    result, words = np.empty(len(data), bool), data.view(np.uint64)

    def work(numbers: Iterator[int]) -> None:
        for number in numbers:
            span = slice(number * _PAGES_AT_ONCE, (number + 1) * _PAGES_AT_ONCE)
            result[span] = np.bitwise_or.reduce(words[span], axis=1) != 0

    share_out(-(-len(data) // _PAGES_AT_ONCE), core_count(), work)
    return result
