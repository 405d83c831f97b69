"""Reading the tensors of a `torch.save` file, through torch's loader that runs none of its code."""

import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

from snapserve.errors import InputError
from snapserve.snapshot import dtypes
from snapserve.snapshot.safetensors import StoredTensor, check_count, check_not_a_pointer


def read_tensors(path: Path) -> list[StoredTensor]:
    """One that lies in the file as it is gets its place there, and is read later like any other."""
    try:
        import torch
    except ImportError:
        raise InputError(f"{path} is a PyTorch checkpoint, and reading it needs torch. Install it.") from None
    check_not_a_pointer(path)
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            is_mapped = _is_plain_archive(path)
            state = torch.load(path if is_mapped else file, "cpu", weights_only=True, mmap=is_mapped)
    except OSError:
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            cause = f"would run {found[1]} when it is loaded, which snapserve never does. Save only its state_dict"
        else:
            cause = "is truncated, damaged or not a PyTorch checkpoint. Download or save it again"
        raise InputError(f"{path} {cause}.") from None
    if not isinstance(state, dict) or any(isinstance(value, dict | list | tuple) for value in state.values()):
        raise InputError(f"{path} is not a state_dict: its tensors are nested. Save the model's own state_dict.")
    tensors = {str(name): value for name, value in state.items() if isinstance(value, torch.Tensor)}
    check_count(len(tensors), path)
    mappings = _mappings() if is_mapped else []
    return [_stored(path, name, tensor.detach(), mappings) for name, tensor in tensors.items()]


def _is_plain_archive(path: Path) -> bool:
    """torch would map compressed or big-endian data too, and give its bytes as they lie."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        orders = {archive.read(name) for name in archive.namelist() if name.endswith("/byteorder")}
        return orders <= {b"little"} and all(each.compress_type == zipfile.ZIP_STORED for each in archive.infolist())


def _mappings() -> list[tuple[int, int, int]]:
    """This process's files in memory: where each starts and ends, and its offset in the file."""
    rows = [line.split(None, 5) for line in Path("/proc/self/maps").read_bytes().splitlines()]
    spans = [(*row[0].split(b"-"), row[2]) for row in rows if row[4] != b"0"]
    return [(int(start, 16), int(end, 16), int(offset, 16)) for start, end, offset in spans]


def _stored(path: Path, name: str, tensor: Any, mappings: list[tuple[int, int, int]]) -> StoredTensor:
    import torch

    kind = str(tensor.dtype).removeprefix("torch.")
    dtype = next((ours for ours, (_, theirs) in dtypes.DTYPES.items() if theirs == kind), None)
    if dtype is None or tensor.layout != torch.strided or tensor.is_meta or type(tensor) is not torch.Tensor:
        raise InputError(f"Tensor {name} in {path} is sparse, quantised or without data. Save it as a plain tensor.")
    shape = (*tensor.shape[:-1], 2 * tensor.shape[-1]) if dtype == "F4" else tuple(tensor.shape)
    if not tensor.nbytes:
        return StoredTensor(name, dtype, shape, path, 0, 0)
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        for start, end, offset in mappings:
            if start <= tensor.data_ptr() < end:
                return StoredTensor(name, dtype, shape, path, offset + tensor.data_ptr() - start, tensor.nbytes)
    plain = tensor.resolve_conj().resolve_neg().reshape(-1).contiguous()
    plain = plain if plain.stride() == (1,) else plain.clone(memory_format=torch.contiguous_format)
    return StoredTensor(name, dtype, shape, path, 0, tensor.nbytes, plain.view(torch.uint8).numpy())
