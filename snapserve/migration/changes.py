"""Weights that were changed in place, found by hashing them where they lie."""

import numpy as np
import torch
import xxhash

from snapserve.errors import DamagedError, InputError, SnapserveError
from snapserve.memory import torch_memory
from snapserve.memory.device import CHECKSUM, Digests, Numbers
from snapserve.migration.kv_buffer import KVBuffer, split
from snapserve.migration.messages import Fingerprint
from snapserve.migration.rank_messages import BufferContents, Change
from snapserve.snapshot import manifest
from snapserve.snapshot.capture import Capture
from snapserve.snapshot.manifest import Part


class WeightDiff:
    """Finds, reads and writes the chunks of one rank's weights that differ from what was loaded."""

    def __init__(self, part: Part, storages: list[torch.UntypedStorage], base: Digests) -> None:
        """`base` has each chunk's checksum as it was loaded."""
        self._part = part
        self._storages = storages
        self._base = base
        self._blob, self._offset, self._size = manifest.cut(part.blobs)
        # The other tensors are tables that a model computes for itself, and kernels' scratch.
        self._names = {t.blob: t.name for t in part.tensors[::-1] if t.role in ("parameter", "buffer")}

    def fingerprint(self) -> Fingerprint:
        """A hash of each tensor that has changed."""
        now, changed = self._compare()
        return {
            f"weights of {self._names[blob]}": xxhash.xxh3_128_hexdigest(now.checksums[self._blob == blob].tobytes())
            for blob in np.unique(self._blob[changed]).tolist()
        }

    def gather(self) -> KVBuffer:
        """Read the changed chunks into a buffer."""
        now, changed = self._compare()
        changes = list(map(self._change, changed.tolist()))
        buffer = KVBuffer.blank(BufferContents(int(self._size[changed].sum()), [], True, changes))
        for chunk, piece in zip(changed.tolist(), _pieces(buffer), strict=True):
            now.read(chunk, piece)
            buffer.contents.checksums.append(xxhash.xxh3_128_digest(piece.data))
        if (_digests(buffer) != now.checksums[changed]).any():
            raise SnapserveError("its weights changed while they were read")
        return buffer

    def scatter(self, buffer: KVBuffer) -> None:
        """Write a buffer's chunks into the weights, and verify them there."""
        chunks = {self._change(chunk): chunk for chunk, blob in enumerate(self._blob.tolist()) if blob in self._names}
        written = []
        for change, piece in zip(buffer.contents.changes, _pieces(buffer), strict=True):
            if change not in chunks:
                raise InputError(f"this engine has no tensor like {change[0]}")
            _, offset, size = change
            storage = self._storages[self._blob[chunks[change]]]
            torch_memory.as_bytes(storage)[offset : offset + size].copy_(torch.from_numpy(piece))
            written.append(chunks[change])
        if (Capture(self._part, self._storages).checksums[written] != _digests(buffer)).any():
            raise DamagedError("the changed weights did not arrive as they were stored")

    def _compare(self) -> tuple[Capture, Numbers]:
        now = Capture(self._part, self._storages)
        return now, np.flatnonzero((now.checksums != self._base) & np.isin(self._blob, list(self._names)))

    def _change(self, chunk: int) -> Change:
        return self._names[int(self._blob[chunk])], int(self._offset[chunk]), int(self._size[chunk])


def _pieces(buffer: KVBuffer) -> list[np.ndarray]:
    return split(buffer.data, [size for _, _, size in buffer.contents.changes])


def _digests(buffer: KVBuffer) -> Digests:
    return np.frombuffer(b"".join(buffer.contents.checksums), CHECKSUM)
