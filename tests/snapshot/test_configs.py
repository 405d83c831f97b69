"""A checkpoint's JSON files mean what they mean to transformers."""

import json

import pytest
from safetensors.torch import save_file

import snapserve
from snapserve.snapshot import configs
from tests.checkpoints import noise, same_tensors, write_checkpoint
from tests.snapshot.test_checkpoints import INDEX, exported

PYTHON_READS = {
    "infinity": '"limit": [-Infinity, Infinity]',
    "nan": '"loss": NaN',
    "tags": '"limit": [{"__float__": "-Infinity"}, {"__float__": "NaN"}, {"__float__": "1"}, {"__float__": []}]',
    "overflow": '"limit": 1e999',
    "big integer": '"model_max_length": 1000000000000000019884624838656',
    "lone surrogate": r'"note": "\ud83d"',
    "duplicate key": '"transformers_weights": "model.safetensors"',
}


@pytest.mark.parametrize("field", PYTHON_READS.values(), ids=PYTHON_READS)
def test_a_config_that_python_reads_names_the_weights_and_keeps_its_values(store, tmp_path, field):
    from transformers import PreTrainedConfig

    folder, tuned = write_checkpoint(tmp_path / "m", {"w": noise(4)}), {"w": noise(4, seed=1)}
    save_file(tuned, folder / "tuned.safetensors")
    config = folder / "config.json"
    config.write_text(f'{{{field}, "transformers_weights": "tuned.safetensors"}}')
    snapserve.snapshot_checkpoint(folder)
    assert same_tensors(exported(store, "m", tmp_path / "out"), tuned)
    # Compared as text, because NaN differs from itself.
    assert repr(configs.read(config)) == repr(PreTrainedConfig._dict_from_json_file(config))
    written = json.loads(config.read_text())
    del written["transformers_weights"]
    assert repr(json.loads((tmp_path / "out/config.json").read_text())) == repr(written)


@pytest.mark.parametrize("field", PYTHON_READS.values(), ids=PYTHON_READS)
def test_an_index_that_python_reads_is_an_index(store, tmp_path, field):
    tensors = {"a": noise(4), "b": noise(4, seed=1)}
    index = write_checkpoint(tmp_path / "m", tensors, shards=2) / INDEX
    index.write_text(f'{{"metadata": {{{field}}}, {index.read_text()[1:]}')
    snapserve.snapshot_checkpoint(tmp_path / "m")
    assert same_tensors(snapserve.load_tensors("m"), tensors)


def test_a_byte_order_mark_is_ignored(tmp_path):
    (tmp_path / "config.json").write_text('{"name": "é"}', "utf-8-sig")
    assert configs.read(tmp_path / "config.json") == {"name": "é"}


BROKEN = {
    "is not valid JSON: .* line 2 column 1": b'{"transformers_weights": "tuned.safetensors",\n]',
    "is not valid JSON: .* line 1 column 1": b"",
    "is not valid JSON: .* byte 0xe9 in position 10": b'{"name": "\xe9"}',
    "is not valid JSON: .*recursion": b"[" * 100_000,
    "does not hold a JSON object": b"[]",
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_config_is_refused_by_file_place_and_cause(store, tmp_path, cause):
    folder = write_checkpoint(tmp_path / "m", {"w": noise(4)})
    (folder / "config.json").write_bytes(BROKEN[cause])
    with pytest.raises(snapserve.InputError, match=f"m/config.json {cause}"):
        snapserve.snapshot_checkpoint(folder)
    assert not store.root.exists()


def test_weights_that_were_stored_with_a_broken_config_can_be_exported(store, tmp_path, caplog):
    folder = write_checkpoint(tmp_path / "m", {"w": noise(4)})
    (folder / "config.json").write_text("{")
    image = snapserve.snapshot_checkpoint(folder / "model.safetensors").id
    assert same_tensors(exported(store, image, tmp_path / "out"), {"w": noise(4)})
    assert (tmp_path / "out/config.json").read_text() == "{" and "config.json is not valid JSON" in caplog.text
