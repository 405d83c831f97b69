"""Repairing a store, keeping it to a budget, and filling its disk."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

import snapserve
from snapserve.multicast import upkeep
from snapserve.snapshot import removal
from snapserve.snapshot.image import Image
from snapserve.snapshot.store import Store
from tests.checkpoints import MIB, flip_byte, noise, pack_bytes, some_tensors, write_checkpoint
from tests.command import Command
from tests.multicast.stores import TRUST, make_image, nodes
from tests.snapshot.test_removal import skip_minutes, store_files


@pytest.mark.parametrize("helper", ["its checkpoint", "a peer"])
def test_verify_repairs_an_image(store, tmp_path, helper):
    command, peer = Command(store.root), Store(tmp_path / "peer")
    command.environment["SNAPSERVE_TOKEN"] = TRUST.token.decode()
    for each in (store, peer):
        snapserve.snapshot_checkpoint(folder := write_checkpoint(tmp_path / "m", some_tensors()), store=each.root)
    flip_byte(store, "m", "layers.1.weight")
    with nodes([peer]) as (node,):
        if helper == "a peer":
            shutil.rmtree(folder)
            command.environment["SNAPSERVE_REMOTE"] = node.addresses[0]
        assert "--repair" in command("verify", code=5).stderr
        assert "ok (repaired layers.1.weight)" in command("verify", "--repair").stdout
    command("verify")


def test_a_budget_evicts_the_oldest_images_that_are_unused_and_can_be_had_again(store, tmp_path):
    command, names = Command(store.root), ["gone", "open", "named", "old", "newer"]
    for seed, name in enumerate([*names, "new"]):
        write_checkpoint(tmp_path / name, {"w": noise(MIB, seed=seed)})
    for name in names:
        snapserve.snapshot_checkpoint(tmp_path / name, "kept by name" if name == "named" else None)
    shutil.rmtree(tmp_path / "gone")
    command.environment["SNAPSERVE_DISK_BUDGET"] = "17MiB"
    with Image.named(store, "open"):
        assert command.json("gc", "--dry-run")["evicted"] == ["old"] and len(store.names()) == 5
        assert (
            "disk budget: old, newer" in command("snapshot", tmp_path / "new").stderr and pack_bytes(store) < 17 * MIB
        )
        command.environment["SNAPSERVE_DISK_BUDGET"] = "1MiB"
        result = command("gc")
    assert "Evicted new" in result.stdout and "cannot be fetched again" in result.stderr
    assert [name.name for name in store.names()] == ["gone", "kept by name", "open"]
    command("verify")


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setenv("SNAPSERVE_DISK_BUDGET", "1KiB")
    monkeypatch.setenv("SNAPSERVE_TOKEN", TRUST.token.decode())


def test_a_budget_evicts_replaced_weights_only_if_another_store_has_them(store, tmp_path, monkeypatch, no_room):
    only_here, also_there, newest = (make_image(store.root, changed=[n]).resolve("m") for n in range(3))
    peer = make_image(tmp_path / "peer", changed=[1])
    assert upkeep.keep_to_budget(store) == [] and len(store.image_ids()) == 3
    with nodes([store, peer]) as both:
        monkeypatch.setenv("SNAPSERVE_REMOTE", ",".join(node.addresses[0] for node in both))
        assert upkeep.keep_to_budget(store) == [f"{also_there[:12]} (was m)"]
    assert set(store.image_ids()) == {only_here, newest} and [name.name for name in store.names()] == ["m"]


def test_a_budget_evicts_a_hub_model_only_if_the_hub_or_its_cache_still_has_it(store, tmp_path, monkeypatch, no_room):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/models--org--model"
    folder = write_checkpoint(repository / "snapshots" / ("a" * 40), {"w": noise(9)})
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(folder.name)
    head = SimpleNamespace(sha=folder.name, siblings=[])

    def unreachable(*_, **__):
        raise ConnectionError

    with monkeypatch.context() as online:
        online.setattr("huggingface_hub.HfApi.model_info", lambda *_, **__: head)
        snapserve.snapshot_checkpoint("org/model")
        online.setattr("huggingface_hub.HfApi.model_info", unreachable)
        assert upkeep.keep_to_budget(store, dry_run=True) == ["org/model"]
        shutil.rmtree(repository)
        assert upkeep.keep_to_budget(store) == []
        online.setattr("huggingface_hub.HfApi.model_info", lambda *_, **__: head)
        head.sha = "b" * 40
        assert upkeep.keep_to_budget(store) == []
        head.sha = folder.name
        assert upkeep.keep_to_budget(store) == ["org/model"]


def test_a_budget_deletes_unused_files_and_removed_images_and_names_them(store, monkeypatch, no_room):
    files = store_files(store)
    with Image.named(make_image(store.root), "m"):
        removal.remove(store, "m")
    assert upkeep.keep_to_budget(store) == ["m"]
    skip_minutes(monkeypatch, 11)
    assert upkeep.keep_to_budget(store) == [files.name] and pack_bytes(store) == 0


def test_a_full_disk_says_so_and_harms_no_image(tmp_path):
    for name, size in (("small", 1), ("large", 4)):
        write_checkpoint(tmp_path / name, {"w": noise(size, MIB, seed=size)})
    (tmp_path / "disk").mkdir()
    script = """
        mount -t tmpfs -o size=10m none disk && export SNAPSERVE_HOME=disk/store && "$@" snapshot small || exit 9
        "$@" snapshot large && exit 8
        "$@" verify && "$@" gc && [ -z "$(ls disk/store/scratch)" ] && "$@" export small out
    """
    words = ["unshare", "--mount", "--map-root-user", "bash", "-c", script, "_", sys.executable, "-m", "snapserve"]
    result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert "is full" in result.stderr and "snapserve gc" in result.stderr
