"""Reading and writing safetensors headers."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from snapserve.errors import InputError
from snapserve.snapshot import dtypes
from snapserve.snapshot.manifest import Count, Tensor
from snapserve.units import format_size

LARGEST_HEADER = 100_000_000  # The format's own limit.
MOST_TENSORS = 1_000_000
_LONGEST_ENTRY, _MOST_DIMENSIONS = 4096, 64
_METADATA = "__metadata__"


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


class StoredTensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: Path
    offset: int
    size: int
    memory: NDArray[np.uint8] | None = None
    """Its bytes, where the file does not have them as they are."""


def check_count(tensors: int, where: object) -> None:
    if tensors > MOST_TENSORS:
        raise InputError(
            f"{where} has {tensors:,} tensors, and the limit is {MOST_TENSORS:,}. Check that it is a model."
        )


def check_not_a_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")


def read_header(path: Path) -> tuple[list[StoredTensor], dict[str, str]]:
    """A file's tensors and metadata, checked against its length."""
    check_not_a_pointer(path)
    with path.open("rb") as file:
        length, size = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
        if length < 8:
            raise InputError(f"{path} is truncated ({length} bytes long). Download it again.")
        if LARGEST_HEADER < size < length and file.read(1) == b"{":
            limit = format_size(LARGEST_HEADER)
            raise InputError(
                f"{path} has a header of {format_size(size)}, and the limit is {limit}. Save it in shards."
            )
        if size > LARGEST_HEADER:
            raise InputError(f"{path} is not a safetensors file, or its start is damaged. Download it again.")
        if 8 + size > length:
            raise InputError(f"{path} is truncated inside its header. Download it again.")
        text = file.read(size)
    # Counted before parsing, which takes many times the text's memory. A tensor has four fields.
    check_count(count := text.count(b'"data_offsets"'), path)
    try:
        if text.count(b":") > 5 * count + MOST_TENSORS:
            raise ValueError("most of its fields are not tensors")
        entries = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(entries.pop(_METADATA, b"null"), type=dict[str, str] | None) or {}
        tensors = [_tensor(path, name, entry, 8 + size) for name, entry in entries.items()]
        end = _end_of_data(tensors, 8 + size)
    except RecursionError:
        raise InputError(f"{path} has a damaged header: it is nested too deeply. Download or save it again.") from None
    except ValueError as error:
        raise InputError(f"{path} has a damaged header: {error}. Download or save it again.") from None
    if end > length:
        raise InputError(f"{path} is truncated ({format_size(end - length)} missing). Download it again.")
    if end < length:
        raise InputError(f"{path} has {format_size(length - end)} after its last tensor. Download or save it again.")
    return tensors, metadata


def _tensor(path: Path, name: str, text: msgspec.Raw, data_start: int) -> StoredTensor:
    if len(text) > _LONGEST_ENTRY:
        raise ValueError(f"the entry of tensor {name[:200]} has {len(text)} bytes, and the limit is {_LONGEST_ENTRY}")
    entry = msgspec.json.decode(text, type=_Entry)
    if entry.dtype not in dtypes.DTYPES:
        raise ValueError(f"tensor {name} has the unknown dtype {entry.dtype!r}")
    start, stop = entry.data_offsets
    if len(entry.shape) > _MOST_DIMENSIONS or dtypes.bit_size(entry.dtype, entry.shape) != 8 * (stop - start):
        raise ValueError(f"the shape of tensor {name} does not match its {stop - start} bytes")
    return StoredTensor(name, entry.dtype, entry.shape, path, data_start + start, stop - start)


def _end_of_data(tensors: list[StoredTensor], at: int) -> int:
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.size)):
        if tensor.offset != at:
            raise ValueError(f"tensor {tensor.name} {'overlaps another' if tensor.offset < at else 'follows a gap'}")
        at += tensor.size
    return at


def encode_header(tensors: Iterable[Tensor], metadata: Mapping[str, str]) -> bytes:
    """The start of a file whose data is these tensors, in this order."""
    entries: dict[str, object] = {_METADATA: {"format": "pt", **metadata}}
    at = 0
    for tensor in tensors:
        entries[tensor.name] = _Entry(tensor.dtype, tensor.shape, (at, at + tensor.size))
        at += tensor.size
    text = msgspec.json.encode(entries)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
