"""`--load-format snapserve` in real vLLM."""

import functools
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

import snapserve
from snapserve.snapshot import removal
from snapserve.snapshot.image import Image
from snapserve.snapshot.verify import damaged_names
from tests.checkpoints import flip_byte, llama_tensors, write_adapter, write_llama
from tests.conftest import HAS_GPU
from tests.hub_models import GPT2
from tests.images import engine_names, rewrite_engine_image
from tests.plugin.engines import (
    fork_ranks,
    generate,
    miss_then_hit,
    mount_read_only,
    pretend_release,
    run,
    with_a_second_loader,
)

pytestmark = pytest.mark.vllm
on_the_cpu = pytest.mark.skipif(HAS_GPU, reason="runs where the hub's models and several CPU ranks are at hand")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A tiny model, the default loader's output for it, and a store that holds its engine image."""
    folder = tmp_path_factory.mktemp("built")
    model = write_llama(folder / "tiny")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SNAPSERVE_HOME", str(folder / "store"))
        return model, miss_then_hit(model), folder / "store"


@pytest.fixture
def tiny(built, store):
    """The model and its output, with a copy of that store as this test's own."""
    shutil.copytree(built[2], store.root)
    return built[:2]


@on_the_cpu
def test_a_hub_model_at_tensor_parallel_2_gives_the_default_loaders_output(store):
    settings = {"tensor_parallel_size": 2, "environment": {"OMP_NUM_THREADS": "1"}}
    expected = miss_then_hit(GPT2, restores=2, first=fork_ranks, **settings)
    assert any(name.name.startswith(GPT2) for name in store.names())
    (name,) = engine_names(store)
    with Image.named(store, name) as image:
        assert [part.name for part in image.header.parts] == ["rank0", "rank1"]

    flip_byte(store, name, "h.3.mlp.c_fc.weight")
    one_rank_damaged = run(GPT2, first=fork_ranks, **settings)
    assert one_rank_damaged.output == expected
    assert "h.3.mlp.c_fc.weight" in one_rank_damaged.said and "another rank could not" in one_rank_damaged.said


@on_the_cpu
def test_pipeline_stages_each_restore_their_own_layers(store, tmp_path):
    settings = {"pipeline_parallel_size": 2, "environment": {"OMP_NUM_THREADS": "1"}}
    miss_then_hit(write_llama(tmp_path / "tiny"), restores=2, first=fork_ranks, **settings)


@pytest.mark.parametrize(
    ("head", "flagged", "tied"),
    [(None, True, True), ("own", False, False), ("own", True, False), ("copy", True, True), ("copy", False, False)],
    ids=["tied", "untied", "wrongly flagged as tied", "tied with a spare copy", "untied but equal"],
)
def test_embeddings_are_tied_exactly_when_vllm_ties_them(store, tmp_path, head, flagged, tied):
    miss_then_hit(write_llama(tmp_path / "tiny", llama_tensors(head=head), tie_word_embeddings=flagged))
    with Image.named(store, engine_names(store)[0]) as image:
        blobs = {tensor.name: tensor.blob for tensor in image.header.parts[0].tensors}
    assert (blobs["lm_head.weight"] == blobs["model.embed_tokens.weight"]) == tied


def test_weights_changed_under_the_same_path_are_not_served_stale(store, tmp_path):
    model = write_llama(tmp_path / "tiny")
    old, file = run(model).output, model / "model.safetensors"
    times = file.stat()
    save_file(llama_tensors(seed=1), tmp_path / "new", {"format": "pt"})
    with file.open("r+b") as in_place:
        in_place.write((tmp_path / "new").read_bytes())
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert (file.stat().st_size, file.stat().st_ino) == (times.st_size, times.st_ino)
    assert miss_then_hit(model) != old


def test_a_checkpoint_that_is_open_for_writing_is_known_by_its_content(store, tiny):
    model, expected = tiny
    with (model / "model.safetensors").open("r+b"):
        result = run(model)
    assert result.restored and result.output == expected


def test_a_different_setting_is_a_miss_that_names_the_field(store, tiny):
    other = run(tiny[0], max_model_len=128)
    assert "differs in max length (256 there, 128 here)" in other.said and not other.restored
    assert len(engine_names(store)) == 2


def test_a_setting_outside_the_key_still_hits(store, tiny):
    assert run(tiny[0], max_num_seqs=3, served_model_name="other", seed=7).restored


def test_a_flipped_byte_is_named_and_repaired_and_never_served(store, tiny):
    model, expected = tiny
    (name,) = engine_names(store)
    flip_byte(store, name, "layers.1.mlp.down_proj.weight")
    damaged = run(model)
    assert "layers.1.mlp.down_proj.weight does not match its hash" in damaged.said
    assert damaged.output == expected and not damaged.restored
    repaired = run(model)
    assert repaired.output == expected and repaired.restored


def test_a_damaged_source_image_is_repaired_from_the_checkpoint(store, tiny):
    model, expected = tiny
    removal.remove(store, engine_names(store)[0])
    flip_byte(store, "tiny", "layers.0.self_attn.k_proj.weight")
    result = run(model)
    assert "layers.0.self_attn.k_proj.weight does not match its hash. Repaired it" in result.said
    assert result.output == expected
    with Image.named(store, "tiny") as image:
        assert damaged_names(image) == []


def test_an_image_that_lacks_a_tensor_is_replaced_by_one_that_needs_the_source_image(store, tiny):
    model, expected = tiny
    lost = "model.layers.1.mlp.down_proj.weight"
    rewrite_engine_image(store, lambda tensors: [tensor for tensor in tensors if tensor.name != lost])
    for said in ("Wrote rank0", "Used rank0"):
        result = run(model)
        assert "Loading from the source image, because restoring does not give the same model" in result.said
        assert said in result.said and lost in result.said
        assert result.output == expected and not result.restored


def test_a_pytorch_checkpoint_gets_the_image_that_safetensors_would(store, tiny, tmp_path):
    model = shutil.copytree(tiny[0], tmp_path / "pickled")
    (model / "model.safetensors").unlink()
    torch.save(llama_tensors(), model / "pytorch_model.bin")
    result = run(model)
    assert result.output == tiny[1] and "Wrote rank0" in result.said
    assert store.resolve("pickled") == snapserve.snapshot_checkpoint(tiny[0]).id


def test_a_store_that_cannot_be_written_costs_only_a_warning(store, built, tmp_path):
    (tmp_path / "file").touch()
    result = run(built[0], environment={"SNAPSERVE_HOME": str(tmp_path / "file/store")})
    assert result.output == built[1] and "Not a directory" in result.said


def test_a_read_only_store_is_restored_from_without_a_warning(store, tiny):
    hit = run(tiny[0], first=functools.partial(mount_read_only, store.root))
    assert (hit.output, hit.restored, len(hit.said.splitlines())) == (tiny[1], 1, 1), hit.said


def test_on_another_vllm_release_it_loads_as_vllm_does_with_one_warning(store, tiny, tmp_path):
    other = run(tiny[0], use=with_a_second_loader, first=functools.partial(pretend_release, tmp_path, "0.99.0"))
    assert other.output == tiny[1]
    assert other.said.startswith("No image is used. vLLM 0.99.0 is installed") and "\n" not in other.said


def test_a_script_with_the_engine_in_its_own_process_leaves_an_image(store, built):
    first = run(built[0], environment={"VLLM_ENABLE_V1_MULTIPROCESSING": "1"})
    assert first.output[0]["tokens"] == built[1][0]["tokens"] and len(engine_names(store)) == 1


def generate_with_and_without(adapter, llm):
    from vllm.lora.request import LoRARequest

    return generate(llm, lora_request=LoRARequest("adapter", 1, adapter)), generate(llm)


def test_lora_adapters_go_on_restored_weights(store, built, tmp_path):
    use = functools.partial(generate_with_and_without, str(write_adapter(tmp_path / "adapter")))
    adapted, plain = miss_then_hit(built[0], enable_lora=True, use=use)
    assert adapted != plain


def reload_and_generate(llm):
    llm.collective_rpc("reload_weights")
    return generate(llm)


def test_restored_weights_can_be_reloaded(tiny):
    result = run(tiny[0], use=reload_and_generate)
    assert result.restored and result.output == tiny[1]


def embed(llm):
    return llm.embed({"prompt_token_ids": [5, 6, 7]}, use_tqdm=False)[0].outputs.embedding


def test_an_embedding_model_gives_the_default_loaders_output(store, built):
    miss_then_hit(built[0], runner="pooling", use=embed)


def test_the_image_of_a_snapshot_is_the_one_that_the_plugin_makes(store, tiny):
    before = store.lookup("tiny").image
    again = snapserve.snapshot_checkpoint(tiny[0])
    assert (again.id, again.bytes_added) == (before, 0)
