"""Where torch meets raw memory."""

import weakref

import numpy as np
import torch

from snapserve.errors import InputError
from snapserve.memory.device import Arena, Device
from snapserve.memory.host import HOST
from snapserve.memory.pages import HUGE_PAGE, Mapping, view


def resolve(device: torch.device | str | int) -> torch.device:
    """Name the device in full, so that two names of one GPU compare equal."""
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise InputError(f"snapserve works with CPU and CUDA memory, not with {device}.")
    if not torch.cuda.is_available():
        raise InputError(f"torch sees no GPU, so {device} cannot be used. Pass device='cpu'.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def settled(device: torch.device) -> Device:
    """The memory of `device`, once torch's queued work on it has finished."""
    if device.type == "cpu":
        return HOST
    from snapserve.memory.cuda import cuda_device

    torch.cuda.synchronize(device)
    return cuda_device(device.index)


def allocate(size: int, device: torch.device) -> torch.UntypedStorage:
    if device.type == "cuda" or size < HUGE_PAGE:
        return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
    # Page-aligned for O_DIRECT, which torch's own allocator is not.
    mapping = Mapping(size)
    return _host_storage(mapping.address, size, mapping)


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class _Lease:
    """Closes an arena when the last tensor in it is gone."""

    def __init__(self, arena: Arena, size: int) -> None:
        weakref.finalize(self, arena.close).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (arena.address, False),
            "version": 3,
        }


def adopt(arena: Arena, size: int, device: torch.device) -> torch.UntypedStorage:
    """The arena as a storage that owns it."""
    lease = _Lease(arena, max(size, 1))
    if device.type == "cuda":
        return torch.as_tensor(lease, device=device).untyped_storage()
    return _host_storage(arena.address, max(size, 1), lease)


class _OwningArray(np.ndarray):
    owner: object


def _host_storage(address: int, size: int, owner: object) -> torch.UntypedStorage:
    array = _OwningArray(size, np.uint8, view(address, size))
    array.owner = owner
    return torch.from_numpy(array).untyped_storage()
