"""Checking every stored byte of an image against both of its hashes."""

from collections.abc import Iterator

import numpy as np
import xxhash
from blake3 import blake3

from snapserve.memory.device import Progress, no_progress
from snapserve.memory.threads import core_count, share_out
from snapserve.snapshot.image import Image, Reader, aligned_buffer
from snapserve.snapshot.manifest import CHUNK, CHUNK_ROW


def damaged_names(image: Image, progress: Progress = no_progress, good: set[bytes] | None = None) -> list[str]:
    """The tensors and files whose data is wrong or missing. `good` saves checking shared chunks twice."""
    names = []
    for part in [*image.header.parts, None]:
        with image.reader(part) as reader:
            blobs = _damaged_blobs(reader, progress, set() if good is None else good)
        prefix = f"{part.name}: " if part and image.header.kind == "engine" else ""
        names += [prefix + name for name in image.manifest.owners(part, blobs)]
    return names


def _damaged_blobs(reader: Reader, progress: Progress, good: set[bytes]) -> set[int]:
    chunks = reader.chunks
    rows = chunks.rows.view(np.uint8).reshape(-1, CHUNK_ROW.itemsize)
    damaged: set[int] = set()

    def work(numbers: Iterator[int]) -> None:
        buffer = aligned_buffer(CHUNK)
        for number in numbers:
            row, data = rows[number].tobytes(), buffer[: chunks.size[number]]
            if row in good or (
                reader.read_unverified(number, data)
                and blake3(data.data).digest() + xxhash.xxh3_128_digest(data.data) == row
            ):
                good.add(row)
            else:
                damaged.add(int(chunks.blob[number]))
            progress(len(data))

    share_out(len(rows), max(core_count(), 8), work)
    return damaged
