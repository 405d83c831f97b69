"""Compiling the checksum kernel with NVRTC, once per user and GPU architecture."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Any

from blake3 import blake3

from snapserve import settings
from snapserve.errors import SnapserveError

SOURCE = Path(__file__).with_name("xxh3.cu")
_DIGEST = 32


def machine_code(capability: tuple[int, int]) -> bytes:
    source, architecture = SOURCE.read_bytes(), f"sm_{capability[0]}{capability[1]}"
    cached = settings.cache() / "kernels" / f"xxh3-{architecture}-{blake3(source).hexdigest(8)}"
    with contextlib.suppress(OSError):
        data = cached.read_bytes()
        if blake3(data[_DIGEST:]).digest() == data[:_DIGEST]:
            return data[_DIGEST:]
    code = _compile(source, architecture)
    with contextlib.suppress(OSError):  # Without a cache, each process compiles for itself.
        cached.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile(dir=cached.parent, delete=False) as file:
            file.write(blake3(code).digest() + code)
        os.replace(file.name, cached)
    return code


def _compile(source: bytes, architecture: str) -> bytes:
    from cuda.bindings import nvrtc

    def output(program: Any, get_size: Any, get: Any) -> bytes:
        buffer = b" " * get_size(program)[1]
        get(program, buffer)
        return bytes(buffer)

    try:
        _, program = nvrtc.nvrtcCreateProgram(source, SOURCE.name.encode(), 0, [], [])
    except RuntimeError as error:
        raise SnapserveError("NVRTC is not installed. Install snapserve with its `cuda` extra.") from error
    try:
        options = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17"]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
            raise SnapserveError(f"NVRTC cannot compile the checksum kernel for {architecture}: {log.strip(chr(0))}")
        return output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
