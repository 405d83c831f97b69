"""Lists of buffers, as vectored reads and writes take them."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")


def neighbours(
    items: Iterable[_Item], follows: Callable[[_Item, _Item], bool], most: float = math.inf
) -> list[list[_Item]]:
    """Group the items that one call can move. `follows` is given an item and the next."""
    groups: list[list[_Item]] = []
    for item in items:
        if groups and len(groups[-1]) < most and follows(groups[-1][-1], item):
            groups[-1].append(item)
        else:
            groups.append([item])
    return groups


def after(pieces: Sequence[memoryview], size: int) -> list[memoryview]:
    """What is left of the buffers after their first `size` bytes."""
    for number, piece in enumerate(pieces):
        if size < len(piece):
            return [piece[size:], *pieces[number + 1 :]]
        size -= len(piece)
    return []
