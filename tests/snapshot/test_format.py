"""The stored format. `store-v1.tar.xz` was written by format 1, and every later release must open it as it is."""

import json
import struct
import tarfile
from pathlib import Path

import msgspec
import pytest
import torch
import xxhash
from blake3 import blake3

import snapserve
from snapserve.snapshot import engine, removal
from snapserve.snapshot.gc import collect
from snapserve.snapshot.image import Image
from snapserve.snapshot.manifest import File, Manifest
from snapserve.snapshot.store import Store, name_file
from snapserve.snapshot.verify import damaged_names
from snapserve.snapshot.writer import ImageWriter
from tests.checkpoints import same_tensors, write_checkpoint
from tests.images import engine_names

TENSORS = {"big": torch.arange(300_000, dtype=torch.int32) % 251, "scale": torch.tensor(0.5), "none": torch.empty(0, 2)}


@pytest.fixture
def old(store):
    with tarfile.open(Path(__file__).with_name("store-v1.tar.xz")) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Absent before Python 3.11.4.
        archive.extractall(store.root)
    return store


def test_a_store_of_format_1_opens_whole(old):
    assert collect(old).bytes_freed == 0
    kinds = {}
    for name in old.names():
        with Image(old, name.image) as image:
            assert damaged_names(image) == []
            kinds[image.header.kind] = image.header
    assert same_tensors(snapserve.load_tensors("source"), TENSORS)
    module = snapserve.load_tensors("module")
    assert module["tied"] is module["weight"] and module["weight"].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert module["weight"].stride() == (1, 3)
    assert [part.name for part in kinds["engine"].parts] == ["rank0", "rank1"]
    assert kinds["engine"].canary.values == [-1.5] and old.lookup(engine.name_for(kinds["engine"].key))


def test_a_checkpoint_keeps_the_id_that_format_1_gave_it(old, tmp_path):
    assert snapserve.snapshot_checkpoint(write_checkpoint(tmp_path / "again", TENSORS)).id == old.resolve("source")


def test_the_specification_is_enough_to_read_a_store(old):
    record = json.loads((old.root / "names" / blake3(b"source").hexdigest(16)).read_bytes())
    manifest = (old.root / "images" / record["image"]).read_bytes()
    magic, version, length = struct.unpack_from("<8sIQ", manifest)
    assert (magic, version, blake3(manifest).hexdigest()) == (b"SNAPIMG\n", 1, record["image"])
    chunks = {}
    for index in (old.root / "packs").glob("*.index"):
        pack = index.with_suffix(".pack").read_bytes()
        for name, offset, size in struct.iter_unpack("<32sQI", index.read_bytes()[8:-32]):
            chunks[name] = pack[offset : offset + size]
            assert offset % 4096 == 0 and blake3(chunks[name]).digest() == name
    rows = list(struct.iter_unpack("32s16s", manifest[20 + length :]))
    assert all(xxhash.xxh3_128_digest(chunks[name]) == checksum for name, checksum in rows)
    assert json.loads(manifest[20 : 20 + length])["parts"][0]["tensors"][0]["name"] == "big"
    assert chunks[rows[0][0]] + chunks[rows[1][0]] == TENSORS["big"].numpy().tobytes()


def commit_changed(store, name, **fields):
    with Image.named(store, "source") as image, ImageWriter(store) as writer:
        return writer.commit(Manifest(msgspec.structs.replace(image.header, **fields), image.manifest.rows), name).id


def test_engine_images_go_with_their_source(old):
    removal.remove(old, "source")
    assert [name.name for name in old.names()] == ["module"] and len(old.image_ids()) == 1


def test_gc_takes_the_engine_images_of_weights_that_were_replaced(old, tmp_path):
    replaced, (built,) = old.resolve("source"), engine_names(old)
    snapserve.snapshot_checkpoint(write_checkpoint(tmp_path / "new", {"w": torch.ones(3)}), "source")
    result = collect(old)
    assert (result.names, result.kept) == ([built], [replaced])
    assert [name.name for name in old.names()] == ["module", "source"]


@pytest.mark.parametrize("name", ["source", "module"])
def test_an_image_that_format_1_left_without_a_name_stays_until_it_is_removed(old, name):
    image, tensors = old.resolve(name), snapserve.load_tensors(name)
    (old.root / "names" / name_file(name)).unlink()
    assert collect(old).kept == [image] and same_tensors(snapserve.load_tensors(image), tensors)
    with Image(old, image):
        removal.remove(old, image)
    assert collect(old).images == [image]


def test_an_image_of_a_later_kind_keeps_its_base_alive(old):
    base = old.resolve("module")
    commit_changed(old, "running", kind="checkpoint", bases=[base], files=[File("config.json", 23, "cache")])
    removal.remove(old, "module")
    collect(old)
    with Image(old, base) as image:
        assert damaged_names(image) == []
    removal.remove(old, "running")
    assert collect(old).images == [base]


def test_what_a_newer_release_wrote_is_refused_by_name_and_never_collected(old):
    commit_changed(old, "newer", requires=["compressed chunks"])
    for use in (lambda: snapserve.load_tensors("newer"), lambda: collect(old)):
        with pytest.raises(snapserve.SnapserveError, match="needs compressed chunks from a newer release"):
            use()
    (old.root / "format").write_text('{"snapserve_store": 2}')
    with pytest.raises(snapserve.SnapserveError, match="has format 2"):
        Store(old.root)


def test_a_manifest_cannot_name_a_file_outside_its_folder(old):
    commit_changed(old, "escaping", files=[File("../config.json", 23)])
    with pytest.raises(snapserve.DamagedError, match="leaves its folder"):
        Image.named(old, "escaping")
