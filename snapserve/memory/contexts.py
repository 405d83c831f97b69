"""Moving another process's CUDA context to the host and back, through the driver's process checkpoint."""

from snapserve.memory.driver import CudaError, call, cu, visible_gpus

_LOCK_MILLISECONDS = 10_000


class Unsupported(CudaError):
    """The process is as it was."""


def checkpoint(pid: int) -> None:
    """Afterwards the process holds no GPU memory, and its CUDA calls wait. It must hold no imported arena."""
    visible_gpus()
    try:
        arguments = cu.CUcheckpointLockArgs()
        arguments.timeoutMs = _LOCK_MILLISECONDS
        call(cu.cuCheckpointProcessLock, pid, arguments)
    except (CudaError, RuntimeError) as error:  # cuda-python raises RuntimeError when the driver lacks a call.
        raise Unsupported(str(error)) from None
    try:
        call(cu.cuCheckpointProcessCheckpoint, pid, None)
    except CudaError as error:
        call(cu.cuCheckpointProcessUnlock, pid, None)
        raise Unsupported(str(error)) from None


def restore(pid: int) -> None:
    call(cu.cuCheckpointProcessRestore, pid, None)
    call(cu.cuCheckpointProcessUnlock, pid, None)
