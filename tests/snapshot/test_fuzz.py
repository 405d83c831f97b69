"""The parsers of stored and foreign bytes either refuse, or give what later steps can rely on."""

import contextlib
import json
import struct

import msgspec
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from snapserve.errors import SnapserveError
from snapserve.snapshot import dtypes, manifest
from snapserve.snapshot.checkpoint import read_checkpoint

fuzz = settings(max_examples=400, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
NUMBERS = st.sampled_from([-1, 0, 1, 2, 3, 4, 8, 12, 2**31, 2**63 - 1, 2**63, 2**64, 10**30, 0.5])
WORDS = st.sampled_from(["", "a", "..", "/a", "a/../..", "\0", "x" * 300, "w.safetensors", "main", *dtypes.DTYPES])
VALUES = st.recursive(
    NUMBERS | WORDS | st.none() | st.booleans(),
    lambda v: st.lists(v, max_size=3) | st.dictionaries(WORDS, v, max_size=2),
)
HEADER = {
    "__metadata__": {"format": "pt"},
    "a": {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]},
    "b": {"dtype": "U8", "shape": [4], "data_offsets": [8, 12]},
    "none": {"dtype": "F4", "shape": [0, 2], "data_offsets": [12, 12]},
}
TENSORS = [
    {"name": "a", "dtype": "F32", "shape": [2, 1], "blob": 0, "stride": [1, 1], "offset": 1},
    {"name": "b", "dtype": "F4", "shape": [4], "blob": 0, "stride": [1], "same_as": "a"},
]
MANIFEST = {
    "kind": "module",
    "parts": [{"name": "main", "blobs": [12], "tensors": TENSORS, "private": [0]}],
    "files": [{"path": "config.json", "size": 2}],
    "layout": "model",
}


@st.composite
def mangled(draw, value):
    """JSON with a few values replaced, and sometimes a few bytes."""

    def change(value):
        if not isinstance(value, dict | list) or not value or not draw(st.integers(0, 7)):
            return draw(VALUES)
        changed, key = (
            value.copy(),
            draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))),
        )
        changed[key] = change(value[key])
        return changed

    for _ in range(draw(st.integers(0, 2))):
        value = change(value)
    text = bytearray(json.dumps(value).encode())
    for at, byte in draw(
        st.just([]) | st.lists(st.tuples(st.integers(0, len(text) - 1), st.integers(0, 255)), max_size=2)
    ):
        text[at] = byte
    return bytes(text)


@fuzz
@given(mangled(HEADER), st.none() | mangled({"weight_map": dict.fromkeys("ab", "w.safetensors")}))
def test_a_checkpoint_is_refused_or_its_tensors_lie_in_its_own_files(tmp_path, monkeypatch, header, index):
    monkeypatch.setattr("time.sleep", lambda _: None)
    (weights := tmp_path / "w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(12))
    (tmp_path / "model.safetensors.index.json").unlink(missing_ok=True)
    if index:
        (tmp_path / "model.safetensors.index.json").write_bytes(index)
    with contextlib.suppress(SnapserveError):
        for tensor in read_checkpoint(tmp_path).tensors:
            assert tensor.file == weights and tensor.offset + tensor.size <= weights.stat().st_size
            assert dtypes.bit_size(tensor.dtype, tensor.shape) == 8 * tensor.size
            msgspec.json.decode(msgspec.json.encode(tensor.shape), type=tuple[manifest.Count, ...])


@fuzz
@given(mangled(MANIFEST), st.sampled_from([96, 96, 96, 0, 47]), st.sampled_from([0, 0, 0, -1, 2**40]))
def test_a_manifest_is_refused_or_its_tensors_lie_in_their_blobs(header, table, excess):
    data = struct.pack("<8sIQ", b"SNAPIMG\n", 1, len(header) + excess) + header + bytes(table)
    with contextlib.suppress(SnapserveError):
        found = manifest.decode(data, manifest.image_id(data))
        assert sum(len(found.chunks(part).rows) for part in (*found.header.parts, None)) == len(found.rows)
        assert all(t.end <= part.blobs[t.blob] for part in found.header.parts for t in part.tensors)
        assert all(manifest.is_inside(file.path) for file in found.header.files)
