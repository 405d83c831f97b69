"""Finding out which GPUs replicas can use, without creating a CUDA context."""

import importlib.metadata
import os

from snapserve.errors import InputError


def is_cpu_build() -> bool:
    try:
        importlib.metadata.version("vllm")
        return importlib.metadata.version("torch").endswith("+cpu")
    except importlib.metadata.PackageNotFoundError:
        raise InputError(
            "Replicas need vLLM, which is not installed. Install snapserve with its `vllm` extra."
        ) from None


def has_driver() -> bool:
    return os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/dxg")


def none_is_visible() -> str:
    if (allowed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA sees no GPU with CUDA_VISIBLE_DEVICES={allowed!r}. Give numbers or UUIDs from `nvidia-smi -L`."
    return "CUDA sees no GPU. Check the driver with `nvidia-smi`."


def usable_gpus() -> list[str]:
    """The UUIDs that CUDA_VISIBLE_DEVICES allows. None where torch is a CPU build or there is no driver."""
    if is_cpu_build() or not has_driver():
        return []
    from snapserve.memory.driver import visible_gpus

    if not visible_gpus():
        raise InputError(f"This vLLM needs a GPU. {none_is_visible()}")
    return [gpu.uuid for gpu in visible_gpus()]


def models(gpus: list[str]) -> list[str]:
    """The kinds of card among these."""
    if not gpus:
        return []
    from snapserve.memory.driver import visible_gpus

    return sorted({gpu.name for gpu in visible_gpus() if gpu.uuid in gpus})


def memory(gpus: list[str]) -> dict[str, tuple[int, int]]:
    """Each GPU's free and total bytes."""
    import pynvml

    pynvml.nvmlInit()
    try:
        found = {gpu: pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(gpu)) for gpu in gpus}
        return {gpu: (int(info.free), int(info.total)) for gpu, info in found.items()}
    finally:
        pynvml.nvmlShutdown()
