"""What `gc` keeps: a model until the user removes it, and files while something needs them."""

import subprocess
import time

import pytest
import torch

import snapserve
from snapserve.multicast import pull
from snapserve.snapshot import engine, removal, source
from snapserve.snapshot.gc import collect
from snapserve.snapshot.image import Image
from snapserve.snapshot.manifest import CHECKPOINT, FILES, File, Header, Manifest, Part, image_id
from snapserve.snapshot.store import Store
from snapserve.snapshot.view import write_view
from snapserve.snapshot.writer import ImageWriter
from tests.checkpoints import flip_byte, noise, pack_bytes, same_tensors, write_checkpoint
from tests.command import Command
from tests.multicast.stores import TRUST, nodes, send

FIRST, SECOND = {"w": noise(9)}, {"w": noise(9, seed=1)}


@pytest.fixture
def first(store, tmp_path):
    """The id of the model `m`."""
    return snapserve.snapshot_checkpoint(write_checkpoint(tmp_path / "m", FIRST)).id


def by_snapshot(store, folder):
    snapserve.snapshot_checkpoint(folder)


def by_warm(store, folder):
    source.current(store, str(folder)).close()


def by_name(store, folder):
    snapserve.snapshot_checkpoint(folder.rename(folder.with_name("other")), "m")


def by_module(store, folder):
    snapserve.snapshot_module(torch.nn.ParameterDict(SECOND), "m")


def by_pull(store, folder):
    snapserve.snapshot_checkpoint(folder, store=folder.with_name("peer"))
    with nodes([Store(folder.with_name("peer"))]) as (node,):
        pull.pull(store, pull.find("m", node.addresses, TRUST))


def by_push(store, folder):
    snapserve.snapshot_checkpoint(folder, store=folder.with_name("peer"))
    with nodes([store]) as targets:
        send(Store(folder.with_name("peer")), targets)


@pytest.mark.parametrize("replace", [by_snapshot, by_warm, by_name, by_module, by_pull, by_push])
def test_replaced_weights_stay_until_they_are_removed(store, first, tmp_path, replace):
    replace(store, write_checkpoint(tmp_path / "m", SECOND))
    assert same_tensors(snapserve.load_tensors("m"), SECOND)
    assert collect(store).images == []
    with source.current(store, first[:12]) as served:
        assert served.id == first and (write_view(served) / "config.json").exists()
    assert same_tensors(snapserve.load_tensors(first), FIRST)
    assert removal.remove(store, first[:12]).images == [first]


def test_the_commands_show_replaced_weights_and_name_what_they_delete(store, first, tmp_path):
    command = Command(store.root)
    second = snapserve.snapshot_checkpoint(write_checkpoint(tmp_path / "m", SECOND)).id
    rows = {row["id"]: (row["names"], row["former_name"], row["removed"]) for row in command.json("ls")}
    assert rows == {first: ([], "m", False), second: (["m"], None, False)}
    assert f"(was m)  {first[:12]}" in command("ls").stdout
    assert f"Kept {first[:12]} (was m)" in command("gc").stdout
    with Image(store, first) as image:
        with ImageWriter(store) as writer:
            engine.add_part(writer, image, {}, Part("rank0", [1], []), writer.add_bytes(b"w"))
        engine_image = engine.name_for({})
        assert command("rm", first[:12]).stdout.startswith(f"Removed {first[:12]}, {engine_image}.")
        assert collect(store).images == []
    assert "(was m, removed)" in command("ls").stdout
    assert f"Would delete m ({first[:12]})" in command("gc", "--dry-run").stdout
    result = command.json("gc")
    assert (result["images"], result["names"], result["kept"]) == ([first], ["m"], [])
    assert store.image_ids() == [second]


def test_a_removal_does_not_count_against_an_image_that_was_stored_again(store, first, tmp_path):
    with Image(store, first):
        removal.remove(store, "m")
    snapserve.snapshot_checkpoint(tmp_path / "m")
    snapserve.snapshot_checkpoint(write_checkpoint(tmp_path / "m", SECOND))
    assert collect(store).kept == [first] and same_tensors(snapserve.load_tensors(first), FIRST)


def test_an_image_that_is_stored_again_and_replaced_while_gc_runs_stays(store, first, tmp_path, monkeypatch):
    with Image(store, first):
        removal.remove(store, "m")

    def meanwhile(*_):
        snapserve.snapshot_checkpoint(tmp_path / "m")
        snapserve.snapshot_checkpoint(write_checkpoint(tmp_path / "m", SECOND))

    monkeypatch.setattr("snapserve.snapshot.gc._refuse_if_incomplete", meanwhile)
    assert collect(store).images == [] and same_tensors(snapserve.load_tensors(first), FIRST)


def test_an_image_can_be_removed_from_a_full_disk(first, tmp_path):
    (tmp_path / "disk").mkdir()
    command = Command(tmp_path / "disk/store")
    script = f"""
        mount -t tmpfs -o size=1m none disk && cp -r store disk || exit 9
        cat /dev/zero >disk/rest
        flock --shared disk/store/images/{first} "$@" rm m && "$@" gc
    """
    words = ["unshare", "--mount", "--map-root-user", "bash", "-c", script, "_", *command.program]
    result = subprocess.run(words, cwd=tmp_path, env=command.environment, capture_output=True, text=True)
    assert f"Deleted m ({first[:12]})" in result.stdout, result.stderr


def store_files(store, content=b"{{ messages }}"):
    with ImageWriter(store) as writer:
        manifest = Manifest(Header(FILES, [], [File("chat/template.jinja", len(content))]), writer.add_bytes(content))
        return writer.commit(manifest, f"files/{image_id(manifest.encode())[:12]}")


def skip_minutes(monkeypatch, minutes):
    now = time.time
    monkeypatch.setattr("time.time", lambda: now() + 60 * minutes)


def store_checkpoint(store, name, record=b"{}", bases=()):
    with ImageWriter(store) as writer:
        header = Header(CHECKPOINT, [], [File("checkpoint.json", len(record), CHECKPOINT)], bases=list(bases))
        return writer.commit(Manifest(header, writer.add_bytes(record)), name).id


def test_a_checkpoint_goes_when_a_checkpoint_takes_its_name_and_stays_when_a_model_does(store, first, tmp_path):
    older, newer = (store_checkpoint(store, "saved", record) for record in (b"1", b"2"))
    assert collect(store).images == [older]
    snapserve.snapshot_checkpoint(tmp_path / "m", "saved")
    assert collect(store).kept == [newer]


def test_files_go_once_they_are_old_and_nothing_needs_them(store, monkeypatch):
    unused, leased, base, renewed = (store_files(store, bytes([n])) for n in range(4))
    (view := store.views / unused.id).mkdir()
    store_checkpoint(store, "saved", bases=[base.id])
    skip_minutes(monkeypatch, 9)
    assert collect(store).images == []
    store_files(store, bytes([3]))
    skip_minutes(monkeypatch, 2)
    with Image(store, leased.id):
        assert collect(store, dry_run=True).names == [unused.name] == collect(store).names
    assert {name.name for name in store.names()} == {leased.name, base.name, renewed.name, "saved"}
    assert not view.exists()
    removal.remove(store, "saved")
    skip_minutes(monkeypatch, 9)
    assert len(collect(store).images) == 3 and not store.names() and pack_bytes(store) == 0


def test_files_that_are_stored_again_while_gc_runs_stay(store, monkeypatch):
    files = store_files(store)
    skip_minutes(monkeypatch, 11)
    monkeypatch.setattr("snapserve.snapshot.gc._refuse_if_incomplete", lambda *_: store_files(store))
    assert collect(store).images == [] and store.resolve(files.name) == files.id


def test_the_commands_handle_an_image_of_files(store, tmp_path):
    command, files = Command(store.root), store_files(store)
    assert command("ls").stdout.splitlines()[1].split()[:3] == [files.name, files.id[:12], "files"]
    assert "chat/template.jinja" in command("inspect", files.name).stdout
    assert command.json("export", files.name, tmp_path / "out")["files"] == ["chat/template.jinja"]
    assert (tmp_path / "out/chat/template.jinja").read_text() == "{{ messages }}"
    with pytest.raises(snapserve.InputError, match="holds files, not a model"):
        snapserve.load_tensors(files.name)
    with nodes([peer := Store(tmp_path / "peer")]) as targets:
        send(store, targets, reference=files.name)
    assert peer.resolve(files.name) == files.id
    flip_byte(store, files.name, "chat/template.jinja")
    assert command.json("verify", code=5)[0]["damaged"] == ["chat/template.jinja"]
    assert command.json("rm", files.name)["images"] == [files.id]
