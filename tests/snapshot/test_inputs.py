"""Models as trainers, archives, other systems and the hub leave them. `test_checkpoints.py` has the broken ones."""

import http.server
import json
import os
import threading
import zipfile

import pytest
import torch
from safetensors.torch import save_file

import snapserve
from snapserve.snapshot import dtypes, export, safetensors
from snapserve.snapshot.checkpoint import read_checkpoint
from snapserve.snapshot.image import Image
from tests.checkpoints import llama_tensors, noise, some_tensors, write_adapter, write_checkpoint, write_llama
from tests.command import Command
from tests.snapshot.test_checkpoints import exported


def awkward_tensors():
    whole = noise(600, 700)
    views = {
        "tied": whole,
        "rows": whole[100:300],
        "turned": whole.T,
        "column": whole[:1, 3],
        "wide": noise(1).expand(5),
    }
    others = {
        "scalar": torch.tensor(3),
        "none": torch.zeros(0, 4),
        "conjugate": noise(4).to(torch.complex64).mul(1j).conj(),
    }
    return {"whole": whole, "parameter": torch.nn.Parameter(noise(9).bfloat16()), **views, **others}


def compress(path):
    with zipfile.ZipFile(path) as plain:
        members = {name: plain.read(name) for name in plain.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed:
        for name, data in members.items():
            packed.writestr(name, data)


@pytest.mark.parametrize("form", ["current", "legacy", "compressed"])
def test_a_pytorch_file_gives_the_tensors_that_torch_does(store, tmp_path, form):
    (folder := tmp_path / "model").mkdir()
    torch.save(awkward_tensors(), folder / "pytorch_model.bin", _use_new_zipfile_serialization=form != "legacy")
    if form == "compressed":
        compress(folder / "pytorch_model.bin")
    snapserve.snapshot_checkpoint(folder)
    found, expected = exported(store, "model", tmp_path / "out"), awkward_tensors()
    assert found.keys() == expected.keys() and all(torch.equal(found[name], expected[name]) for name in found)
    in_memory = {tensor.name for tensor in read_checkpoint(folder).tensors if tensor.memory is not None}
    assert form != "current" or in_memory == {"turned", "wide", "conjugate"}


def test_a_trainers_sharded_pytorch_files_are_the_same_image_as_safetensors(store, tmp_path):
    tensors, folder = some_tensors(), write_checkpoint(tmp_path / "trained", {"w": noise(1)})
    (folder / "model.safetensors").unlink()
    weight_map = {name: f"pytorch_model-0000{n % 2 + 1}-of-00002.bin" for n, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        torch.save({name: tensors[name] for name in tensors if weight_map[name] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    litter = ["adapter_config.json", "adapter_model.safetensors", "optimizer.pt", "rng_state.pth", "training_args.bin"]
    for name in litter:
        (folder / name).write_text("not the model")
    assert read_checkpoint(folder).left_out == litter
    plain = snapserve.snapshot_checkpoint(write_checkpoint(tmp_path / "plain", tensors))
    assert snapserve.snapshot_checkpoint(folder).id == plain.id


class Harmful:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("cause", ["would run posix.mkdir", "tensors are nested", "is sparse", "is truncated"])
def test_a_pytorch_file_that_is_more_than_weights_is_refused_and_never_run(store, tmp_path, cause):
    more = {"would run posix.mkdir": Harmful(tmp_path / "ran"), "tensors are nested": {"inner": noise(2)}}
    torch.save({"w": noise(999), "more": more.get(cause, noise(2).to_sparse())}, path := tmp_path / "pytorch_model.bin")
    if cause == "is truncated":
        os.truncate(path, 3000)
    with pytest.raises(snapserve.InputError, match=cause):
        snapserve.snapshot_checkpoint(path)
    assert not (tmp_path / "ran").exists() and not store.root.exists()


@pytest.mark.parametrize("name", ["my model [v2] (1)", "модель ü", "-x", " line\nbreak ", os.fsdecode(b"caf\xe9")])
def test_a_folder_from_a_mac_or_windows_is_read_under_any_path_and_left_as_it_was(tmp_path, name):
    folder, command = write_checkpoint(tmp_path / "plain", some_tensors(), shards=2), Command(tmp_path / "store")
    plain = snapserve.snapshot_checkpoint(folder, store=tmp_path / "other")
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps(json.loads(index.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    (folder / "__MACOSX").mkdir()
    litter = [
        "._model-00001-of-00002.safetensors",
        "__MACOSX/._config.json",
        "Thumbs.db",
        "Icon\r",
        os.fsdecode(b"\xff"),
    ]
    for each in [*litter, "config.json:Zone.Identifier", "model-00001-of-00002.safetensors.part"]:
        (folder / each).write_bytes(b"\0\5\26\7")
    os.mkfifo(tmp_path / "pipe")
    (folder / "notes").symlink_to(tmp_path / "pipe")
    folder = folder.rename(tmp_path / name)
    before = {path: path.lstat().st_ctime_ns for path in folder.rglob("*")}
    result = command.json("snapshot", folder)
    assert result["id"] == plain.id == command.json("export", "--", result["name"], tmp_path / "out")["id"]
    assert before == {path: path.lstat().st_ctime_ns for path in folder.rglob("*")}


def test_a_mistral_layout_and_an_adapter_come_back_under_their_own_names(store, tmp_path):
    (mistral := tmp_path / "mistral").mkdir()
    save_file(some_tensors(), mistral / "consolidated.safetensors")
    for name in ("params.json", "tekken.json"):
        (mistral / name).write_text("{}")
    for folder in (mistral, write_adapter(tmp_path / "adapter")):
        first = snapserve.snapshot_checkpoint(folder)
        assert exported(store, first.name, out := tmp_path / f"{folder.name} again")
        assert (
            sorted(os.listdir(out)) == sorted(os.listdir(folder)) and snapserve.snapshot_checkpoint(out).id == first.id
        )


def write_by_hand(path, entries, data=b""):
    text = entries if isinstance(entries, bytes) else json.dumps(entries).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def test_the_weights_that_a_config_names_count_and_transformers_loads_the_export(store, tmp_path):
    from transformers import AutoModelForCausalLM

    folder, wanted = write_llama(tmp_path / "m", transformers_weights="best.safetensors"), llama_tensors(seed=3)
    with pytest.raises(snapserve.SnapserveError, match=r"best\.safetensors"):
        read_checkpoint(folder)
    save_file(wanted, folder / "best.safetensors")
    command = Command(store.root)
    assert "model" in command("snapshot", folder).stderr.partition("Left out")[2]
    command("export", "m", tmp_path / "out")
    head = AutoModelForCausalLM.from_pretrained(tmp_path / "out").lm_head.weight
    assert torch.equal(head.float(), wanted["lm_head.weight"].float())
    with pytest.raises(snapserve.InputError, match="not weights in its folder"):
        read_checkpoint(write_llama(tmp_path / "n", transformers_weights="../m/best.safetensors"))


def test_every_dtype_comes_back_bit_for_bit(store, tmp_path):
    entries, data = {}, b""
    for dtype, (bits, _) in dtypes.DTYPES.items():
        entries[dtype] = {"dtype": dtype, "shape": [2, 4], "data_offsets": [len(data), len(data) + bits]}
        data += os.urandom(bits)
    source = write_by_hand(tmp_path / "all.safetensors", entries, data)
    with Image(store, snapserve.snapshot_checkpoint(source).id) as image:
        export.export(image, tmp_path / "out")

    def contents(path):
        tensors = safetensors.read_header(path)[0]
        return {t.name: (t.dtype, t.shape, path.read_bytes()[t.offset : t.offset + t.size]) for t in tensors}

    assert contents(tmp_path / "out/model.safetensors") == contents(source)


def test_a_tensor_over_2_gib_keeps_its_far_end(store, tmp_path):
    size = (1 << 31) + 12345
    path = write_by_hand(
        tmp_path / "big.safetensors", {"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}
    )
    with path.open("r+b") as file:
        file.seek(size - 3, os.SEEK_END)
        file.write(b"end")
    snapserve.snapshot_checkpoint(path)
    loaded = snapserve.load_tensors("big")["w"]
    assert len(loaded) == size and bytes(loaded[-4:].tolist()) == b"\0end"


PAST_A_LIMIT = {
    "has 11 tensors, and the limit is 10": {str(n): {"data_offsets": [0, 0]} for n in range(11)},
    "most of its fields are not tensors": dict.fromkeys(map(str, range(11)), 0),
    "and the limit is 4096": {"w": {"dtype": "U8", "shape": [1] * 2000, "data_offsets": [0, 1]}},
    "nested too deeply": b'{"w":' + b"[" * 9000,
    "has a header of 10.0 kB, and the limit": b"{" + b" " * 10_000 + b"}",
}


@pytest.mark.parametrize("cause", PAST_A_LIMIT)
def test_a_header_past_a_limit_is_refused_by_that_limit(store, tmp_path, monkeypatch, cause):
    monkeypatch.setattr(safetensors, "MOST_TENSORS", 10)
    monkeypatch.setattr(safetensors, "LARGEST_HEADER", 10_000)
    with pytest.raises(snapserve.InputError, match=cause):
        snapserve.snapshot_checkpoint(write_by_hand(tmp_path / "w.safetensors", PAST_A_LIMIT[cause]))


class Hub(http.server.BaseHTTPRequestHandler):
    """A stand-in that knows one model, which is gated: anyone may list its files, and nobody fetch them."""

    def do_GET(self):
        is_known, files = "/org/gated" in self.path, ["config.json", "model.safetensors"]
        answer = {"id": "org/gated", "sha": "a" * 40, "siblings": [{"rfilename": name} for name in files]}
        if "/tree/" in self.path:
            answer = [{"type": "file", "path": name, "size": 9, "oid": "b" * 40} for name in files]
        self.send_response(200 if is_known and self.path.startswith("/api/models/") else 401)
        self.send_header("X-Error-Code", "GatedRepo" if is_known else "RepoNotFound")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode() * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_a_gated_or_mistyped_hub_id_says_what_to_do(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        command = Command(tmp_path / "store")
        command.environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "hub")}
        command.environment |= {"HF_HUB_OFFLINE": "0"}
        assert "org/gated is gated. Accept its terms" in command("snapshot", "org/gated", code=3).stderr
        assert "Check the spelling" in command("snapshot", "org/gatde", code=4).stderr
        hub.shutdown()
