"""Building a model with no memory behind its weights."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from snapserve.units import KIB

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full)
_LARGEST_REAL = 256 * KIB


class Hollow(TorchFunctionMode):
    """Puts large new tensors on the meta device, and leaves the rest alone.

    A model built wholly on the meta device comes out different: transformers skips steps there, and constants
    that a layer computes for itself have no values.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES and not any(kwargs.get(name) is not None for name in ("device", "out", "pin_memory")):
            hollow = func(*args, **{**kwargs, "device": "meta"})
            if hollow.nbytes > _LARGEST_REAL:
                return hollow
        return func(*args, **kwargs)
