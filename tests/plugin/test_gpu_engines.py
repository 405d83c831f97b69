"""Engine settings that need a GPU, each with CUDA graphs on."""

import pytest
import torch

from benchmarks import kinds
from tests.checkpoints import llama_tensors, write_llama
from tests.images import engine_names
from tests.plugin.engines import generate, miss_then_hit, run

pytestmark = [pytest.mark.vllm, pytest.mark.gpu]


@pytest.fixture
def tiny(store, tmp_path):
    return write_llama(tmp_path / "tiny")


def fp8_tensors():
    tensors = llama_tensors()
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[name].float().abs().max() / 448
        tensors |= {name: (tensors[name] / scale).clamp(-448, 448).to(torch.float8_e4m3fn), f"{name}_scale": scale}
    return tensors


def test_fp8_quantised_on_load(tiny):
    miss_then_hit(tiny, quantization="fp8")


def test_an_fp8_checkpoint_with_an_fp8_kv_cache(store, tmp_path):
    scales = {f"model.layers.{n}.self_attn.{kv}_scale": torch.tensor(0.03 + n / 50) for n in range(2) for kv in "kv"}
    quantisation = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": ["lm_head"]}
    model = write_llama(tmp_path / "fp8", fp8_tensors() | scales, quantization_config=quantisation)
    miss_then_hit(model, kv_cache_dtype="fp8")


def test_a_kernel_that_cannot_take_processed_weights_gets_the_source_image(store, tmp_path):
    model = kinds.write(kinds.KINDS["awq"], tmp_path / "awq")
    expected = run(model, "auto", dtype="float16").output
    for place in ("the checkpoint", "the source image"):
        result = run(model, dtype="float16")
        assert f"Loading from {place}" in result.said and result.output == expected
    assert "cannot take weights that are already processed" in result.said
    assert "Used rank0" in result.said and len(engine_names(store)) == 1


def generate_and_count_accepted(llm):
    output = generate(llm)
    return output, [m.value for m in llm.get_metrics() if m.name == "vllm:spec_decode_num_accepted_tokens"]


def test_a_draft_model_has_an_image_of_its_own(store, tiny, tmp_path):
    # A near copy of the target, so that it is accepted often, and a wrong draft would show in the count.
    tensors = llama_tensors()
    tensors["model.norm.weight"][:8] = 0
    draft = {
        "model": str(write_llama(tmp_path / "draft", tensors)),
        "method": "draft_model",
        "num_speculative_tokens": 2,
    }
    settings = {"speculative_config": draft, "disable_log_stats": False, "use": generate_and_count_accepted}
    _, (accepted,) = miss_then_hit(tiny, restores=2, **settings)
    assert accepted > 0 and len(engine_names(store)) == 2


def sleep_and_generate(llm):
    llm.sleep(level=1)
    llm.wake_up()
    after_level_1 = generate(llm)
    llm.sleep(level=2)
    llm.wake_up()
    llm.collective_rpc("reload_weights")
    return after_level_1, generate(llm)


def test_restored_weights_sleep_wake_and_reload(tiny):
    after_level_1, after_level_2 = miss_then_hit(tiny, enable_sleep_mode=True, use=sleep_and_generate)
    assert after_level_1 == after_level_2


def test_torch_compile_runs_on_restored_weights(tiny):
    miss_then_hit(tiny, compilation_config={})
