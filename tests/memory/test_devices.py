"""One suite for host and CUDA memory."""

import contextlib
import errno
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import xxhash

from snapserve.memory import torch_memory
from snapserve.memory.device import Extents
from snapserve.memory.files import DataFile
from snapserve.memory.pages import PAGE, round_up
from snapserve.snapshot.image import aligned_buffer
from tests.checkpoints import MIB

RANDOM = np.random.default_rng(0).integers(0, 256, 24 * MIB, np.uint8)


@pytest.fixture
def memory(device):
    return torch_memory.settled(torch_memory.resolve(device))


@contextlib.contextmanager
def data_file(path, data, cached=True):
    with path.open("w+b") as file:
        file.write(data.tobytes())
        file.flush()
        if not cached:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with contextlib.closing(DataFile(file.fileno())) as opened:
            yield opened


def test_checksums_equal_xxhash_for_every_length_and_alignment(device, memory):
    lengths = [*range(4200), MIB - 1025, MIB - 1024, MIB - 1, MIB, MIB + 1, 5 * MIB + 77]
    starts, sizes = np.array([(start, size) for size in lengths for start in range(17)]).T
    data = torch.from_numpy(RANDOM).to(device)
    found = memory.checksums(data.data_ptr() + starts, sizes)
    expected = [xxhash.xxh3_128_digest(RANDOM[at : at + size]) for at, size in zip(starts, sizes, strict=True)]
    assert found.tobytes() == b"".join(expected)


def test_checksums_stay_inside_their_range_at_the_edges_of_an_arena(memory):
    size = 2 * MIB
    with contextlib.closing(memory.create_arena(size)) as arena:
        content = np.empty(size, np.uint8)
        memory.read(arena.address, content)
        sizes = np.arange(1, 1300)
        found = memory.checksums(arena.address + size - sizes, sizes)
    assert found.tobytes() == b"".join(xxhash.xxh3_128_digest(content[-n:]) for n in sizes)


@pytest.mark.parametrize("cached", [True, False])
def test_fill_puts_each_extent_in_its_place_and_touches_nothing_else(device, memory, tmp_path, cached):
    random = np.random.default_rng(1)
    sizes = np.array([MIB] * 9 + [1, 4095, PAGE, 4097, *random.integers(1, MIB, 20)])
    files = (np.arange(len(sizes)) > 6) * random.integers(0, 2, len(sizes))
    offsets = np.cumsum(round_up(sizes)) - round_up(sizes)
    gaps = np.r_[[0] * 9, random.integers(0, 3, len(sizes) - 9) * 7]
    places = np.cumsum(sizes + gaps) - sizes
    contents = [RANDOM, RANDOM[::-1]]
    expected = np.full(int(places[-1] + sizes[-1]) + 100, 0xAB, np.uint8)
    target = torch.from_numpy(aligned_buffer(len(expected))).fill_(0xAB).to(device)
    for file, offset, size, place in zip(files, offsets, sizes, places, strict=True):
        expected[place : place + size] = contents[file][offset : offset + size]
    done = []
    with data_file(tmp_path / "a", contents[0], cached) as a, data_file(tmp_path / "b", contents[1], cached) as b:
        torch_memory.settled(target.device)
        memory.fill(Extents([a, b], files, offsets, sizes, target.data_ptr() + places), done.append)
    assert np.array_equal(target.cpu().numpy(), expected)
    assert sum(done) == sizes.sum()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_where_nothing_can_be_pinned_a_fill_is_as_right_and_warns_once(device, memory, tmp_path, monkeypatch, caplog):
    real = memory.registered
    monkeypatch.setattr(memory, "registered", lambda address, size: real(0, size))
    for _ in range(2):
        test_fill_puts_each_extent_in_its_place_and_touches_nothing_else(device, memory, tmp_path, cached=False)
    assert caplog.text.count("not pinned") == 1


def test_a_file_system_that_refuses_direct_reads_is_read_through_the_cache(tmp_path, monkeypatch):
    import fcntl

    real = os.preadv

    def refusing(descriptor, *arguments):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "no direct reads here")
        return real(descriptor, *arguments)

    monkeypatch.setattr(os, "preadv", refusing)
    out = aligned_buffer(MIB)
    with data_file(tmp_path / "a", RANDOM[:MIB], cached=False) as file:
        assert file.read(0, out.ctypes.data, MIB) == MIB
    assert np.array_equal(out, RANDOM[:MIB])


READ_THEN_WRITE = """
import sys, torch, xxhash
from snapserve.memory import torch_memory
device, descriptor, size = torch_memory.resolve(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
storage = torch_memory.adopt(torch_memory.settled(device).map_arena(descriptor, size), size, device)
data = torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
print(xxhash.xxh3_128_hexdigest(data.cpu().numpy()), flush=True)
data.zero_().sum().item()
"""


def test_another_process_reads_an_arena_and_cannot_change_it(device, memory, tmp_path):
    size = 3 * MIB
    with contextlib.closing(memory.create_arena(size)) as arena, data_file(tmp_path / "a", RANDOM) as file:
        one = np.ones(1, np.int64)
        memory.fill(Extents([file], 0 * one, 0 * one, size * one, arena.address * one))
        descriptor = arena.share()
        command = [sys.executable, "-c", READ_THEN_WRITE, device, str(descriptor), str(size)]
        other = subprocess.run(command, pass_fds=[descriptor], capture_output=True, text=True)
        os.close(descriptor)
        assert other.stdout.strip() == xxhash.xxh3_128_hexdigest(RANDOM[:size]), other.stderr
        assert memory.checksums(arena.address * one, size * one).tobytes() == xxhash.xxh3_128_digest(RANDOM[:size])
