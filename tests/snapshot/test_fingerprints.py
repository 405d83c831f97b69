"""Writes that leave a file's times as they are."""

import contextlib
import errno
import fcntl
import mmap
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

import snapserve
from snapserve.memory.pages import is_on_tmpfs
from snapserve.snapshot import source
from snapserve.snapshot.checkpoint import read_checkpoint
from tests.checkpoints import MIB, noise, same_tensors, write_checkpoint

BETWEEN_SAMPLES = 123_456


@pytest.fixture
def model(store, tmp_path):
    return write_checkpoint(tmp_path / "m", {"w": noise(MIB)})


@contextlib.contextmanager
def trainer(model):
    """A writer with a memory map. It yields a step, which changes a byte of a page that is already dirty."""
    with (model / "model.safetensors").open("r+b") as file, mmap.mmap(file.fileno(), 0) as weights:

        def step(*_):
            weights[BETWEEN_SAMPLES] = (weights[BETWEEN_SAMPLES] + 1) % 256

        step()
        yield step


def is_current(store, model):
    with source.current(store, str(model)) as image:
        return same_tensors(snapserve.load_tensors(image.id), load_file(model / "model.safetensors"))


def refuse_leases(monkeypatch, code):
    real = fcntl.fcntl

    def refusing(file, command, *arguments):
        if command == fcntl.F_SETLEASE:
            raise OSError(code, os.strerror(code))
        return real(file, command, *arguments)

    monkeypatch.setattr(fcntl, "fcntl", refusing)


def test_a_file_that_is_open_for_writing_is_read_again_while_it_is_open_and_after(store, model):
    with trainer(model) as step:
        assert is_current(store, model)
        step()
        assert is_current(store, model)
        step()
        assert not source.is_unchanged(store, str(model), store.resolve("m"))
    assert not source.is_unchanged(store, str(model), store.resolve("m"))
    assert is_current(store, model)
    assert source.is_unchanged(store, str(model), store.resolve("m"))


def test_a_writer_that_comes_after_the_snapshot_is_noticed_on_tmpfs(store):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        model = write_checkpoint(Path(folder) / "m", {"w": noise(MIB)})
        assert is_current(store, model)
        with (model / "model.safetensors").open("r+b") as file, mmap.mmap(file.fileno(), 0) as weights:
            # On tmpfs, a write to a page that was read first changes no time at all.
            weights[BETWEEN_SAMPLES] ^= 1
            assert is_current(store, model)
            weights[BETWEEN_SAMPLES] ^= 2
        assert is_current(store, model)


def test_a_write_through_a_memory_map_during_a_snapshot_stores_nothing(store, model):
    with trainer(model) as step, pytest.raises(snapserve.InputError, match="changed while it was being read"):
        source.write(store, read_checkpoint(model), "m", str(model), step)
    assert not store.image_ids()


def test_a_write_to_another_users_file_is_noticed(store, model, monkeypatch):
    with (model / "config.json").open() as file:
        if is_on_tmpfs(file.fileno()):
            pytest.skip("needs a temporary folder on a disk")
    refuse_leases(monkeypatch, errno.EACCES)
    with trainer(model) as step:
        assert is_current(store, model)
        step()
        assert is_current(store, model)


def test_a_file_on_nfs_is_not_taken_to_be_open_for_writing(store, model, monkeypatch):
    refuse_leases(monkeypatch, errno.EAGAIN)
    monkeypatch.setattr("psutil.disk_partitions", lambda all: [SimpleNamespace(mountpoint=model, fstype="nfs4")])
    assert source.is_unchanged(store, str(model), snapserve.snapshot_checkpoint(model).id)


def test_a_fingerprint_from_the_clock_tick_of_a_write_is_not_stored(store, model, monkeypatch):
    def write_while_waiting(seconds):
        with (model / "model.safetensors").open("r+b") as file:
            os.pwrite(file.fileno(), b"new", BETWEEN_SAMPLES)
        os.utime(model / "model.safetensors", (0, 0))  # The time differs, however soon after the last write.

    monkeypatch.setattr("time.sleep", write_while_waiting)
    with pytest.raises(snapserve.InputError, match="changed while it was being read"):
        snapserve.snapshot_checkpoint(model)
