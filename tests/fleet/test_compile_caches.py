"""torch.compile's work travels in the engine image."""

import shutil

import pytest

from tests.checkpoints import write_llama
from tests.command import Command, tokens
from tests.conftest import HAS_GPU
from tests.fleet.fleets import OPTIONS, VLLM, command_with_copy_of, default_tokens
from tests.plugin.engines import PROMPTS

pytestmark = pytest.mark.vllm

COMPILED = [*VLLM, "-cc", "{}"] if HAS_GPU else [*VLLM, "--no-enforce-eager"]


def compiled(store):
    return {p.name: p.stat().st_mtime for p in store.glob("views/*.caches/**/*") if p.suffix in (".so", ".cubin")}


def test_a_host_that_has_only_the_image_builds_and_compiles_nothing(tmp_path):
    model, builder = write_llama(tmp_path / "tiny"), Command(tmp_path / "built")
    builder("snapshot", model, "--engine", "--", *COMPILED)
    built = compiled(builder.home)
    for name in ("views", "memos"):
        shutil.rmtree(builder.home / name)
    with command_with_copy_of(builder.home, tmp_path / "elsewhere") as snapserve:
        snapserve("warm", "tiny", "--replicas", 0, *OPTIONS, "--", *COMPILED)
        unpacked = compiled(snapserve.home)
        assert unpacked.keys() == built.keys() and len(built) > 3
        report = snapserve.json("scale", 1)
        assert list(report["replicas"][0]["phases"]) == ["imports", "weights", "warm-up", "canary"]
        assert compiled(snapserve.home) == unpacked
        assert tokens(report["url"], "tiny", PROMPTS[0]) == default_tokens(model, tmp_path)
