"""What can be known of the CUDA kernel without a GPU. `test_devices.py` runs it on one."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import xxhash

from snapserve.memory import kernel


def test_the_kernel_equals_xxhash_on_a_simulated_warp(tmp_path):
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", f"-I{kernel.SOURCE.parent}"]
    subprocess.run(["g++", *flags, Path(__file__).with_name("warp.cpp"), "-o", tmp_path / "warp.so"], check=True)
    data = np.random.default_rng(0).integers(0, 256, 20_000, np.uint8)
    ranges = [(start, size) for size in [*range(1100), 2047, 2048, 2049, 16_384] for start in (0, 1 + size % 15)]
    table = np.array([(data.ctypes.data + start, size) for start, size in ranges], np.uint64)
    ctypes.CDLL(tmp_path / "warp.so").launch(ctypes.c_void_p(table.ctypes.data), ctypes.c_uint64(len(table)))
    assert table.tobytes() == b"".join(xxhash.xxh3_128_digest(data[at : at + size]) for at, size in ranges)


def test_nvrtc_compiles_it_and_a_damaged_cache_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    code = kernel.machine_code((9, 0))
    assert code.startswith(b"\x7fELF") and b"xxh3_128" in code
    (cached,) = tmp_path.rglob("xxh3-sm_90-*")
    cached.write_bytes(cached.read_bytes()[:-100])
    assert kernel.machine_code((9, 0)) == code
