"""Checked calls into the CUDA driver."""

import functools
import uuid
from dataclasses import dataclass
from typing import Any

from snapserve.errors import SnapserveError

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise SnapserveError(
        "GPU memory needs cuda-python, which is not installed. Install snapserve with its `cuda` extra."
    ) from error

__all__ = ["CudaError", "Gpu", "call", "cu", "visible_gpus"]


class CudaError(SnapserveError):
    pass


def call(function: Any, *arguments: Any) -> Any:
    """Call a driver function, raise on failure, and return its results without the status."""
    status, *results = function(*arguments)
    if status:
        advice = " Free GPU memory, or use another GPU." if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else ""
        raise CudaError(f"The CUDA driver refused {function.__name__}: {status.name}.{advice}")
    return results[0] if len(results) == 1 else results


@dataclass(frozen=True)
class Gpu:
    ordinal: int
    uuid: str
    name: str
    capability: tuple[int, int]
    memory: int


@functools.cache
def visible_gpus() -> list[Gpu]:
    """The GPUs that this process may use, in CUDA's order. Creates no context."""
    try:
        call(cu.cuInit, 0)
    except (CudaError, RuntimeError):  # cuda-python raises RuntimeError when there is no driver.
        return []
    return [_describe(ordinal) for ordinal in range(call(cu.cuDeviceGetCount))]


def _describe(ordinal: int) -> Gpu:
    device = call(cu.cuDeviceGet, ordinal)
    attribute = cu.CUdevice_attribute
    return Gpu(
        ordinal=ordinal,
        uuid=f"GPU-{uuid.UUID(bytes=bytes(call(cu.cuDeviceGetUuid, device).bytes))}",
        name=call(cu.cuDeviceGetName, 256, device).split(b"\0")[0].decode(),
        capability=(
            call(cu.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device),
            call(cu.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device),
        ),
        memory=call(cu.cuDeviceTotalMem, device),
    )
