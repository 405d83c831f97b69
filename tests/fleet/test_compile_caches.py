"""torch.compile's work travels in the engine image."""

import shutil

import pytest

from snapserve.snapshot import removal
from snapserve.snapshot.store import Store
from tests.checkpoints import write_llama
from tests.command import Command, tokens, wait_until
from tests.conftest import HAS_GPU
from tests.fleet.fleets import CPU, FORKED, OPTIONS, VLLM, command_with_copy_of, default_tokens, plain_vllm
from tests.plugin.engines import PROMPTS

pytestmark = pytest.mark.vllm

COMPILED = [*VLLM, "-cc", "{}"] if HAS_GPU else [*VLLM, "--no-enforce-eager"]


def compiled(store):
    return {p.name: p.stat().st_mtime for p in store.glob("views/*.caches/**/*") if p.suffix in (".so", ".cubin")}


def test_a_host_that_has_only_the_engine_image_compiles_nothing(tmp_path):
    model, builder = write_llama(tmp_path / "tiny"), Command(tmp_path / "built")
    builder.environment |= FORKED
    builder("snapshot", model, "--engine", "--", *COMPILED)
    built = compiled(builder.home)
    for name in ("views", "memos"):
        shutil.rmtree(builder.home / name)
    with command_with_copy_of(builder.home, tmp_path / "elsewhere") as snapserve:
        snapserve("warm", "tiny", "--replicas", 0, *OPTIONS, "--", *COMPILED)
        unpacked = compiled(snapserve.home)
        assert unpacked.keys() == built.keys() and len(built) > 3
        report = snapserve.json("scale", 1)
        assert list(report["replicas"][0]["building"]) == ["process image"]
        assert compiled(snapserve.home) == unpacked
        assert tokens(report["url"], "tiny", PROMPTS[0]) == default_tokens(model, tmp_path)


def test_a_new_pod_with_the_plugin_flag_takes_the_caches_that_the_first_one_made(tmp_path):
    model, store = write_llama(tmp_path / "tiny"), Store(tmp_path / "store")
    words = [str(model), "--load-format=snapserve", *CPU, *COMPILED]

    def has_caches():
        headers = removal.headers(store).values()
        return any(file.path.endswith((".so", ".cubin")) for header in headers for file in header.files)

    found = []
    for name in ("first", "second"):
        (pod := Command(store.root)).environment["XDG_CACHE_HOME"] = str(tmp_path / name)
        with plain_vllm(pod, words) as url:
            # The first pod makes this file when it saves the caches, and the second when it has unpacked them.
            (marker,) = wait_until(lambda name=name: list((tmp_path / name).glob("*/*/*/*/.as-in-the-image")))
            marked = marker.stat().st_mtime
            answer = tokens(url(), str(model), PROMPTS[0])
            wait_until(has_caches, 60)
        kernels = {p.name: p.stat().st_mtime for p in marker.parent.rglob("*") if p.suffix in (".so", ".cubin")}
        assert len(kernels) > 3 and max(kernels.values()) <= marked
        found.append((answer, kernels.keys()))
    assert found[0] == found[1]
