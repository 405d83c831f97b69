"""Leases, commit order, gc and repair."""

import contextlib
import itertools
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading

import pytest

import snapserve
from snapserve.snapshot import leases, packs, removal, source
from snapserve.snapshot.checkpoint import read_checkpoint
from snapserve.snapshot.gc import collect
from snapserve.snapshot.image import Image
from snapserve.snapshot.store import Store
from snapserve.snapshot.verify import damaged_names
from tests.checkpoints import MIB, flip_byte, noise, pack_bytes, place_of, same_tensors, some_tensors, write_checkpoint

TUNED = some_tensors() | {"layers.1.weight": noise(640, 1024, seed=99)}


@pytest.fixture
def base(store, tmp_path):
    folder = write_checkpoint(tmp_path / "base", some_tensors())
    snapserve.snapshot_checkpoint(folder)
    return folder


@pytest.fixture
def tuned(tmp_path):
    return write_checkpoint(tmp_path / "tuned", TUNED)


def damaged(store, reference):
    with Image.named(store, reference) as image:
        return damaged_names(image)


def test_an_image_spans_several_packs(store, tmp_path, monkeypatch):
    monkeypatch.setattr(packs, "PACK_SIZE", 3 * MIB)
    snapserve.snapshot_checkpoint(write_checkpoint(tmp_path / "base", some_tensors()))
    assert len(packs.list_packs(store)) == 4
    assert same_tensors(snapserve.load_tensors("base"), some_tensors())


HARM = {
    "a flipped byte": lambda store: flip_byte(store, "base", "layers.3.weight"),
    "a truncated pack": lambda store: os.truncate(*place_of(store, "base", "layers.3.weight")),
    "a lost pack": lambda store: packs.list_packs(store)[0].unlink(),
    "a damaged index": lambda store: os.truncate(packs.index_of(packs.list_packs(store)[0]), 100),
}


@pytest.mark.parametrize("harm", HARM)
def test_damage_is_named_and_a_new_snapshot_repairs_it(store, base, tmp_path, harm):
    HARM[harm](store)
    assert "layers.3.weight" in damaged(store, "base")
    with pytest.raises(snapserve.DamagedError, match=r"the data of layers\.\d\.weight"):
        snapserve.load_tensors("base")
    snapserve.snapshot_checkpoint(base)
    assert damaged(store, "base") == [] and same_tensors(snapserve.load_tensors("base"), some_tensors())


def test_a_damaged_manifest_is_refused_and_can_be_replaced(store, base):
    manifest = store.images / store.resolve("base")
    manifest.write_bytes(manifest.read_bytes().replace(b"layers.1", b"layers.7"))
    with pytest.raises(snapserve.DamagedError, match="does not match its hash"):
        snapserve.load_tensors("base")
    snapserve.snapshot_checkpoint(base)
    assert damaged(store, "base") == []


def test_repair_takes_nothing_from_a_checkpoint_that_has_changed(store, base):
    flip_byte(store, "base", "layers.1.weight")
    write_checkpoint(base, TUNED)
    with Image.named(store, "base") as image, pytest.raises(snapserve.DamagedError, match="as found"):
        source.repair(image, snapserve.DamagedError("as found"))


def test_gc_frees_what_only_the_removed_image_had(store, base, tuned):
    alone = pack_bytes(store)
    snapserve.snapshot_checkpoint(tuned)
    both = pack_bytes(store)
    removal.remove(store, "base")
    planned = collect(store, dry_run=True)
    assert pack_bytes(store) == both
    assert collect(store) == planned and planned.bytes_freed == both - alone
    assert pack_bytes(store) == alone and same_tensors(snapserve.load_tensors("tuned"), TUNED)
    removal.remove(store, "tuned")
    collect(store)
    assert {path.parent.name for path in store.root.glob("*/*")} == {"locks"}


def test_an_image_stays_while_it_has_another_name(store, base):
    snapserve.snapshot_checkpoint(base, "alias")
    assert removal.remove(store, "base").images == []
    collect(store)
    assert damaged(store, "alias") == []


def test_an_image_in_use_outlives_rm_and_gc(store, base):
    with Image.named(store, "base") as image:
        assert removal.remove(store, "base").in_use == [image.id]
        assert collect(store).bytes_freed == 0
        assert damaged_names(image) == []
    assert collect(store).images == [image.id] and pack_bytes(store) == 0


def test_gc_spares_chunks_that_a_writer_has_skipped(store, base, tuned):
    removal.remove(store, "base")
    checkpoint, done = read_checkpoint(tuned), []

    def collect_meanwhile(size):
        done.append(size)
        collect(store)

    assert source.write(store, checkpoint, "tuned", str(tuned), collect_meanwhile).bytes_added == 5 * MIB // 2
    assert len(done) > 10 and same_tensors(snapserve.load_tensors("tuned"), TUNED)


def test_a_writer_does_not_wait_for_a_pack_that_gc_has_claimed(store, base, tuned):
    with leases.claim(packs.list_packs(store)[0]):
        result = snapserve.snapshot_checkpoint(tuned)
    assert result.bytes_added == result.size
    collect(store)
    assert damaged(store, "base") == damaged(store, "tuned") == []


def test_gc_deletes_nothing_while_needed_data_is_missing(store, base):
    HARM["a damaged index"](store)
    with pytest.raises(snapserve.DamagedError, match="gc deleted nothing"):
        collect(store)
    assert pack_bytes(store)


def test_readers_and_writers_are_safe_beside_a_running_gc(store, base, tuned):
    stop, failures = threading.Event(), []

    def keep_collecting():
        try:
            while not stop.is_set():
                collect(store)
        except Exception as error:
            failures.append(error)

    collector = threading.Thread(target=keep_collecting)
    collector.start()
    try:
        for _ in range(10):
            for old, new, tensors in ((base, tuned, TUNED), (tuned, base, some_tensors())):
                snapserve.snapshot_checkpoint(new)
                removal.remove(store, old.name)
                assert same_tensors(snapserve.load_tensors(new.name), tensors)
    finally:
        stop.set()
        collector.join()
    assert not failures


def replace_base(root, tuned, dies_at):
    """Snapshot, rm and gc, killed just before the given step that changes the store."""
    steps = itertools.count()

    def dying(real):
        return lambda *arguments, **options: (
            os.kill(os.getpid(), signal.SIGKILL) if next(steps) == dies_at else real(*arguments, **options)
        )

    os.replace, os.unlink = dying(os.replace), dying(os.unlink)
    store = Store(root)
    source.snapshot(store, str(tuned))
    removal.remove(store, "base")
    collect(store)


def test_a_kill_at_any_step_leaves_every_named_image_whole(store, base, tuned, tmp_path):
    size = pack_bytes(store)
    for step in itertools.count():
        copy = Store(shutil.copytree(store.root, tmp_path / "copy"))
        process = multiprocessing.get_context("fork").Process(target=replace_base, args=(copy.root, tuned, step))
        process.start()
        process.join()
        assert copy.names() and all(damaged(copy, name.name) == [] for name in copy.names())
        source.snapshot(copy, str(tuned))
        with contextlib.suppress(snapserve.NotFoundError):
            removal.remove(copy, "base")
        collect(copy)
        assert damaged(copy, "tuned") == [] and pack_bytes(copy) == size and not list(copy.scratch.iterdir())
        shutil.rmtree(copy.root)
        if process.exitcode != -signal.SIGKILL:
            break
    assert process.exitcode == 0 and step > 10


def test_a_folder_of_other_things_is_not_made_a_store(tmp_path, tuned):
    (tmp_path / "home/scratch").mkdir(parents=True)
    (tmp_path / "home/scratch/thesis.txt").touch()
    with pytest.raises(snapserve.InputError, match="is not a store"):
        snapserve.snapshot_checkpoint(tuned, store=tmp_path / "home")
    assert collect(Store(tmp_path / "home")).bytes_freed == 0 and (tmp_path / "home/scratch/thesis.txt").exists()


def test_a_store_on_tmpfs_holds_the_same_bytes_in_no_more_room(tmp_path):
    model = write_checkpoint(tmp_path / "model", some_tensors())
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        for root in (folder, tmp_path / "store"):
            snapserve.snapshot_checkpoint(model, store=root)
        (in_memory,), (on_disk,) = (packs.list_packs(Store(root)) for root in (folder, tmp_path / "store"))
        assert in_memory.read_bytes() == on_disk.read_bytes()
        assert 512 * in_memory.stat().st_blocks <= in_memory.stat().st_size + 2 * MIB
