"""Write a checkpoint with the shape of a real model, and random weights. It is slow without a GPU.

usage: python -m benchmarks.model FOLDER [--shape NAME] [--layers N]
"""

import argparse
import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks import quantised

_LAYERS_IN_A_FILE = 8
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Shape:
    model_type: str
    layers: int
    config: dict[str, Any]
    layer_types: tuple[str, ...] = ()
    """They repeat."""
    quantised_as: str | None = None


_EIGHT_BILLION: dict[str, Any] = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
_MAMBA_2 = {"num_local_experts": 0, "shared_intermediate_size": 14336, "mamba_d_state": 128}
SHAPES = {
    "llama-8b": Shape("llama", 32, _EIGHT_BILLION),
    "llama-8b-awq": Shape("llama", 32, _EIGHT_BILLION | {"dtype": "float16"}, quantised_as="awq"),
    # transformers' defaults are those of the 120B model, which differs only in its layers and experts.
    "gpt-oss-20b": Shape("gpt_oss", 24, {"num_local_experts": 32, "dtype": "bfloat16"}, quantised_as="mxfp4"),
    "mamba2-hybrid-9b": Shape(
        "granitemoehybrid", 32, _EIGHT_BILLION | _MAMBA_2, ("mamba", "attention", *["mamba"] * 6)
    ),
}


def _random_tensor(name: str, size: torch.Size, dtype: torch.dtype, random: torch.Generator) -> torch.Tensor:
    is_scale = len(size) == 1 and not name.endswith("bias")
    return 0.02 * torch.randn(size, dtype=dtype, generator=random) + is_scale


def write_weights(folder: Path, config: Any, quantised_as: str | None) -> None:
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(config)
    shards = defaultdict[int, dict[str, torch.Size]](dict)
    for name, tensor in empty.state_dict().items():
        layer = name.split(".")[2] if name.startswith("model.layers.") else None
        shards[1 + int(layer) // _LAYERS_IN_A_FILE if layer else 0][name] = tensor.shape

    def write(number: int) -> dict[str, str]:
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        random = torch.Generator(_DEVICE).manual_seed(number)
        tensors: quantised.Tensors = {}
        for name, size in shards[number].items():
            with torch.device(_DEVICE):
                made = {name: _random_tensor(name, size, config.dtype, random)}
                made = quantised.convert(made, quantised_as) if quantised_as else made
            tensors |= {name: tensor.cpu() for name, tensor in made.items()}
        save_file(tensors, folder / file, {"format": "pt"})
        return dict.fromkeys(tensors, file)

    with ThreadPoolExecutor() as pool:
        weight_map = {name: file for part in pool.map(write, shards) for name, file in part.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config.architectures = [type(empty).__name__]
    if quantised_as:
        config.quantization_config = quantised.config_for(quantised_as)
    config.save_pretrained(folder)


def write_model(folder: Path, shape: Shape, layers: int) -> None:
    folder.mkdir(parents=True)
    settings = shape.config | {"num_hidden_layers": layers}
    if shape.layer_types:
        settings["layer_types"] = list(shape.layer_types * layers)[:layers]
    config = transformers.AutoConfig.for_model(shape.model_type, **settings)
    write_weights(folder, config, shape.quantised_as)
    tokenizer = Tokenizer(models.WordLevel({f"t{n}": n for n in range(config.vocab_size)}, unk_token="t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    parser.add_argument("--layers", type=int)
    given = parser.parse_args()
    shape = SHAPES[given.shape]
    write_model(given.folder, shape, given.layers or shape.layers)


if __name__ == "__main__":
    main()
