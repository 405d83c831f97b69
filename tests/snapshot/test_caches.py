import json

import pytest

import snapserve
from snapserve.snapshot import caches, engine, gc
from snapserve.snapshot.image import Image
from snapserve.snapshot.packs import ChunkIndex, list_packs
from snapserve.snapshot.writer import ImageWriter
from tests.checkpoints import some_tensors, write_checkpoint
from tests.images import engine_names


@pytest.fixture
def source(store, tmp_path):
    """A source image that has an engine image."""
    snapserve.snapshot_checkpoint(write_checkpoint(tmp_path / "model", some_tensors()))
    with Image.named(store, "model") as image, ImageWriter(store) as writer:
        (part,) = image.header.parts
        engine.add_part(writer, image, {"any": "key"}, part, image.manifest.chunks(part).rows)
        yield image


def save(store, folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    caches.save(store, engine_names(store)[0], folder)


def unpacked(source, folder):
    caches.unpack(source, folder, last="plan")
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_caches_move_to_another_folder_with_the_paths_in_tritons_lists(store, source, tmp_path):
    here, there = tmp_path / "here/r", tmp_path / "there/r"
    files = {"plan": "{}", "empty": "", "t/k.cubin": f"{here}", "t/__grp__k.json": json.dumps([f"{here}/t/k.cubin"])}
    save(store, here, files | {"locks/a.lock": "", "vllm/gpu_p2p_access_cache_for_0.json": "{}"})
    gc.collect(store)
    assert unpacked(source, there) == files | {"t/__grp__k.json": json.dumps([f"{there}/t/k.cubin"])}


def test_many_files_of_all_sizes_come_back_as_they_were(store, source, tmp_path):
    sizes = [0, 1, 4096, 4097, 0] * 30 + [(3 << 20) + 1, 7] * 12
    files = {f"{number}": f"{number} ".ljust(size, "x")[:size] for number, size in enumerate(sizes)}
    save(store, tmp_path / "here/r", files)
    assert unpacked(source, tmp_path / "there/r") == files


def test_each_recipe_replaces_only_its_own_caches_and_none_is_exported(store, source, tmp_path):
    save(store, tmp_path / "first/a", {"old": "1"})
    save(store, tmp_path / "first/ab", {"other": "2"})
    save(store, tmp_path / "second/a", {"new": "3"})
    assert [unpacked(source, tmp_path / "out" / name) for name in ("a", "ab", "b")] == [
        {"new": "3"},
        {"other": "2"},
        {},
    ]
    with Image.named(store, engine_names(store)[0]) as image:
        image.write_files(tmp_path / "files")
    assert [path.name for path in (tmp_path / "files").iterdir()] == ["config.json"]


def test_a_damaged_cache_is_never_written_and_leaves_the_folder_unfinished(store, source, tmp_path):
    save(store, tmp_path / "here/r", {"plan": "{}", "z.so": "machine code"})
    with Image.named(store, engine_names(store)[0]) as image:
        index = ChunkIndex(list_packs(store))
        (pack,), (offset,) = index.find(image.manifest.rows["name"][-1:])
    with index.packs[pack].open("r+b") as file:
        file.seek(offset)
        file.write(b"M")
    with pytest.raises(snapserve.DamagedError, match=r"r/z\.so"):
        caches.unpack(source, tmp_path / "there/r", last="plan")
    assert not list(tmp_path.glob("there/r/*"))
