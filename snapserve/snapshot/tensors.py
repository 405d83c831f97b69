"""Loading a part as torch tensors."""

from collections.abc import Mapping

import numpy as np
import torch

from snapserve.errors import InputError
from snapserve.memory import torch_memory
from snapserve.snapshot import dtypes
from snapserve.snapshot.image import Image
from snapserve.snapshot.manifest import Part, Tensor

Storages = list[torch.UntypedStorage]
CPU = torch.device("cpu")


def torch_dtype(tensor: Tensor) -> torch.dtype:
    dtype = getattr(torch, dtypes.DTYPES[tensor.dtype][1] or "", None)
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"Tensor {tensor.name} is {tensor.dtype}, which this torch has no type for. Use `export`.")
    return dtype


def view(tensor: Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    shape = dtypes.stored_shape(tensor.dtype, tensor.shape)
    empty = torch.empty(0, dtype=torch_dtype(tensor), device=storage.device)
    return empty.set_(storage, tensor.offset, shape, tensor.stride or ())


def views(part: Part, storages: Storages) -> dict[str, torch.Tensor]:
    """Every tensor by name. Tied names get one object."""
    found: dict[str, torch.Tensor] = {}
    for tensor in part.tensors:
        found[tensor.name] = found[tensor.same_as] if tensor.same_as else view(tensor, storages[tensor.blob])
    return found


def split(part: Part, arena: torch.UntypedStorage) -> Storages:
    """One storage for each blob of an arena, so that torch does not take all its tensors for views of one."""
    offsets = part.layout()[0].tolist()
    return [
        arena[offset : offset + size] if size else torch_memory.allocate(0, arena.device)
        for offset, size in zip(offsets, part.blobs, strict=True)
    ]


def load_together(image: Image, part: Part, device: torch.device) -> Storages:
    """Load into one allocation, which is quickest."""
    offsets, size = part.layout()
    arena = torch_memory.allocate(size, device)
    image.load(part, torch_memory.settled(device), arena.data_ptr() + offsets)
    return split(part, arena)


def load_apart(
    image: Image, part: Part, device: torch.device, into: Mapping[int, torch.UntypedStorage] = {}
) -> Storages:
    """Load each blob into the storage given for it, or else into a new one that can be freed alone."""
    on_host = set(part.on_host)
    storages = [
        into[blob] if blob in into else torch_memory.allocate(size, CPU if blob in on_host else device)
        for blob, size in enumerate(part.blobs)
    ]
    addresses = np.array([storage.data_ptr() for storage in storages], np.int64)
    with image.reader(part) as reader:
        chunks = reader.chunks
        for home in {storage.device for storage in storages}:
            here = np.array([storage.device == home for storage in storages])[chunks.blob]
            reader.fill(torch_memory.settled(home), here, (addresses[chunks.blob] + chunks.offset)[here], apart=True)
    return storages
