import contextlib
import os
import pty
import subprocess
import sys
import termios

import pytest
from safetensors.torch import load_file

from tests.checkpoints import flip_byte, same_tensors, some_tensors, write_checkpoint
from tests.command import Command


@pytest.fixture
def snapserve(store):
    return Command(store.root)


@pytest.fixture
def model(tmp_path):
    return write_checkpoint(tmp_path / "my model; $(x) é", some_tensors(), shards=2)


def test_an_images_life(snapserve, model, tmp_path):
    made = snapserve.json("snapshot", model)
    assert made["name"] == model.name and made["bytes_added"] == made["size"]
    assert [(row["id"], row["names"], row["kind"]) for row in snapserve.json("ls")] == [
        (made["id"], [model.name], "source")
    ]
    assert made["id"][:12] in snapserve("ls").stdout
    for reference in (model.name, made["id"][:8], model):
        assert {tensor["name"] for tensor in snapserve.json("inspect", reference)["parts"][0]["tensors"]} == set(
            some_tensors()
        )
    assert "norm.weight      F32  [100]" in snapserve("inspect", model.name, "--tensors").stdout
    assert snapserve.json("verify")[0]["damaged"] == []
    assert snapserve.json("export", model.name, tmp_path / "out")["files"] == ["config.json", "model.safetensors"]
    assert same_tensors(load_file(tmp_path / "out/model.safetensors"), some_tensors())
    assert snapserve.json("rm", model.name)["images"] == [made["id"]]
    assert snapserve("gc", "--dry-run").stdout.startswith("Would free 10.5 MB")
    assert snapserve.json("gc")["bytes_freed"] >= made["size"] and snapserve.json("ls") == []


def test_damage_is_named_and_nothing_is_exported(snapserve, store, model, tmp_path):
    snapserve("snapshot", model, "--name", "m")
    flip_byte(store, "m", "layers.3.weight")
    assert snapserve.json("verify", "m", code=5)[0]["damaged"] == ["layers.3.weight"]
    assert "layers.3.weight" in snapserve("export", "m", tmp_path / "out", code=5).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["inspect", "ghost"], 4, "has no image 'ghost'"),
        (["snapshot", "./ghost"], 4, "does not exist"),
        (["snapshot", "/etc/passwd"], 3, "is of no known format"),
        (["snapshot", "x", "--name", "a\nb"], 3, "cannot be a name"),
        (["snapshot", "x", "--", "--dtype", "half"], 2, "need --engine"),
        (["warm"], 4, "holds no model"),
        (["warm", "--", "--port", "1"], 3, "before the `--`"),
        (["scale", "2"], 4, "No deployment is running"),
        (["scale", "many"], 2, "number of replicas"),
        (["logs", "../../format"], 4, "no log of"),
    ],
)
def test_mistakes_get_their_exit_code_and_a_cause(snapserve, words, code, message):
    result = snapserve(*words, code=code)
    assert message in result.stderr and not result.stdout


def test_commands_that_only_look_create_nothing(snapserve, store):
    assert (
        snapserve.json("ls")
        == snapserve.json("ps")
        == snapserve.json("verify")
        == snapserve.json("stop")["stopped"]
        == []
    )
    assert not store.root.exists()


def test_a_terminal_gets_a_progress_bar_and_stdout_stays_data(snapserve, model):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = [*snapserve.program, "snapshot", model, "--json"]
    assert subprocess.check_output(command, env=snapserve.environment, stderr=terminal).startswith(b"{")
    with contextlib.closing(os.fdopen(screen, "rb", 0)) as shown, contextlib.closing(os.fdopen(terminal)):
        assert b"Snapshotting" in shown.read(4096)


def test_help_and_ps_import_nothing_heavy():
    script = "import sys, snapserve.cli.main; print({'numpy', 'aiohttp', 'torch', 'filelock'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
