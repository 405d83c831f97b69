"""Small models of many architectures and layouts, with random weights, as transformers saves them."""

import base64
import io
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks import quantised

_VOCABULARY = 512
_IMAGE = "<image>"
_SHAPE: dict[str, Any] = {
    "vocab_size": _VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EYES = {"model_type": "clip_vision_model", "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
_EYES |= {"num_attention_heads": 2, "image_size": 56, "patch_size": 14}
_LLAVA = {"vision_config": _EYES, "image_token_index": _VOCABULARY - 1, "image_seq_length": 16}
_WINDOWS = {"sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"] * 2}
_LATENT = {"kv_lora_rank": 512, "q_lora_rank": None, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
_LATENT |= {"v_head_dim": 128, "first_k_dense_replace": 4, "num_key_value_heads": 4}
# The back end named CPU is plain torch, and runs on a GPU too.
_LATENT_WITHOUT_FLASH_ATTENTION = {
    "attention_backend": "TRITON_MLA",
    "attention_config": {"mla_prefill_backend": "CPU"},
}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2, "conv_dim": 256, "block_dim": 256}
_HYBRID = {"layer_types": ["mamba", "attention", "mamba", "mamba"], "num_local_experts": 0}
_HYBRID |= {"shared_intermediate_size": 512, "mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 16}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_GATED_DELTA = _EXPERTS | {
    "shared_expert_intermediate_size": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MTP_LAYERS = "num_nextn_predict_layers"
_BFLOAT16: dict[str, Any] = {"dtype": "bfloat16"}
_GATED_DELTA_ON_TRITON = _BFLOAT16 | {"moe_backend": "triton", "gdn_prefill_backend": "triton"}
# Qwen3-Next's answer repeats after three tokens. With three drafts, the first token's state would look like the last's.
_TWO_DRAFTS = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}
_MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
# A recurrent state is rounded once in each step. In bfloat16, other steps would make the model choose other experts.
_LITTLE_ROUNDING = {"dtype": "float16", "mamba_ssm_cache_dtype": "float32"}
_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


@dataclass(frozen=True)
class Kind:
    model_type: str
    config: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    """For vLLM, as `LLM` takes them."""
    quantised_as: str | None = None
    text_config: dict[str, Any] = field(default_factory=lambda: {"model_type": "llama"})
    """Of the language model, if it sees."""

    @property
    def arguments(self) -> list[str]:
        """The settings, as `vllm serve` takes them."""
        flags = {name.replace("_", "-"): value for name, value in self.settings.items()}
        return [
            f"--no-{flag}" if value is False else f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}"
            for flag, value in flags.items()
        ]

    @property
    def sees(self) -> bool:
        return "vision_config" in self.config


KINDS = {
    "tensor-parallel": Kind("llama", settings={"tensor_parallel_size": 2}),
    "pipeline-parallel": Kind("llama", settings={"pipeline_parallel_size": 2}),
    "no-prefix-cache": Kind("llama", settings={"enable_prefix_caching": False}),
    "transformers-backend": Kind("llama", settings={"model_impl": "transformers"}),
    "qwen2": Kind("qwen2"),
    "qwen3": Kind("qwen3", {"tie_word_embeddings": True}),
    "gemma2": Kind("gemma2", _WINDOWS),
    "gemma3": Kind("gemma3_text", _WINDOWS),
    "phi3": Kind("phi3"),
    "opt": Kind("opt", {"ffn_dim": 512, "word_embed_proj_dim": 256, "num_key_value_heads": 4}),
    "bloom": Kind("bloom", {"num_key_value_heads": 4}),
    "mixtral": Kind("mixtral", {"num_local_experts": 4}),
    "mamba2": Kind("mamba2", {"num_heads": 8, "n_groups": 1}),
    "mamba2-hybrid": Kind("granitemoehybrid", _HYBRID),
    "lfm2": Kind("lfm2", _CONVOLUTIONS),
    "deepseek": Kind("deepseek_v2", _LATENT, _BFLOAT16 | _LATENT_WITHOUT_FLASH_ATTENTION),
    "awq": Kind("qwen3", {}, {"dtype": "float16"}, "awq"),
    "gptq": Kind("qwen3", {}, {"dtype": "float16"}, "gptq"),
    "gpt-oss": Kind("gpt_oss", _WINDOWS | {"num_local_experts": 8, "num_experts_per_tok": 2}, _BFLOAT16, "mxfp4"),
    "qwen3-moe": Kind("qwen3_moe", _EXPERTS, _BFLOAT16 | {"moe_backend": "triton"}),
    "qwen3-moe-fp8": Kind("qwen3_moe", _EXPERTS, _BFLOAT16 | {"moe_backend": "triton"}, "fp8"),
    "qwen3-next": Kind("qwen3_next", _GATED_DELTA, _GATED_DELTA_ON_TRITON),
    "fp8-kv-cache": Kind("llama", {}, _BFLOAT16 | {"kv_cache_dtype": "fp8"}),
    "n-gram": Kind("llama", {}, {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}),
    "mtp": Kind("qwen2", {_MTP_LAYERS: 1}, _MTP),
    "mamba2-hybrid-n-gram": Kind("granitemoehybrid", _HYBRID, _TWO_DRAFTS),
    "qwen3-next-n-gram": Kind("qwen3_next", _GATED_DELTA, _GATED_DELTA_ON_TRITON | _LITTLE_ROUNDING | _TWO_DRAFTS),
    "qwen3-next-mtp": Kind("qwen3_next", _GATED_DELTA | {_MTP_LAYERS: 1}, _GATED_DELTA_ON_TRITON | _MTP),
    "llava": Kind("llava", _LLAVA),
    "llava-on-gemma3": Kind("llava", _LLAVA, text_config=_WINDOWS | {"model_type": "gemma3_text"}),
}


def content(kind: Kind, text: str) -> list[dict[str, Any]]:
    """A chat message's content, with a picture if the model sees."""
    parts: list[dict[str, Any]] = [{"type": "text", "text": text}]
    if kind.sees:
        picture = io.BytesIO()
        Image.radial_gradient("L").save(picture, "PNG")
        address = "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
        parts.append({"type": "image_url", "image_url": {"url": address}})
    return parts


def write(kind: Kind, folder: Path) -> Path:
    """Its tokens are bytes, because some architectures accept no other kind of tokenizer."""
    settings = {"text_config": _SHAPE | kind.text_config} if kind.sees else _SHAPE
    config = transformers.AutoConfig.for_model(kind.model_type, **settings | kind.config)
    maker: Any = transformers.AutoModelForImageTextToText if kind.sees else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = maker.from_config(config)
    for parameter in model.parameters():  # As they are made, biases are zero and the context hardly matters.
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.bfloat16().save_pretrained(folder)
    if _MTP_LAYERS in kind.config:
        {"qwen2": _make_mimo, "qwen3_next": _add_qwen3_next_mtp_layer}[kind.model_type](folder)
    if kind.quantised_as:
        _quantise(folder, kind.quantised_as)
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"<{n}>" for n in range(256, _VOCABULARY - 1)), _IMAGE]
    words = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    words.pre_tokenizer, words.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    words.add_special_tokens([_IMAGE])
    saved: Any = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=_TEMPLATE)
    if kind.sees:
        _name_as_on_the_hub(folder / "model.safetensors")
        pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 56}, crop_size=56)
        eyes = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        saved = transformers.LlavaProcessor(pictures, saved, image_token=_IMAGE, chat_template=_TEMPLATE, **eyes)
    saved.save_pretrained(folder)
    return folder


def with_eagle_head(kind: Kind, folder: Path) -> Kind:
    """Write an EAGLE head for a Llama into `folder`, and return the kind with that draft."""
    weights = write(Kind("llama", {"num_hidden_layers": 1}), folder) / "model.safetensors"
    llama = safetensors.torch.load(weights.read_bytes())
    # A head uses the target's embeddings and output layer, and its first layer has no norm before it.
    layer = {name: each for name, each in llama.items() if ".layers." in name and "input_layernorm" not in name}
    head = {name.removeprefix("model."): each for name, each in layer.items()}
    head["fc.weight"] = _input_projection()
    safetensors.torch.save_file(head, weights, {"format": "pt"})
    draft = {"method": "eagle", "model": str(folder), "num_speculative_tokens": 2}
    return replace(kind, settings=kind.settings | {"speculative_config": draft})


def _make_mimo(folder: Path) -> None:
    """Turn a Qwen 2 into a MiMo, which has one more layer for multi-token prediction."""
    weights = folder / "model.safetensors"
    tensors = safetensors.torch.load(weights.read_bytes())
    layer = _layer(tensors, 0)
    layer |= {f"{name}_layernorm.weight": tensors["model.norm.weight"] for name in ("token", "hidden", "final")}
    layer["input_proj.weight"] = _input_projection()
    tensors |= {f"model.mtp_layers.0.{name}": each.clone() for name, each in layer.items()}
    safetensors.torch.save_file(tensors, weights, {"format": "pt"})
    _change_config(folder, architectures=["MiMoForCausalLM"])


def _add_qwen3_next_mtp_layer(folder: Path) -> None:
    """It is a copy of the last layer, which has full attention."""
    weights = folder / "model.safetensors"
    tensors = safetensors.torch.load(weights.read_bytes())
    added = {f"layers.0.{name}": each for name, each in _layer(tensors, _SHAPE["num_hidden_layers"] - 1).items()}
    norms = ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    added |= {f"{name}.weight": tensors["model.norm.weight"] for name in norms}
    added["fc.weight"] = _input_projection()
    tensors |= {f"mtp.{name}": each.clone() for name, each in added.items()}
    safetensors.torch.save_file(tensors, weights, {"format": "pt"})


def _layer(tensors: dict[str, torch.Tensor], number: int) -> dict[str, torch.Tensor]:
    prefix = f"model.layers.{number}."
    return {name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)}


def _input_projection() -> torch.Tensor:
    """A draft's first weight, which joins a token's embedding with the target's hidden state."""
    width = _SHAPE["hidden_size"]
    return 0.05 * torch.randn(width, 2 * width, dtype=torch.bfloat16)


def _change_config(folder: Path, **changes: object) -> None:
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


def _quantise(folder: Path, method: str) -> None:
    weights = folder / "model.safetensors"
    converted = quantised.convert(safetensors.torch.load(weights.read_bytes()), method)
    safetensors.torch.save_file(converted, weights, {"format": "pt"})
    _change_config(folder, quantization_config=quantised.config_for(method))


def _name_as_on_the_hub(path: Path) -> None:
    """transformers 5 leaves a level out of the vision tower's names, which vLLM needs."""
    tensors = safetensors.torch.load(path.read_bytes())
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in tensors.items()}
    safetensors.torch.save_file(renamed, path, {"format": "pt"})
