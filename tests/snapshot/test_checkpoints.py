"""Checkpoints as users have them, through `snapshot` and back out through `export`."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import snapserve
from snapserve.snapshot import export, source
from snapserve.snapshot.checkpoint import read_checkpoint
from snapserve.snapshot.image import Image
from snapserve.snapshot.packs import list_packs
from tests.checkpoints import MIB, noise, pack_bytes, same_tensors, some_tensors, write_checkpoint
from tests.hub_models import GPT2

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def model(store, tmp_path):
    return write_checkpoint(tmp_path / "model", some_tensors(), shards=2)


def exported(store, reference, folder):
    with Image.named(store, reference) as image:
        export.export(image, folder)
    shards = [load_file(file) for file in folder.glob("*.safetensors")]
    tensors = {name: tensor for shard in shards for name, tensor in shard.items()}
    assert len(tensors) == sum(map(len, shards))
    return tensors


def test_a_fine_tune_of_one_tensor_adds_about_that_tensor(store, model, tmp_path):
    snapserve.snapshot_checkpoint(model)
    before, changed = pack_bytes(store), noise(640, 1024, seed=99)
    tuned = some_tensors() | {"layers.1.weight": changed}
    result = snapserve.snapshot_checkpoint(write_checkpoint(tmp_path / "tuned", tuned, shards=2))
    assert pack_bytes(store) - before == result.bytes_added == changed.nbytes
    assert same_tensors(snapserve.load_tensors("tuned"), tuned)
    assert same_tensors(snapserve.load_tensors("model"), some_tensors())


@pytest.mark.parametrize("shards", [1, 5])
def test_a_resharded_checkpoint_adds_nothing(store, model, tmp_path, shards):
    first = snapserve.snapshot_checkpoint(model)
    before = pack_bytes(store)
    second = snapserve.snapshot_checkpoint(write_checkpoint(tmp_path / "resharded", some_tensors(), shards))
    assert (second.id, second.bytes_added, pack_bytes(store)) == (first.id, 0, before)


def test_export_gives_each_tensor_once_and_the_models_files(store, model, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_SIZE", 6 * MIB)
    for name in ("tokenizer.json", "optimizer.pt", ".DS_Store", "1_Pooling/config.json", "checkpoint-5/config.json"):
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(name)
    result = snapserve.snapshot_checkpoint(model)
    assert read_checkpoint(model).left_out == [".DS_Store", "checkpoint-5/", "optimizer.pt"]
    assert same_tensors(exported(store, "model", tmp_path / "out"), some_tensors())
    assert set(os.listdir(tmp_path / "out")) == {FIRST, SECOND, INDEX, "config.json", "tokenizer.json", "1_Pooling"}
    assert snapserve.snapshot_checkpoint(tmp_path / "out").id == result.id


def test_export_never_overwrites(store, model):
    snapserve.snapshot_checkpoint(model)
    with pytest.raises(snapserve.InputError, match="not an empty folder"):
        exported(store, "model", model)


def test_the_index_decides_between_copies_and_layouts(store, model, tmp_path):
    save_file(load_file(model / SECOND) | {"layers.0.weight": noise(3)}, tmp_path / "stale")
    os.replace(tmp_path / "stale", model / SECOND)
    save_file({"other.layout": noise(3)}, model / "consolidated.safetensors")
    snapserve.snapshot_checkpoint(model)
    assert same_tensors(snapserve.load_tensors("model"), some_tensors())


def test_one_file_is_a_model_and_its_neighbours_are_not(store, tmp_path):
    save_file({"w": noise(4)}, tmp_path / "weights.safetensors")
    (tmp_path / "diary.txt").write_text("private")
    result = snapserve.snapshot_checkpoint(tmp_path / "weights.safetensors")
    assert (result.name, result.size) == ("weights", 16)


def test_types_that_torch_lacks_and_unaligned_data_survive(store, tmp_path):
    entries = {"odd": ("U8", [3], 3), "float": ("F32", [5], 20), "six": ("F6_E2M3", [4], 3), "four": ("F4", [2, 4], 4)}
    header, data = {}, b""
    for name, (dtype, shape, size) in entries.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + size]}
        data += bytes(range(len(data), len(data) + size))
    text = json.dumps(header).encode()
    (tmp_path / "odd.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    first = snapserve.snapshot_checkpoint(tmp_path / "odd.safetensors")
    with Image.named(store, "odd") as image:
        export.export(image, tmp_path / "out")
    assert first.size == len(data) and snapserve.snapshot_checkpoint(tmp_path / "out").id == first.id
    with pytest.raises(snapserve.InputError, match="six is F6_E2M3"):
        snapserve.load_tensors("odd")


def edit_index(folder, **entries):
    index = json.loads((folder / INDEX).read_text())
    (folder / INDEX).write_text(json.dumps({"weight_map": index["weight_map"] | entries}))


def leave_only(folder, name):
    for path in list(folder.iterdir()):
        path.unlink()
    (folder / name).write_text("{}")


BROKEN = {
    f"{SECOND} is missing": lambda f: (f / SECOND).unlink(),
    f"{FIRST} is missing": lambda f: [(f / name).unlink() for name in (FIRST, INDEX)],
    rf"{FIRST} is truncated \(4 B missing\)": lambda f: os.truncate(f / FIRST, (f / FIRST).stat().st_size - 4),
    "truncated inside its header": lambda f: os.truncate(f / FIRST, 20),
    "after its last tensor": lambda f: os.truncate(f / FIRST, 20 * MIB),
    "Git LFS pointer": lambda f: (f / FIRST).write_text("version https://git-lfs.github.com/spec/v1\n"),
    "not a safetensors file": lambda f: (f / FIRST).write_text("<!DOCTYPE html><p>Sign in"),
    "unknown dtype 'Q32'": lambda f: (f / FIRST).write_bytes((f / FIRST).read_bytes().replace(b'"F32"', b'"Q32"')),
    "does not match its": lambda f: (f / FIRST).write_bytes((f / FIRST).read_bytes().replace(b"[640,", b"[641,")),
    "outside its folder": lambda f: edit_index(f, secret="../other.safetensors"),
    "puts tensor ghost in": lambda f: edit_index(f, ghost=FIRST),
    f"{INDEX} is not valid JSON": lambda f: (f / INDEX).write_text("{"),
    "not a valid index: .*weight_map": lambda f: (f / INDEX).write_text("{}"),
    "link to a file that is missing": lambda f: (f / "tokenizer.json").symlink_to("nowhere"),
    "holds no weights": lambda f: leave_only(f, "config.json"),
    "is GGUF": lambda f: leave_only(f, "model.gguf"),
    "not a PyTorch checkpoint": lambda f: leave_only(f, "pytorch_model.bin"),
    "is an archive. Unpack it": lambda f: leave_only(f, "model.zip"),
    "folders in it: inner": lambda f: [(f / "inner").mkdir(), *(p.rename(f / "inner" / p.name) for p in f.glob("*.*"))],
    "several indexes": lambda f: [
        shutil.copy(f / INDEX, f / "model.safetensors.index.bf16.json"),
        (f / INDEX).rename(f / "model.safetensors.index.fp16.json"),
    ],
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_checkpoint_is_refused_before_anything_is_stored(store, model, message):
    BROKEN[message](model)
    with pytest.raises(snapserve.InputError, match=message):
        snapserve.snapshot_checkpoint(model)
    assert not store.root.exists()


def test_one_shard_is_not_taken_for_the_model(store, model):
    with pytest.raises(snapserve.InputError, match="one shard of several"):
        snapserve.snapshot_checkpoint(model / FIRST)


def test_a_checkpoint_that_changes_while_it_is_read_is_not_stored(store, model):
    def overwrite(done):
        with (model / SECOND).open("r+b") as file:
            file.seek(-1, os.SEEK_END)
            file.write(b"x")

    with pytest.raises(snapserve.InputError, match="changed while it was being read"):
        source.write(store, read_checkpoint(model), "model", str(model), overwrite)
    assert not store.image_ids() and not list_packs(store) and not list(store.scratch.iterdir())


def test_an_unchanged_checkpoint_is_not_read_again_and_a_changed_byte_is_noticed(store, model):
    reads = []

    def current_id():
        with source.current(
            store, str(model), lambda checkpoint: reads.append(1) or source.unwatched(checkpoint)
        ) as image:
            return image.id

    first = current_id()
    assert current_id() == first and len(reads) == 1
    times = (model / FIRST).stat()
    with (model / FIRST).open("r+b") as file:
        file.seek(123_457)
        file.write(b"\x01\x02")
    os.utime(model / FIRST, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert current_id() == store.resolve("model") != first


def test_two_folders_with_one_name_do_not_take_each_others(store, tmp_path):
    folders = [write_checkpoint(tmp_path / run / "final", {"w": torch.ones(n + 1)}) for n, run in enumerate("ab")]
    assert [snapserve.snapshot_checkpoint(folder).name for folder in folders * 2] == ["final", "b/final"] * 2


def test_a_hub_id_that_has_moved_on_is_not_served_stale(store, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/models--org--model"
    (repository / "refs").mkdir(parents=True)
    for seed, commit in enumerate(("a" * 40, "b" * 40)):
        write_checkpoint(repository / "snapshots" / commit, some_tensors(seed))
        (repository / "refs/main").write_text(commit)
        with source.current(store, "org/model") as image:
            assert same_tensors(snapserve.load_tensors(image.id), some_tensors(seed))
    with source.current(store, f"org/model@{'a' * 40}") as image:
        assert same_tensors(snapserve.load_tensors(image.id), some_tensors(0))
    shutil.rmtree(repository)
    with source.current(store, "org/model") as image:
        assert same_tensors(snapserve.load_tensors(image.id), some_tensors(1))


def test_a_hub_id_is_read_from_the_cache_when_the_hub_is_out_of_reach(store):
    result = snapserve.snapshot_checkpoint(GPT2)
    assert result.name == GPT2 and snapserve.load_tensors(GPT2)["wte.weight"].shape == (50257, 768)
    with pytest.raises(snapserve.SnapserveError, match="nobody/nothing is not a path"):
        snapserve.snapshot_checkpoint("nobody/nothing")
